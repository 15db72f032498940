"""`trunkline partial`: draw an unfinished study. `studies/partial.py` does the work."""

from trunkline.cli.options import AsJson, ConfigFiles, Overrides, print_json, study_in_hand
from trunkline.studies.planner import make_plan


def partial(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Make tables and figures from the runs that have finished so far, marked as partial."""
    from trunkline.studies.partial import counts, partial_folder, write_partial

    plan = make_plan(*study_in_hand(configfile, config))
    shares = write_partial(plan)
    if as_json:
        print_json({"folder": str(partial_folder(plan)), "finished": shares})
    else:
        print(f"{partial_folder(plan)}: {counts(shares)}")
