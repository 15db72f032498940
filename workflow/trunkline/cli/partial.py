"""`trunkline partial`."""

import shutil

from trunkline.cli import steps
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.errors import InputError
from trunkline.plan.outputs import PARTIAL
from trunkline.plan.planner import make_plan


def partial(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Make tables and figures from the runs that have finished so far, marked as partial."""
    from trunkline.analysis.summary import DEMONSTRATION, PARTIAL_WARNING
    from trunkline.tables.stored import section_tables

    plan = make_plan(*chosen_study(configfile, config))
    shutil.rmtree(PARTIAL, ignore_errors=True)
    shares = {}
    begun = [name for name, section in plan.sections.items() if section.cost()["cached"]]
    if not begun:
        raise InputError(f"{plan.origin}: no run has finished yet")
    for name, section in plan.sections.items():
        runs = [(plan.store.read(run.identity), run.names) for run in section.runs if run.cached]
        shares[name] = f"{len(runs)} of {len(section.runs)} runs"
        if runs:
            tables = section_tables(name, runs)
            steps.write(PARTIAL, {key: t.assign(partial=shares[name]) for key, t in tables.items()})
            if name == "horizon":
                steps.analyse(PARTIAL)
            steps.draw(name, PARTIAL)
    counts = "; ".join(f"{name}: {share}" for name, share in shares.items())
    preface = [PARTIAL_WARNING.format(counts=counts), DEMONSTRATION * plan.study.demonstration]
    steps.write_summary(PARTIAL, "Partial results", "\n\n".join(filter(None, preface)), begun)
    if as_json:
        print_json({"folder": str(PARTIAL), "finished": shares})
    else:
        print(f"{PARTIAL}: {counts}")
