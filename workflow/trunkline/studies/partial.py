"""Tables, figures and a summary from the runs that have finished so far, marked as partial.

Each section that has begun goes through its kind's usual tables and figures, with only the runs
that are trained and scored. Every table gets a column `partial`, which puts a mark on its figures.
The files are made in a temporary folder, and then replace those under `partial/`.
"""

import shutil
import tempfile
from pathlib import Path

from trunkline.base.errors import InputError, warn
from trunkline.base.folders import OWN, RESULTS
from trunkline.base.written import forget_written, is_as_written, keep_copy, replacing
from trunkline.plan.kind import Kind, Stored
from trunkline.plan.section import Run, Section
from trunkline.spec.recipes import Longest
from trunkline.studies import results
from trunkline.studies.evaluations.kind import EVALUATIONS
from trunkline.studies.kinds import kind_of
from trunkline.studies.planner import Plan
from trunkline.studies.summary import write_partial_summary

PARTIAL = RESULTS / "partial"


def partial_folder(plan: Plan) -> Path:
    """Give the folder of partial results, in the study's own folder of results."""
    return plan.study.results_path / PARTIAL.name


def _finished(section: Section) -> list[Run]:
    """List the runs that are trained and scored."""
    return [run for run in section.runs if not run.jobs]


def _share(section: Section) -> str:
    """Say how many of a section's runs are in, as in "12 of 48 runs"."""
    total = section.cost()["runs"]
    return f"{len(_finished(section))} of {'' if section.decided else 'at most '}{total} runs"


def _has_begun(section: Section) -> bool:
    """Say whether a run has finished. A search for the longest rows adds no row, so it is none."""
    return any(not isinstance(run.job.recipe, Longest) for run in _finished(section))


def _write_section(plan: Plan, kind: Kind, folder: Path) -> None:
    read = [kind.name, *plan.followed_by(kind.name)]
    inputs = {name: plan.parts[name].inputs for name in read}
    followed = {name: plan.finished(name) for name in read if name != kind.name}
    section, runs = plan.parts[kind.name], plan.finished(kind.name)
    made = kind.tables.make(
        Stored(plan.store, runs, section.decisions, inputs, followed, section.predictions)
    )
    share = "; ".join(_share(plan.parts[name]) for name in read if name in plan.sections)
    results.write(folder, {name: made[name].assign(partial=share) for name in kind.tables.tables})
    results.analyse(kind, folder)
    results.typeset(kind, folder, plan.study.figures)
    for figure in kind.figures_for(plan.study):
        results.draw(figure, folder, plan.study.figures)


def counts(shares: dict[str, str]) -> str:
    """Join what `write_partial` returns into one line."""
    return "; ".join(f"{name}: {share}" for name, share in shares.items())


def _take_over(made: Path, folder: Path) -> None:
    """Put new partial results in the place of the old, and leave a user's files as they are."""
    new = {folder / file.relative_to(made): file for file in made.rglob("*") if file.is_file()}
    for path, file in new.items():
        if path.is_file() and not is_as_written(path):
            warn(f"{path} is replaced. What it held is in {keep_copy(path, folder.parent)}.")
        with replacing(path, is_ours=True) as scratch:
            shutil.copyfile(file, scratch)
    for path in list(folder.rglob("*")):
        if path not in new and is_as_written(path):
            path.unlink()
            forget_written(path)


def write_partial(plan: Plan) -> dict[str, str]:
    """Write the partial results anew, and return for each section how many runs are in."""
    plan.refuse_stale()
    trained = {name for name, section in plan.sections.items() if _has_begun(section)}
    shown = {kind.name: [kind.name, *plan.followed_by(kind.name)] for kind in plan.summarized}
    if EVALUATIONS.name in shown:
        # It has every stage's values, but only the winners of its own sections.
        shown[EVALUATIONS.name] = list(EVALUATIONS.follows)
    begun = [name for name, parts in shown.items() if trained.intersection(parts)]
    shares = {name: _share(section) for name, section in plan.sections.items()}
    work = plan.study.results_path / OWN
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work, prefix="partial-") as made:
        for name in begun:
            _write_section(plan, kind_of(name), Path(made) / kind_of(name).subfolder)
        if begun:
            write_partial_summary(Path(made), begun, counts(shares), plan.study.demonstration)
        _take_over(Path(made), partial_folder(plan))
    if not begun:
        raise InputError(f"{plan.origin}: no run has finished yet")
    return shares
