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

from trunkline.spec.recipes import Recipe
from trunkline.spec.schedule import WsdSchedule
from trunkline.spec.steps import Rates
from trunkline.store.entries import new_entry, paths_in, read_json, remove_entry
from trunkline.store.migrations import older_trunk_names, unknown_origin
from trunkline.store.provenance import Provenance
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
    """List the states of a trunk or a run, earliest first."""
    states = []
    for path in paths_in(store.states_path(owner), "*"):
        name = NAME.fullmatch(path.name)
        if name:
            states.append(State(step=int(name[2]), is_fork=name[1] == "fork", path=path))
    return sorted(states)


def origins_of(state: Path, step: int) -> list[Provenance]:
    """Read where each stretch of a state's steps was trained."""
    if not (state / ORIGINS).exists():
        return [unknown_origin(step)]
    return list(read_json(state, ORIGINS))


class Trunks:
    """Finds the saved states of trunks."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # Listed once, since asking for every name would be slow on a network's file system.
        self._owners = {path.name for path in (store.root / "states").glob("*")}

    def owners(self, recipe: Recipe) -> list[str]:
        """List the names under which the store had states of a run's trunk when it was read."""
        if not self._owners:
            return []
        names = dict.fromkeys([recipe.trunk, *older_trunk_names(recipe.plain())])
        return [name for name in names if name in self._owners]

    def states(self, recipe: Recipe) -> list[State]:
        """List the states of a run's trunk, earliest first. Some may lie beyond its fork."""
        return _states_of(self.store, self.owners(recipe))


def _states_of(store: Store, owners: Iterable[str]) -> list[State]:
    return sorted(state for owner in owners for state in saved_states(store, owner))


class RunStates:
    """The states of one run: its trunk's up to the fork, and its own after that."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self._plan = store, recipe.step_plan
        # Without a plan of steps, all its states lie under one name.
        self.identity = recipe.identity if self._plan else recipe.trunk
        # A fine-tune that stops on the way sets this and its fork to its last step.
        self.last_step = math.inf
        self._trunk_owners = {recipe.trunk, *Trunks(store).owners(recipe)} if self._plan else set()
        self.fork = self._plan.rates.fork if self._plan else 0

    @property
    def owners(self) -> list[str]:
        """All names under which it reads or saves states."""
        return [*sorted(self._trunk_owners), self.identity]

    def on_trunk(self) -> list[State]:
        """List all states of the run's trunk, earliest first."""
        return _states_of(self.store, self._trunk_owners)

    def usable(self) -> list[State]:
        """List the states that this run can continue from, latest first."""
        shared = [state for state in self.on_trunk() if state.step <= self.fork]
        own = [s for s in saved_states(self.store, self.identity) if s.step <= self.last_step]
        return (shared + own)[::-1]

    @contextmanager
    def new(self, step: int) -> Iterator[Path]:
        """Yield a folder for the state after this step, and then remove older checkpoints."""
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


def last_forks(schedules: Iterable[Rates]) -> list[int]:
    """Find the last fork for each length of decay, among the schedules of one trunk's runs.

    A long decay leaves the trunk early, so a longer horizon of it cannot use a short one's fork.
    """
    last: dict[int, int] = {}
    for rates in schedules:
        if isinstance(rates, WsdSchedule):
            last[rates.decay_percent] = max(rates.fork, last.get(rates.decay_percent, 0))
    return sorted(last.values())
