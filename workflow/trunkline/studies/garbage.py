"""What a study wants kept, as its root, and what a store can lose since no root wants it.

A root lists the states, weights and prepared data that the study's plan and its `keep` still need.
Garbage is what neither a root nor a running job wants, and what killed jobs have left. A result or
a tokenizer is never garbage, nor any file that we did not write.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from trunkline.spec.recipes import Recipe
from trunkline.spec.steps import Rates
from trunkline.store.entries import LEFTOVER, SCRATCH, paths_in, scratch_target, written_files
from trunkline.store.roots import Root, States, Wanted, of_running_jobs, save_root
from trunkline.store.states import Trunks, last_forks, saved_states
from trunkline.store.store import FOLDERS, Store
from trunkline.studies.kinds import kind_of
from trunkline.studies.planner import Plan

# A younger scratch folder may be a save that is still going on.
ABANDONED_SECONDS = 3600


def _wanted_states(plan: Plan) -> States:
    """Find the states to keep: all that unfinished runs may use, and the forks `keep` names."""
    wanted: States = {}
    trunks, keep = Trunks(plan.store), plan.study.keep.states
    # The recipes of each trunk, and the trunks on which a run may yet be trained.
    recipes: dict[str, list[Recipe]] = {}
    rates: dict[str, list[Rates]] = {}
    unfinished: set[str] = set()
    for run in plan.runs:
        if not run.cached:
            wanted[run.identity] = "all"
        recipe = run.job.recipe
        if run.job.is_stopped:
            may_go_on = keep != "none" or not plan.decided or not run.cached
            if may_go_on and not plan.store.has(recipe.trunk):
                wanted[recipe.trunk] = "all"
        elif step_plan := recipe.step_plan:
            recipes.setdefault(step_plan.trunk, []).append(recipe)
            rates.setdefault(step_plan.trunk, []).append(step_plan.rates)
            # Pruning can still come back to any trunk.
            if not (run.cached and plan.decided):
                unfinished.add(step_plan.trunk)
    for trunk, on_trunk in recipes.items():
        forks = [state for state in trunks.states(on_trunk[0]) if state.is_fork]
        of_long_decays = last_forks(rates[trunk])[:-1]
        last = [state for state in forks if state.step in of_long_decays] + forks[-1:]
        kept = [state.path.name for state in {"forks": forks, "last": last, "none": []}[keep]]
        for owner in {trunk, *trunks.owners(on_trunk[0])}:
            wanted[owner] = "all" if trunk in unfinished else kept
    return wanted


def _wanted_weights(plan: Plan) -> set[str]:
    """Find the weights that `keep` names, and those that a job has yet to read."""
    policy = plan.study.keep.weights
    wanted = {name for run in plan.runs for job in run.jobs for name in job.holds}
    if policy == "none":
        return {name for run in plan.runs for job in run.scoring.jobs for name in job.holds}
    for name, section in plan.sections.items():
        winners = kind_of(name).winners
        if winners and policy == "winners" and section.is_finished:
            wanted |= winners(plan.store, section)
        else:
            # Until a section is complete, any of it can win. A stopped fine-tune has no weights.
            wanted |= {run.identity for run in section.runs if not run.job.is_stopped}
    return wanted


def root_of(plan: Plan) -> Root:
    """Make a study's root: what it wants kept, and the weights that it gives up."""
    study, weights = plan.study, _wanted_weights(plan)
    return Root(
        study=plan.origin,
        project=str(Path.cwd()),
        results=study.results,
        day=datetime.now(UTC).date().isoformat(),
        weights=sorted(weights),
        gives_up=sorted({run.identity for run in plan.runs} - weights),
        states=_wanted_states(plan),
        data=sorted({identity for part in plan.parts.values() for identity in part.data}),
        tensorboard=str(study.tensorboard_path) if study.tensorboard else None,
        trackio=study.trackio,
    )


def leave_root(plan: Plan) -> None:
    """Tell the store what the study wants kept, and what identifies its inputs."""
    root = root_of(plan)
    with plan.store.lock("roots"):
        save_root(plan.store, plan.context.root, root)
    plan.context.known.save()


@dataclass(frozen=True)
class Garbage:
    path: Path
    reason: str

    @property
    def bytes(self) -> int:
        try:
            return sum(file.lstat().st_size for file in written_files(self.path))
        except FileNotFoundError:
            # A running job has just removed it.
            return 0


def _abandoned(store: Store, path: Path) -> bool:
    try:
        newest = max(item.lstat().st_mtime for item in [path, *path.rglob("*")])
    except FileNotFoundError:
        # Its job is still at work, and has just renamed it.
        return False
    writers = (scratch_target(path), path.parent.name)
    return time.time() - newest > ABANDONED_SECONDS and not any(map(store.is_locked, writers))


def _unwanted(store: Store, roots: list[Root]) -> Iterator[Garbage]:
    wanted = Wanted([*roots, of_running_jobs(store)])
    for owner in store.names("states"):
        for state in saved_states(store, owner):
            if not wanted.state(state.path):
                yield Garbage(state.path, "a state that no study can use, or keeps")
    for identity in store.names("data"):
        if not (wanted.data(identity) or store.is_locked(identity)):
            yield Garbage(store.data_path(identity), "prepared data that no study reads")
    for identity in store.names("staged"):
        weights = store.staged_weights(identity)
        if not (weights.with_name("run").is_dir() or store.is_locked(identity)):
            yield Garbage(weights.parent, "left by a job that was killed while it wrote")
    # Weights cannot be had again for less than their run cost, so a study has to give them up.
    given_up = {identity for root in roots for identity in root.gives_up}
    for identity in store.names("weights"):
        if identity in given_up and not wanted.weights_of(identity):
            yield Garbage(store.weights_path(identity), "weights that no study keeps")


def find_garbage(store: Store, roots: Iterable[Root]) -> list[Garbage]:
    """List what no root or running job wants, and the scratch folders of killed jobs."""
    found = [item for item in _unwanted(store, list(roots)) if any(written_files(item.path))]
    taken = {item.path for item in found}
    for folder in FOLDERS:
        for pattern in (f"{folder}/{SCRATCH}*", f"{folder}/*/{SCRATCH}*"):
            for path in filter(store.owns, paths_in(store.root, pattern)):
                is_ours = LEFTOVER.fullmatch(path.name) and path.parent not in taken
                if is_ours and _abandoned(store, path):
                    found.append(Garbage(path, "left by a job that was killed while it wrote"))
    return found
