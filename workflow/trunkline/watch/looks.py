"""Choosing which of a program's looks at paths and folders are noted in its result.

Most looks teach it nothing that could change: an import searches folders, a path is resolved step
by step, and an output is looked for before it is written. A note of those would refuse a study for
a new file that has nothing to do with it.
"""

import fnmatch
import glob
import itertools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from trunkline.watch.calls import Call
from trunkline.watch.observed import Fact, Observer, note
from trunkline.watch.places import SHARED_MEMORY


class Looks:
    def __init__(self, observer: Observer, known: Sequence[Path], is_one_of_several: bool) -> None:
        """`known` are the files that the identity holds. Other ranks have watches of their own."""
        self._observer, self._places = observer, observer.places
        self._is_one_of_several = is_one_of_several
        self._noted: set[str] = set()
        # The folders that the code has made, and the paths whose presence tells it nothing.
        self._made: set[Path] = set()
        self._known_folders = {self._places.directory, *(path.parent for path in known)}
        self._plain = {*known, *(p for f in self._known_folders for p in (f, *f.parents))}
        self._scratch = {Path(tempfile.gettempdir()).resolve(), Path("/tmp"), SHARED_MEMORY}
        # By thread: the folders whose listing is a search, and the last path that it looked at.
        self._searched: set[tuple[int, Path]] = set()
        self._last: dict[int, Path] = {}
        # The threads that have a pattern, the folders that they went through, the patterns' ends.
        self._globbing, self._globbed, self._patterns = set[int](), set[Path](), set[str]()

    def _key(self, fact: Fact, path: Path) -> str:
        return f"{fact} {self._observer.name(path)}"

    def add(self, fact: Fact, path: Path) -> None:
        key = self._key(fact, path)
        if key not in self._noted and self._made.isdisjoint((path, *path.parents)):
            self._noted.add(key)
            note(key, self._observer.value(fact, self._observer.name(path), keep=True))

    def changed(self, path: Path, is_a_new_folder: bool = False) -> None:
        """Note that the code has written a path, so that what was there before is no input."""
        if is_a_new_folder:
            self._made.add(path)
        places = [place for place in (path, *path.parents) if place not in self._plain]
        self._plain.update(places)
        keys = {self._key("path", place) for place in places} | {self._key("content", path)}
        if is_a_new_folder:
            keys.add(self._key("listing", path))
        is_told = self._is_one_of_several and self._observer.counts(path)
        for key in keys if is_told else keys & self._noted:
            note(key, None)

    def take(self, call: Call, path: Path, is_a_link: bool) -> None:
        """Hear of a call that reads no file. `is_a_link` is for a file in a trainer's mirror."""
        if call.kind in ("make", "change"):
            self.changed(path, call.kind == "make" and not path.exists())
        elif call.kind == "look":
            self._last[call.pid] = path
            # A search asks of every link in a folder whether it leads to another folder.
            is_passed = is_a_link and path.parent in self._globbed
            if not is_passed or any(fnmatch.fnmatch(path.name, end) for end in self._patterns):
                self._look(path)
        elif call.kind == "glob":
            self._globbing.add(call.pid)
            self._patterns.add(path.name)
            start = itertools.takewhile(lambda part: not glob.has_magic(part), path.parts)
            if self._names_count(Path(*start)):
                self.add("matches", path)
        elif call.kind == "search":
            self._searched.add((call.pid, path))
            if call.pid in self._globbing:
                self._globbed.add(path)
        elif call.kind == "list" and not self._is_a_search(call, path) and self._names_count(path):
            self.add("listing", path)

    def _look(self, path: Path) -> None:
        if path.name.startswith("__init__."):
            # An import asks so of any folder that has a module's name.
            self._plain.add(path.parent)
        elif path not in self._plain and self._observer.counts(path):
            # Folders outside the project differ from node to node.
            is_the_nodes = path.is_dir() or path.parent in self._scratch or len(path.parts) <= 2
            if path.is_relative_to(self._places.directory) or not is_the_nodes:
                self.add("path", path)

    def _is_a_search(self, call: Call, folder: Path) -> bool:
        # Only the kernel's call has flags. The hook tells a search itself.
        if not call.flags & os.O_DIRECTORY:
            return False
        # A Python that has lost the hook with its PYTHONPATH looks at a folder before it searches.
        is_like_one = self._last.pop(call.pid, None) == folder and call.program.startswith("python")
        if is_like_one and (folder == self._places.directory or any(folder.glob("*.py"))):
            self._searched.add((call.pid, folder))
        return (call.pid, folder) in self._searched

    def _names_count(self, folder: Path) -> bool:
        # Users keep their own data beside a store's.
        if folder in self._known_folders or self._observer.in_store(folder) == Path("data"):
            return folder not in self._scratch
        is_the_nodes = folder in self._scratch or len(folder.parts) <= 2
        return self._observer.counts(folder) and not (
            is_the_nodes or self._places.holds_libraries(folder)
        )
