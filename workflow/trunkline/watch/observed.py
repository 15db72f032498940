"""What a user's code has learnt beside its identity, and whether that is still so.

Code learns from a file that is absent, from a folder's names and from a file in a home's cache.
No identity can hold those beforehand. So the watch notes each with what it was, the notes go into
whatever the job stores, and planning compares them before it uses that again.
"""

import glob
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from trunkline.base.errors import TrunklineError, naming_os_errors
from trunkline.base.folders import OUTPUTS, OWN, RESERVED, RESULTS, typed_path
from trunkline.spec.base import digest
from trunkline.store.entries import file_digest
from trunkline.store.provenance import ATTEMPT_VARIABLE, observed_so_far
from trunkline.store.store import Store
from trunkline.watch.places import Places

# "python" gives the watch of older kernels on any, and "unverified" accepts the hook alone.
WATCH_VARIABLE, UNVERIFIED = "TRUNKLINE_WATCH", "unverified"
ABSENT, FOLDER = "absent", "a folder"
# A larger file is known by its size and time.
MOST_HASHED_BYTES = 64 * 2**20
OWN_FILES = {"trunkline.lock", "trunkline.budget.json"}
OF_RESULTS = {*RESERVED, OUTPUTS.name, "summary.md", "summary.html", "OUTDATED.md"}
# Whether a path is there, a file's content, a folder's names, and the matches of a pattern.
Fact = Literal["path", "content", "listing", "matches"]


def note(key: str, value: str | None) -> None:
    """Leave a note for all that this attempt stores from now on. None takes one back."""
    folder = os.environ.get(ATTEMPT_VARIABLE)
    if folder:
        path = Path(folder, f"observed-{os.uname().nodename}-{os.getpid()}.jsonl")
        with naming_os_errors(path), path.open("a") as file:
            print(json.dumps([key, value]), file=file)


def drop_notes() -> None:
    """Drop the notes so far, before other code begins whose result does not rest on them."""
    folder, is_unverified = os.environ.get(ATTEMPT_VARIABLE), WATCH_VARIABLE in observed_so_far()
    for path in Path(folder).glob("observed-*.jsonl") if folder else ():
        path.unlink()
    if is_unverified:
        note(WATCH_VARIABLE, UNVERIFIED)


class Observer:
    """Finds facts as they are now, for a job to note them and for a plan to compare them."""

    def __init__(self, places: Places, store: Store) -> None:
        self.places, self.store = places, store
        # Any of a store's parts can be a link to another disk.
        self._parts = {part.resolve(): part.name for part in store.parts()}
        self._own = {store.root.resolve(), *self._parts}
        self._now: dict[str, str] = {}

    def name(self, path: Path) -> str:
        """Name a path as a colleague's copy of the project, or their home, would have it too."""
        for folder, start in ((self.places.directory, "."), (Path.home().resolve(), "~")):
            if path.is_relative_to(folder):
                return str(start / path.relative_to(folder))
        return str(path)

    def _path(self, name: str) -> Path:
        return self.places.directory / typed_path(name)

    def in_store(self, path: Path) -> Path | None:
        """Name a path without links within the store, if it lies in one of the store's parts."""
        part = next((place for place in (path, *path.parents) if place in self._parts), None)
        return part and self._parts[part] / path.relative_to(part)

    def counts(self, path: Path) -> bool:
        """Whether a path may count, and is none that Trunkline itself makes."""
        name = self.in_store(path)
        if path in self._own or path.name in OWN_FILES:
            return False
        if name and self.store.owns(self.store.root / name):
            return False
        for place in (path, *path.parents):
            is_results = place == self.places.directory / RESULTS or os.path.isdir(place / OWN)  # noqa: PTH112
            if is_results and (place == path or path.relative_to(place).parts[0] in OF_RESULTS):
                return False
            if place == self.places.directory:
                break
        return self.places.may_count(path)

    def _counted(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self.counts(self._path(name))}

    def _names(self, fact: str, name: str) -> set[str]:
        if fact == "listing":
            return self._counted(map(self.name, self._path(name).glob("*")))
        directory = self.places.directory
        found = glob.glob(str(typed_path(name)), root_dir=directory, recursive=True)  # noqa: PTH207
        return self._counted(self.name(directory / each) for each in found)

    def value(self, fact: str, name: str, keep: bool = False) -> str:
        """Find a fact as it is now. With `keep`, the store gets the names behind its digest."""
        path = self._path(name)
        if fact in ("listing", "matches"):
            names = self._names(fact, name)
            listed = digest(sorted(names))
            with suppress(TrunklineError):
                if keep:
                    self.store.add_listing(listed, dict.fromkeys(names, ""))
            return listed
        if not os.path.exists(path):  # noqa: PTH110
            return ABSENT
        if path.is_dir():
            return FOLDER
        status = path.stat()
        if fact == "path" or not os.access(path, os.R_OK) or not path.is_file():
            return f"a file of {status.st_size:,} bytes"
        is_large = status.st_size > MOST_HASHED_BYTES
        return f"{status.st_size}-{status.st_mtime_ns}" if is_large else file_digest(path)

    def _change(self, key: str, then: str) -> tuple[str, str] | None:
        """Say what has changed, as a name to list and in words."""
        fact, _, name = key.partition(" ")
        path = self._path(name)
        # A node can have disks that this machine lacks.
        is_elsewhere = Path(name).is_absolute() and not os.path.isdir(path.parent)  # noqa: PTH112
        if (is_elsewhere and fact != "matches") or self.places.is_ignored(path):
            return None
        if key not in self._now:
            self._now[key] = self.value(fact, name)
        now = self._now[key]
        if now == then:
            return None
        if fact == "content" and self.counts(path):
            return name, f'read "{name}", which has changed since'
        if fact == "path" and self.counts(path):
            return name, f'looked for "{name}", which was {then} and is now {now}'
        if fact in ("content", "path"):
            return None
        before, names = self.store.listing(then), self._names(fact, name)
        pattern = name if fact == "matches" else f"{name}/*".removeprefix("./")
        if before is None:
            return pattern, f'listed "{pattern}", which has other files now'
        for other in sorted(self._counted(before) ^ names):
            fate = "is new" if other in names else "is gone"
            return pattern, f'listed "{pattern}", where "{other}" {fate}'
        return None

    def first_change(self, observed: Mapping[str, str]) -> str | None:
        """Describe the first of a result's notes that is no longer true, with what to do."""
        if WATCH_VARIABLE in observed and os.getenv(WATCH_VARIABLE) != UNVERIFIED:
            return (
                "a stored result was made where not all of its files could be seen. To use it all "
                f"the same, set {WATCH_VARIABLE}={UNVERIFIED}."
            )
        for key, then in observed.items():
            change = None if key == WATCH_VARIABLE else self._change(key, then)
            if change:
                return (
                    f"for a stored result, the code {change[1]}. If that decides no result, list "
                    f'"{change[0]}" under "ignored". Otherwise list it under "sources", if it is '
                    "there."
                )
        return None
