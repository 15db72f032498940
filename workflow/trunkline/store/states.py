"""Saved training states, under (owner, step).

Up to its fork a run's states belong to its trunk, where every horizon finds them. Later ones belong
to the run's own identity, so a decayed state can never reach a longer horizon.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trunkline.spec.recipes import PretrainRecipe, Recipe
from trunkline.store.entries import new_entry, remove_entry
from trunkline.store.store import Store

NAME = re.compile(r"(fork|step)-(\d+)")
# The one before the latest is the fallback for a damaged file.
CHECKPOINTS_KEPT = 2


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


class RunStates:
    """The states of one run: its trunk's up to the fork, and its own after that."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        self.store, self.identity = store, recipe.identity
        # A fine-tune shares nothing.
        self.trunk, self.fork = self.identity, 0
        if isinstance(recipe, PretrainRecipe):
            self.trunk, self.fork = recipe.trunk, recipe.rates.fork

    def _on_trunk(self) -> list[State]:
        return [state for state in saved_states(self.store, self.trunk) if state.step <= self.fork]

    def usable(self) -> list[State]:
        """The states that this run can continue from, latest first."""
        return (self._on_trunk() + saved_states(self.store, self.identity))[::-1]

    @contextmanager
    def new(self, step: int) -> Iterator[Path]:
        owner = self.trunk if step <= self.fork else self.identity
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

    def finish(self, keep: str, ends_chain: bool) -> None:
        """Remove the states of a finished run, but for the forks that `keep` names."""
        self._thin(0)
        remove_entry(self.store.states_path(self.identity))
        if keep == "forks":
            return
        forks = [state for state in saved_states(self.store, self.trunk) if state.is_fork]
        for state in forks:
            superseded = ends_chain and (keep == "none" or state != forks[-1])
            if state.step < self.fork or (state.step == self.fork and superseded):
                remove_entry(state.path)
