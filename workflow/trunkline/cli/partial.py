"""`trunkline partial`."""

from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.studies.planner import make_plan


def partial(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Make tables and figures from the runs that have finished so far, marked as partial."""
    from trunkline.studies.partial import PARTIAL, counts, write_partial

    shares = write_partial(make_plan(*chosen_study(configfile, config)))
    if as_json:
        print_json({"folder": str(PARTIAL), "finished": shares})
    else:
        print(f"{PARTIAL}: {counts(shares)}")
