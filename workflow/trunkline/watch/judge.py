"""What happens when a user's code opens a file."""

import errno
import functools
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.spec.files import PlannedFile, Snapshot
from trunkline.store.entries import file_digest, stamp
from trunkline.store.installed import UNCOUNTED, is_from_source
from trunkline.watch.places import PACKAGES, Places

# File systems and their servers keep coarse clocks.
CLOCK_SLACK_SECONDS = 2


@dataclass(frozen=True)
class Opening:
    # Absolute, with any links still in it.
    path: Path
    flags: int
    # Whether the opener can be handed another file in its place.
    can_swap: bool

    @property
    def may_write(self) -> bool:
        return self.flags & os.O_ACCMODE != os.O_RDONLY

    @property
    def only_writes(self) -> bool:
        """Whether what the file holds now cannot reach the opener."""
        return bool(self.flags & os.O_ACCMODE == os.O_WRONLY or self.flags & os.O_TRUNC)


@dataclass(frozen=True)
class Answer:
    """With neither field, the file is opened as usual."""

    error: int = 0
    instead: Path | None = None


GO_AHEAD = Answer()


@functools.cache
def _source_libraries(packages: Path) -> dict[str, str]:
    """The libraries in a site-packages that came from git or a folder, by their top names."""
    found: dict[str, str] = {}
    for origin in packages.glob("*.dist-info/direct_url.json"):
        library = metadata.Distribution.at(origin.parent)
        if is_from_source(library):
            tops = {file.parts[0] for file in library.files or () if file.suffix == ".py"}
            own = (top for top in tops if not top.startswith(("_", ".")))
            found |= dict.fromkeys(own, library.metadata["Name"])
    return found


def _plain_name(library: str) -> str:
    return library.lower().replace("_", "-")


class Judge:
    """Lets planned files and libraries through, and raises for any other file of the user's."""

    def __init__(
        self,
        snapshot: Snapshot,
        ours: Sequence[Path],
        variables: Mapping[str, str] | None = None,
        copy: Path | None = None,
        read_only: Sequence[Path] = (),
    ) -> None:
        """`ours` are the job's own files and folders, and `copy` is where the snapshot is run.

        Only a command is given `read_only`: the store, and tokens that are read where they lie.
        """
        self.snapshot = snapshot
        self.places = Places(snapshot.directory, snapshot.ignored, snapshot.editable, variables)
        self._copy = (copy or snapshot.path).resolve()
        self._ours = [path.resolve() for path in (*ours, snapshot.path)]
        self._read_only = [path.resolve() for path in read_only]
        self._planned = {file.path: file for file in snapshot.files}
        self._counted = {*UNCOUNTED, *map(_plain_name, snapshot.libraries)}
        self._began = time.time() - CLOCK_SLACK_SECONDS
        self._written: set[Path] = set()
        # The last read-only file that the code tried to open for writing.
        self.denied: Path | None = None
        self._is_plain_library = functools.cache(self._holds_a_plain_library)

    def _holds_a_plain_library(self, name: str) -> bool:
        """Whether all in a folder can go ahead. Nearly every file is in such a one."""
        folder = Path(name).resolve()
        special = (*self._ours, *self._read_only, *self._planned)
        if any(folder.is_relative_to(path) or path.parent == folder for path in special):
            return False
        if folder.name in PACKAGES or not self.places.holds_libraries(folder):
            return False
        self._check_library(folder)
        return True

    def answer(self, opening: Opening) -> Answer:
        if self._is_plain_library(os.path.dirname(opening.path)):  # noqa: PTH120
            return GO_AHEAD
        folder = opening.path.parent.resolve()
        path = folder / opening.path.name
        self._check_library(path)
        is_library = self.places.holds_libraries(folder)
        if not is_library:
            path = opening.path.resolve()
        if path in self._planned:
            return self._planned_file(self._planned[path], opening)
        if any(map(path.is_relative_to, self._ours)):
            self._check_not_left_out(path, opening)
            return GO_AHEAD
        if any(map(path.is_relative_to, self._read_only)):
            if opening.may_write:
                self.denied = path
            return Answer(errno.EACCES) if opening.may_write else GO_AHEAD
        if is_library:
            return GO_AHEAD
        if folder.name == "__pycache__":
            # Bytecode follows the file that lies there now, which need not be the planned one.
            return Answer(errno.EACCES)
        if opening.flags & os.O_TRUNC or (opening.may_write and not _has_content(path)):
            self._written.add(path)
        elif not opening.only_writes and self._is_an_input(path):
            raise self.unplanned(path)
        return GO_AHEAD

    def _planned_file(self, file: PlannedFile, opening: Opening) -> Answer:
        name = self._short(file.path)
        if opening.only_writes:
            raise InputError(
                f'{self.snapshot.place}: the code writes to "{name}", which is in its identity. '
                f"If that is an output, add this line: {self._line('ignored', name)}"
            )
        if file.copied and opening.can_swap and not opening.may_write:
            return Answer(instead=self.snapshot.path / file.name)
        is_there = file.path.is_file()
        if is_there and (stamp(file.path) == file.stamp or file_digest(file.path) == file.sha256):
            return GO_AHEAD
        raise InputError(f"{name}: changed since the study was planned. Start it again.")

    def _check_not_left_out(self, path: Path, opening: Opening) -> None:
        """Refuse a read of what the snapshot lacks and the user has. Code may shrug that off."""
        if opening.may_write or not path.is_relative_to(self._copy) or path.exists():
            return
        for root in self.snapshot.roots:
            original = root / path.relative_to(self._copy)
            is_bytecode = original.parent.name == "__pycache__"
            if original.is_file() and not is_bytecode and self.places.is_the_users(original):
                raise self.unplanned(original)

    def _check_library(self, path: Path) -> None:
        """Refuse a library from git or a folder that the identity does not count."""
        for depth, part in enumerate(path.parts[:-1], 1):
            if part in PACKAGES:
                name = _source_libraries(Path(*path.parts[:depth])).get(path.parts[depth])
                if name and _plain_name(name) not in self._counted:
                    raise self._uncounted(name, path.parts[depth].removesuffix(".py"))

    def _uncounted(self, library: str, module: str) -> InputError:
        advice = f"Add this line to your function's file: import {module}"
        if self._read_only:
            advice = f'Add it to the command\'s "libraries", as in: libraries: ["{library}"]'
        return InputError(
            f"{self.snapshot.place}: the code loads {library}, which was installed from git or a "
            f"folder and is not in its identity, so nothing was stored. {advice}"
        )

    def _is_an_input(self, path: Path) -> bool:
        return path.is_file() and not self._made_by_the_run(path) and self.places.is_the_users(path)

    def _made_by_the_run(self, path: Path) -> bool:
        """Whether the run wrote a file, perhaps under another name or in a folder since renamed."""
        if path in self._written:
            return True
        if path.stat().st_mtime < self._began:
            return False
        return any(_was_renamed(written, path) for written in self._written)

    def _short(self, path: Path) -> str:
        directory = self.places.directory
        return str(path.relative_to(directory) if path.is_relative_to(directory) else path)

    def _line(self, key: str, name: str) -> str:
        return f"{key}: {json.dumps([*getattr(self.snapshot, key), name], ensure_ascii=False)}"

    def unplanned(self, path: Path) -> InputError:
        """The error for a file that the code needs and its identity lacks."""
        name = self._short(path)
        return InputError(
            f'{self.snapshot.place}: the code reads "{name}", which is not in its identity, so '
            'nothing was stored. If it decides no result, list it under "ignored". '
            f"Otherwise add this line: {self._line('sources', name)}"
        )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _was_renamed(written: Path, path: Path) -> bool:
    is_alike = written.parent == path.parent or written.name == path.name
    return is_alike and not written.exists()
