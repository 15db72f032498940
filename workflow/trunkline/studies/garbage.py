"""What a store can lose: never a result or a tokenizer, nor anything that a study can still use."""

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trunkline.spec.jobs import FinetuneJob, PretrainJob
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.attempts import running_uses
from trunkline.store.entries import SCRATCH, scratch_target
from trunkline.store.states import Trunks, last_forks, saved_states
from trunkline.store.store import Store
from trunkline.studies.kinds import KINDS
from trunkline.studies.planner import Plan

# A younger scratch folder may be a save that is still going on.
ABANDONED_SECONDS = 3600


@dataclass(frozen=True)
class Garbage:
    path: Path
    reason: str

    @property
    def bytes(self) -> int:
        return sum(file.stat().st_size for file in _files(self.path))


def _files(path: Path) -> list[Path]:
    return [file for file in (path, *path.rglob("*")) if file.is_file()]


def _usable_states(plan: Plan) -> Iterator[Path]:
    trunks = Trunks(plan.store)
    # The recipes of each trunk, and the trunks on which a run may yet be trained.
    recipes: dict[str, list[PretrainRecipe]] = {}
    unfinished: set[str] = set()
    for run in plan.runs:
        if not run.cached:
            yield from (state.path for state in saved_states(plan.store, run.identity))
        if isinstance(run.job, FinetuneJob) and run.job.recipe.stop_after:
            whole = run.job.recipe.whole.identity
            may_go_on = plan.study.keep.states != "none" or not plan.decided or not run.cached
            if may_go_on and not plan.store.has(whole):
                yield from (state.path for state in saved_states(plan.store, whole))
        if isinstance(run.job, PretrainJob):
            trunk = run.job.recipe.trunk
            recipes.setdefault(trunk, []).append(run.job.recipe)
            # Pruning can still come back to any trunk.
            if not (run.cached and plan.decided):
                unfinished.add(trunk)
    for trunk, on_trunk in recipes.items():
        states = trunks.states(on_trunk[0])
        if trunk not in unfinished:
            forks = [state for state in states if state.is_fork]
            of_long_decays = last_forks(on_trunk)[:-1]
            last = [state for state in forks if state.step in of_long_decays] + forks[-1:]
            states = {"forks": forks, "last": last, "none": []}[plan.study.keep.states]
        yield from (state.path for state in states)


def _unwanted_weights(plans: Sequence[Plan], contenders: Collection[str]) -> set[str]:
    """Weights that every study of the run gives up. Those of other studies' runs all stay."""
    unwanted: dict[str, bool] = {}
    for plan in plans:
        policy = plan.study.keep.weights
        for run in plan.runs:
            lost = policy == "none" or (policy == "winners" and run.identity not in contenders)
            unwanted[run.identity] = unwanted.get(run.identity, True) and lost and not run.jobs
    return {identity for identity, lost in unwanted.items() if lost}


def _abandoned(store: Store, path: Path) -> bool:
    newest = max(item.stat().st_mtime for item in [path, *_files(path)])
    writers = (scratch_target(path), path.parent.name)
    return time.time() - newest > ABANDONED_SECONDS and not any(map(store.is_locked, writers))


def find_garbage(plans: Sequence[Plan], contenders: Collection[str]) -> Iterator[Garbage]:
    """All that these studies of one store can lose. `contenders` are runs that keep weights."""
    store = plans[0].store
    running = set(running_uses(store))
    usable = {path for plan in plans for path in _usable_states(plan)}
    for owner in sorted((store.root / "states").glob("[!.]*")):
        for state in saved_states(store, owner.name):
            if owner.name not in running and state.path not in usable:
                yield Garbage(state.path, "a state that the study cannot use, or does not keep")
    read = running | {key for plan in plans for part in plan.parts.values() for key in part.data}
    for path in sorted((store.root / "data").glob("[!.]*")):
        if path.name not in read and not store.is_locked(path.name):
            yield Garbage(path, "prepared data that the study does not read")
    for identity in sorted(_unwanted_weights(plans, contenders)):
        if store.weights_path(identity).exists():
            yield Garbage(store.weights_path(identity), "weights that the study does not keep")
    for folder in ("*", "states/[!.]*", "data/[!.]*", "evaluations/[!.]*"):
        for path in sorted(store.root.glob(f"{folder}/{SCRATCH}*")):
            if _abandoned(store, path):
                yield Garbage(path, "left by a job that was killed while it wrote")


def contenders(plan: Plan) -> set[str]:
    """The runs whose weights stay because they won. Until a section is complete, any of it can."""
    found: set[str] = set()
    if plan.study.keep.weights != "winners":
        return found
    for name, section in plan.sections.items():
        winners = KINDS[name].winners
        if winners is None:
            continue
        if not section.is_finished:
            found |= {run.identity for run in section.runs}
        else:
            found |= winners(plan.store, section)
    return found
