"""Tables, figures and a summary from the runs that have finished so far, marked as partial."""

import shutil

from trunkline.base.errors import InputError
from trunkline.base.folders import RESULTS
from trunkline.plan.kind import Kind, Stored
from trunkline.plan.section import Section
from trunkline.spec.recipes import Longest
from trunkline.studies import results
from trunkline.studies.kinds import KINDS
from trunkline.studies.planner import Plan
from trunkline.studies.summary import write_partial_summary

PARTIAL = RESULTS / "partial"


def _share(section: Section) -> str:
    """How many of a section's runs are in, in words."""
    cost = section.cost()
    return f"{cost['cached']} of {'' if section.decided else 'at most '}{cost['runs']} runs"


def _has_begun(section: Section) -> bool:
    # A search for the longest rows makes no table of pairs on its own.
    return any(run.cached and not isinstance(run.job.recipe, Longest) for run in section.runs)


def _write_section(plan: Plan, kind: Kind) -> None:
    section = plan.sections[kind.name]
    cached = {run.identity for run in section.runs if run.cached}
    runs = [(plan.store.read(key), names) for key, names in section.rows if key in cached]
    made = kind.tables.make(Stored(plan.store, runs, section.decisions))
    marked = {name: made[name].assign(partial=_share(section)) for name in kind.tables.tables}
    results.write(PARTIAL, marked)
    results.analyse(kind, PARTIAL)
    for figure in kind.figures_for(plan.study.section(kind)):
        results.draw(figure, PARTIAL)


def counts(shares: dict[str, str]) -> str:
    """What `write_partial` returns, as one line."""
    return "; ".join(f"{name}: {share}" for name, share in shares.items())


def write_partial(plan: Plan) -> dict[str, str]:
    """Write the partial results anew, and return for each section how many runs are in."""
    shutil.rmtree(PARTIAL, ignore_errors=True)
    begun = [name for name, section in plan.sections.items() if _has_begun(section)]
    if not begun:
        raise InputError(f"{plan.origin}: no run has finished yet")
    for name in begun:
        _write_section(plan, KINDS[name])
    shares = {name: _share(section) for name, section in plan.sections.items()}
    write_partial_summary(PARTIAL, begun, counts(shares), plan.study.demonstration)
    return shares
