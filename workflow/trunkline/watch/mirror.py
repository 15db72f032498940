"""The folder in which a trainer starts: the project as it is, with writes that stay the run's own.

In the real folder, the runs of a sweep would overwrite each other's `out/`. In a bare copy, a
trainer would silently not find its files. So the mirror begins as the planned code, and gets each
other file of the project, as a link, just before the trainer first asks for it.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from trunkline.base.folders import OWN
from trunkline.spec.files import Snapshot
from trunkline.store.entries import CHECKSUMS, check_entry, copy_out
from trunkline.store.store import Store
from trunkline.watch.calls import Call
from trunkline.watch.places import Places

LEFT_OUT = {".git", ".snakemake", "__pycache__", OWN}
# Where no watch tells what is asked for, this many names are linked beforehand.
MOST_NAMES = 10_000


class Mirror:
    """`top` stands for the root of the file system, so that `../data` is found too."""

    def __init__(self, top: Path, snapshot: Snapshot, places: Places, store: Store) -> None:
        self.top, self._snapshot, self._places = top.resolve(), snapshot, places
        self.directory = self.top / places.directory.relative_to("/")
        self._hidden = {
            *(part.resolve() for part in store.parts() if part.name != "data"),
            self.top,
        }
        # Each name comes only once, so that what the trainer removes stays away.
        self._brought: set[Path] = set()

    def create(self) -> None:
        check_entry(self._snapshot.path)
        copy_out(self._snapshot.path, self.directory)
        (self.directory / CHECKSUMS).unlink()
        for file in self._snapshot.files:
            place = self.directory / file.name
            if file.copied:
                # So that one script can start another.
                place.chmod(0o755)
            else:
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(file.path)

    def real(self, place: Path) -> Path:
        """Find the user's path behind a place in the mirror, also for code from another folder."""
        plain = "/" / place.relative_to(self.top)
        others = self._snapshot.roots[1:] if self.directory in place.parents else []
        paths = (plain, *(root / place.relative_to(self.directory) for root in others))
        return next(filter(os.path.lexists, paths), plain)

    def _bring(self, place: Path) -> None:
        real = self.real(place)
        if place in self._brought or place.name in LEFT_OUT or real in self._hidden:
            return
        self._brought.add(place)
        if os.path.lexists(place) or not os.path.lexists(real):
            return
        is_own = real.is_dir() and not (real.is_symlink() or self._is_shared(real))
        with suppress(FileNotFoundError, NotADirectoryError):
            place.mkdir() if is_own else place.symlink_to(real)

    def _is_shared(self, real: Path) -> bool:
        """Say whether the trainer writes to a path in the project itself."""
        return self._places.is_ignored(real) or self._places.holds_libraries(real)

    def _stands_in(self, link: Path) -> bool:
        """Whether a link is ours, to a file of the user's that a run must not write over."""
        real = self.real(link)
        return link.readlink() == real and real.is_file() and not self._is_shared(real)

    def _fill(self, folder: Path) -> None:
        for real in self.real(folder).glob("*"):
            self._bring(folder / real.name)

    def prepare_for(self, call: Call) -> Path | None:
        """Bring what a call will meet, and return its place, unless it leads out by a link."""
        place, parts = self.top, call.path.relative_to(self.top).parts
        for part in parts:
            if place.is_symlink() or (part == ".." and place == self.top):
                return None
            place = place.parent if part == ".." else place / part
            self._bring(place)
        if not place.is_symlink():
            if call.kind in ("open", "list", "search") and place.is_dir():
                self._fill(place)
        elif call.only_writes and not call.flags & os.O_EXCL and self._stands_in(place):
            place.unlink()
            place.touch()
        return place

    def fill_ahead(self) -> None:
        queue = [self.directory]
        for folder in queue:
            if len(self._brought) < MOST_NAMES:
                self._fill(folder)
                queue += (p for p in folder.iterdir() if p.is_dir() and not p.is_symlink())

    def move_outputs(self, target: Path) -> int:
        """Move the files that the trainer has written to a folder, and return their number."""
        planned = {self.directory / file.name for file in self._snapshot.files}
        found = (Path(folder, name) for folder, _, names in os.walk(self.top) for name in names)
        own = [p for p in found if not (p in planned or p.is_symlink() or "__pycache__" in p.parts)]
        for path in own:
            is_inside = path.is_relative_to(self.directory)
            name = path.relative_to(self.directory if is_inside else self.top)
            place = target / name if is_inside else target / "elsewhere" / name
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, place)
        return len(own)
