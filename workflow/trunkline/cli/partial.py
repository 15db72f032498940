"""`trunkline partial`."""

import shutil

from trunkline.base.errors import InputError
from trunkline.cli import steps
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.launch.outputs import FIGURES, PARTIAL, has_figure
from trunkline.studies.planner import make_plan


def partial(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Make tables and figures from the runs that have finished so far, marked as partial."""
    from trunkline.studies.summary import DEMONSTRATION, PARTIAL_WARNING

    plan = make_plan(*chosen_study(configfile, config))
    shutil.rmtree(PARTIAL, ignore_errors=True)
    shares = {}
    # A search alone makes no table of pairs.
    finished = {
        name: [run for run in part.runs if run.cached] for name, part in plan.sections.items()
    }
    begun = [n for n, runs in finished.items() if any(r.job.recipe.kind != "longest" for r in runs)]
    if not begun:
        raise InputError(f"{plan.origin}: no run has finished yet")
    for name, section in plan.sections.items():
        cost, stored = section.cost(), {run.identity for run in finished[name]}
        runs = [(plan.store.read(key), names) for key, names in section.rows if key in stored]
        shares[name] = (
            f"{cost['cached']} of {'' if section.decided else 'at most '}{cost['runs']} runs"
        )
        if name in begun:
            tables = steps.stored_tables(name, plan.store, runs, section.decisions)
            steps.write(PARTIAL, {key: t.assign(partial=shares[name]) for key, t in tables.items()})
            if name == "horizon":
                steps.analyse(PARTIAL)
            for figure in (figure for figure, own in FIGURES.items() if own == name):
                if has_figure(plan.study, figure):
                    steps.draw(figure, PARTIAL)
    counts = "; ".join(f"{name}: {share}" for name, share in shares.items())
    preface = [PARTIAL_WARNING.format(counts=counts), DEMONSTRATION * plan.study.demonstration]
    steps.write_summary(PARTIAL, "Partial results", "\n\n".join(filter(None, preface)), begun)
    if as_json:
        print_json({"folder": str(PARTIAL), "finished": shares})
    else:
        print(f"{PARTIAL}: {counts}")
