"""Saved training states, under (owner, step).

Up to its fork a run's states belong to its trunk, where every horizon and every decay finds them.
Later ones belong to the run's own identity, so a decayed state can never reach another run.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trunkline.spec.recipes import FinetuneRecipe, PretrainRecipe, Recipe
from trunkline.spec.schedule import WsdSchedule
from trunkline.spec.steps import StepPlan
from trunkline.spec.trunks import trunk_names
from trunkline.store.entries import new_entry, read_json, remove_entry
from trunkline.store.provenance import Provenance, unknown_origin
from trunkline.store.roots import Wanted
from trunkline.store.store import Store

NAME = re.compile(r"(fork|step)-(\d+)")
# The one before the latest is the fallback for a damaged file.
CHECKPOINTS_KEPT = 2
ORIGINS = "origins.json"


@dataclass(frozen=True, order=True)
class State:
    step: int
    is_fork: bool
    path: Path


def saved_states(store: Store, owner: str) -> list[State]:
    """The states of a trunk or a run, earliest first."""
    states = []
    for path in store.states_path(owner).glob("*"):
        name = NAME.fullmatch(path.name)
        if name:
            states.append(State(step=int(name[2]), is_fork=name[1] == "fork", path=path))
    return sorted(states)


def origins_of(state: Path, step: int) -> list[Provenance]:
    """Where each stretch of a state's steps was trained."""
    if not (state / ORIGINS).exists():
        return [unknown_origin(step)]
    return list(read_json(state, ORIGINS))


class Trunks:
    """Finds the states of trunks, also under the names that the first release gave them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # Listed once, since asking for every name would be slow on a network's file system.
        self._owners = {path.name for path in (store.root / "states").glob("*")}

    def owners(self, recipe: PretrainRecipe) -> list[str]:
        """The names under which the store had states of a run's trunk, when it was listed."""
        if not self._owners:
            return []
        return [name for name in trunk_names(recipe.plain()) if name in self._owners]

    def states(self, recipe: PretrainRecipe) -> list[State]:
        """The states of a run's trunk, earliest first. Some may lie beyond its fork."""
        return _states_of(self.store, self.owners(recipe))


def _states_of(store: Store, owners: Iterable[str]) -> list[State]:
    return sorted(state for owner in owners for state in saved_states(store, owner))


class RunStates:
    """The states of one run: its trunk's up to the fork, and its own after that."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self.identity = store, recipe.identity
        if isinstance(recipe, FinetuneRecipe):
            self.identity = recipe.whole.identity
        # A fine-tune that stops on the way sets this and its fork to its last step.
        self.last_step = math.inf
        self._plan: StepPlan | None = None
        self._trunk_owners: set[str] = set()
        if isinstance(recipe, PretrainRecipe):
            self._plan = recipe.step_plan
            self._trunk_owners = {self._plan.trunk, *Trunks(store).owners(recipe)}
        self.fork = self._plan.rates.fork if self._plan else 0

    def on_trunk(self) -> list[State]:
        """All states of its trunk, earliest first."""
        return _states_of(self.store, self._trunk_owners)

    def usable(self) -> list[State]:
        """The states that this run can continue from, latest first."""
        shared = [state for state in self.on_trunk() if state.step <= self.fork]
        own = [s for s in saved_states(self.store, self.identity) if s.step <= self.last_step]
        return (shared + own)[::-1]

    @contextmanager
    def new(self, step: int) -> Iterator[Path]:
        owner = self._plan.state_key(step) if self._plan else self.identity
        kind = "fork" if step == self.fork else "step"
        with new_entry(self.store.states_path(owner) / f"{kind}-{step:09d}") as folder:
            yield folder
        self._thin(CHECKPOINTS_KEPT)

    def _thin(self, keep: int) -> None:
        """Remove this run's older checkpoints. Those before an earlier fork are another run's."""
        states = self.usable()
        since = next((s.step for s in states if s.is_fork and s.step < self.fork), 0)
        for state in states[keep:]:
            if not state.is_fork and state.step > since:
                remove_entry(state.path)

    def leave_the_last(self) -> None:
        """Remove the states of a fine-tune that has stopped, but for the one to go on from."""
        for state in self.usable()[1:]:
            remove_entry(state.path)

    def finish(
        self,
        keep: str,
        ends_chain: bool,
        kept_forks: Collection[int] = (),
        others: Wanted | None = None,
    ) -> None:
        """Remove the states of a finished run, but for the forks that `keep` or `others` want.

        `kept_forks` are the last of other decays, and go only with the whole trunk.
        """
        self._thin(0)
        remove_entry(self.store.states_path(self.identity))
        if keep == "forks":
            return
        if keep == "none" and ends_chain:
            kept_forks = ()
        forks = [state for state in self.on_trunk() if state.is_fork]
        for state in forks:
            superseded = ends_chain and (keep == "none" or state != forks[-1])
            is_passed = state.step < self.fork or (state.step == self.fork and superseded)
            is_wanted = state.step in kept_forks or (others and others.state(state.path))
            if is_passed and not is_wanted:
                remove_entry(state.path)


def last_forks(recipes: Iterable[PretrainRecipe]) -> list[int]:
    """Of one trunk's runs, the last fork for each length of decay.

    A long decay leaves the trunk early, so a longer horizon of it cannot use a short one's fork.
    """
    last: dict[int, int] = {}
    for rates in (recipe.rates for recipe in recipes):
        if isinstance(rates, WsdSchedule):
            last[rates.decay_percent] = max(rates.fork, last.get(rates.decay_percent, 0))
    return sorted(last.values())
