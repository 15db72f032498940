"""Roots: what each study on a store wants kept. Only what no root wants may be removed.

A study leaves its root whenever it starts, so a colleague's `gc` knows of it without being told.
A running job is a root too. What a store held before it had roots is under the root `earlier`,
since the studies that made it never said what they want.
"""

import functools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from trunkline.base.errors import InputError
from trunkline.spec.base import Spec
from trunkline.store.attempts import running
from trunkline.store.entries import SCRATCH, write_json
from trunkline.store.store import Store

EARLIER = "earlier"
States = dict[str, Literal["all"] | list[str]]


class Root(Spec):
    # The study's file, its working directory, its folder of results, and the day of its last start.
    study: str = ""
    project: str = ""
    results: str = ""
    day: str = ""
    # The runs whose weights it wants, and its runs whose weights it has no use for.
    weights: list[str] = []
    gives_up: list[str] = []
    # By a trunk or a run: the names of the states that it wants, or all while it may yet train.
    states: States = {}
    data: list[str] = []
    # Where its runs are shown while they train.
    tensorboard: str | None = None
    trackio: str | None = None


def launch_lock(name: str) -> str:
    """Name the lock that a study's head process holds for as long as it lives."""
    return f"launch-{name}"


def _path(store: Store, name: str) -> Path:
    return store.root / "roots" / f"{name}.json"


def _of_everything(store: Store) -> Root:
    states: States = dict.fromkeys(store.names("states"), "all")
    return Root(weights=store.names("weights"), states=states, data=store.names("data"))


def read_roots(store: Store) -> dict[str, Root]:
    """Read the studies' roots, by their names."""
    if not (store.root / "roots").is_dir():
        return {EARLIER: _of_everything(store)}
    roots = {}
    for path in sorted(filter(store.owns, store.root.glob("roots/[!.]*.json"))):
        try:
            with suppress(FileNotFoundError):
                roots[path.stem] = Root.model_validate_json(path.read_bytes())
        except (ValidationError, PermissionError):
            raise InputError(
                f"{path}: it cannot be read, so what its study wants kept is not known. Start that "
                "study again, or delete the file."
            ) from None
    return roots


def _begin_roots(store: Store) -> None:
    if not (store.root / "roots").is_dir():
        # In one step, since an empty folder would say that nobody wants anything.
        begun = store.root / f"{SCRATCH}roots"
        write_json(begun / f"{EARLIER}.json", _of_everything(store).plain())
        begun.rename(store.root / "roots")


def save_root(store: Store, name: str, root: Root) -> None:
    """Write a study's root.

    The caller holds the lock "roots", as `gc` does from its first look to its last removal.
    """
    _begin_roots(store)
    write_json(_path(store, name), root.plain(), indent=None)


def drop_root(store: Store, name: str) -> None:
    _begin_roots(store)
    _path(store, name).unlink(missing_ok=True)


def of_running_jobs(store: Store) -> Root:
    held = [name for attempt in running(store) for name in (*attempt.uses, *attempt.holds)]
    return Root(weights=held, states=dict.fromkeys(held, "all"), data=held)


class Wanted:
    """What any of some roots wants."""

    def __init__(self, roots: Iterable[Root]) -> None:
        self._roots = list(roots)

    @classmethod
    def by_others(cls, store: Store, own: str) -> Self:
        """Collect what all roots but `own` want. If one is unreadable, all is wanted."""
        try:
            return cls(root for name, root in read_roots(store).items() if name != own)
        except InputError:
            return cls([_of_everything(store)])

    @functools.cached_property
    def _weights(self) -> set[str]:
        return {run for root in self._roots for run in root.weights}

    def weights_of(self, run: str) -> bool:
        return run in self._weights

    def state(self, path: Path) -> bool:
        wanted = (root.states.get(path.parent.name, ()) for root in self._roots)
        return any(names == "all" or path.name in names for names in wanted)

    def data(self, identity: str) -> bool:
        return any(identity in root.data for root in self._roots)
