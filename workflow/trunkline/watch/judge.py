"""What happens when a user's code asks about a file.

Its planned files, libraries and the job's own go ahead. Reading any other file of the user's stops
the job, with the line to add to the study. What it learns without reading goes to `looks`.
"""

import errno
import functools
import glob
import json
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.folders import WORK
from trunkline.spec.files import PlannedFile, Snapshot
from trunkline.spec.jobs import Job
from trunkline.store.entries import file_digest, stamp
from trunkline.store.installed import UNCOUNTED, is_from_source
from trunkline.store.store import Store
from trunkline.watch.calls import GO_AHEAD, Answer, Call
from trunkline.watch.looks import Looks
from trunkline.watch.mirror import Mirror
from trunkline.watch.network import Connections
from trunkline.watch.observed import Observer
from trunkline.watch.places import PACKAGES, SHARED_MEMORY, Places

# File systems and their servers keep coarse clocks.
CLOCK_SLACK_SECONDS = 2
HUB_MODEL = re.compile(r"/models--([^/]+)(?:/snapshots/([0-9a-f]{40}))?")
# The Hub's client keeps a file for each branch or tag that it has resolved, and none for a commit.
HUB_DATASET_BRANCH = re.compile(r"/datasets--([^/]+)/refs/[^/]")
# What these start has files of its own, or is no child of the job's.
OUT_OF_SIGHT = {"docker", "podman", "apptainer", "singularity", "enroot", "ssh", "srun", "sbatch"}
NETWORK, DOWNLOADERS = "network", {"curl", "wget"}
LIBRARIES_MEMORY = re.compile(r"__KMP_|nccl|psm|sem\.|cuda|nv|torch_|ucx|vader|sm_segment")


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
    def __init__(
        self,
        snapshot: Snapshot,
        job: Job,
        ours: Sequence[Path] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """`ours` are the job's own files and folders, and `variables` those of its code."""
        self.snapshot, self._job = snapshot, job
        self.places = Places(snapshot.directory, snapshot.ignored, snapshot.editable, variables)
        self._store = Store(job.store)
        self._copy = snapshot.path.resolve()
        self._ours = [path.resolve() for path in (*ours, snapshot.path)]
        if not job.runs_a_command:
            self._ours.append(self.places.directory / WORK)
        # What the job reads where it lies, and the identity holds as data or as a model.
        self._inputs = {path.resolve() for path in job.read_in_place}
        self._base = job.model_folder and job.model_folder.resolve()
        self._models = {m.hub.replace("/", "--").lower(): m.revision for m in job.known_models}
        self._planned = {file.path: file for file in snapshot.files}
        self._counted = {*UNCOUNTED, *map(_plain_name, snapshot.libraries)}
        self._began = time.time() - CLOCK_SLACK_SECONDS
        self._written: set[Path] = set()
        self._observer = Observer(self.places, self._store)
        known = [*self._planned, *self._inputs]
        self._looks = Looks(self._observer, known, is_one_of_several=job.ranks > 1)
        self._connections = Connections(job.ranks > 1 and not job.runs_a_command)
        self._special = {path.parent for path in known}
        # Where a trainer runs, and the last read-only file that the code tried to write to.
        self.mirror: Mirror | None = None
        self.denied: Path | None = None
        self._is_above_libraries = functools.cache(self._lies_above_libraries)
        self._is_plain_library = functools.cache(self._holds_a_plain_library)

    def _lies_above_libraries(self, path: Path) -> bool:
        is_above = path.parent.name in PACKAGES or Path(sys.prefix).is_relative_to(path)
        is_the_projects = path == self.places.directory
        return (is_above or path.name in PACKAGES) and not is_the_projects

    def _holds_a_plain_library(self, name: str) -> bool:
        """Whether all in a folder can go ahead. Nearly every file is in such a one."""
        folder = Path(name).resolve()
        is_ours = any(map(folder.is_relative_to, self._ours)) or self._observer.in_store(folder)
        if is_ours or folder in self._special:
            return False
        if folder.name in PACKAGES or not self.places.holds_libraries(folder):
            return False
        self._check_library(folder)
        return True

    def answer(self, call: Call) -> Answer:
        if call.kind in ("dial", "connect", "talk"):
            if self._connections.counts(call):
                self._check_ignored(NETWORK, f"connects to {call.path}")
            return GO_AHEAD
        if (
            call.kind == "run"
            and call.path.name in OUT_OF_SIGHT | DOWNLOADERS
            and call.path.is_file()
        ):
            name = call.path.name
            self._check_ignored(NETWORK if name in DOWNLOADERS else name, f"starts {name}")
        self._check_model(call)
        self._check_dataset(call)
        is_mirrored = self.mirror and call.path.is_relative_to(self.mirror.top)
        if not is_mirrored and self._is_a_librarys(call):
            return GO_AHEAD
        # Loggers call it, and it reads every file that has changed.
        if call.program == "git":
            return GO_AHEAD
        place = self.mirror.prepare_for(call) if self.mirror and is_mirrored else None
        if call.kind in ("open", "run") and not call.path.is_dir():
            return self._opened(call, place)
        self._asked(call, place)
        return GO_AHEAD

    def _is_a_librarys(self, call: Call) -> bool:
        # As when a library's path is resolved, step by step.
        if call.kind == "look" and call.path.name and self._is_above_libraries(call.path):
            return True
        folder = os.path.dirname(call.path)  # noqa: PTH120
        if call.kind in ("open", "run"):
            return self._is_plain_library(folder)
        # To look at a library is not to load it.
        with suppress(InputError):
            return self._is_plain_library(folder)
        return True

    def _check_ignored(self, name: str, deed: str) -> None:
        if name not in self.snapshot.ignored:
            raise InputError(
                f"{self.snapshot.place}: the code {deed}, and what it gets that way is not in its "
                'identity, so nothing was stored. Save that to a file under "sources". If it '
                f"decides no result, or never changes, add this line: {self._line('ignored', name)}"
            )

    def _check_model(self, call: Call) -> None:
        """Refuse a model of the Hub that the study has not pinned, or another commit of one."""
        found = call.kind in ("open", "look") and HUB_MODEL.search(str(call.path))
        if not found or "/.locks/" in str(call.path):
            return
        pinned, name = self._models.get(found[1].lower()), found[1].replace("--", "/")
        is_other = call.kind == "open" and found[2] not in (None, pinned)
        is_listed = name in self.snapshot.ignored or call.path.resolve() in self._planned
        if (is_other or not pinned) and not (is_listed or self._is_a_listed_folder(found[1])):
            raise InputError(
                f'{self.snapshot.place}: the code loads "{name}" from the Hub, which is not in its '
                f'identity, so nothing was stored. List it under "hub_models", as in: '
                f'hub_models: ["{name}"]'
            )

    def _check_dataset(self, call: Call) -> None:
        """Refuse a dataset of the Hub that is loaded by a name whose commit can change."""
        found = call.kind in ("open", "look") and HUB_DATASET_BRANCH.search(str(call.path))
        name = found[1].replace("--", "/") if found else None
        if name and name not in self.snapshot.ignored:
            raise InputError(
                f'{self.snapshot.place}: the code loads the dataset "{name}" at whichever commit '
                "the Hub has, which is not in its identity, so nothing was stored. Give a commit "
                'as "revision" in the code. If it never changes, add this line: '
                f"{self._line('ignored', name)}"
            )

    def _is_a_listed_folder(self, name: str) -> bool:
        """Whether the study names files in the cache of this model, which then count by content."""
        return any(f"/models--{name}/" in str(path) for path in (*self._planned, *self._inputs))

    def _real(self, call: Call, place: Path | None) -> Path | None:
        """Find the user's path that a call is about, unless it is about one of the job's own."""
        if place and self.mirror:
            return self.mirror.real(place)
        path = call.path.parent.resolve() / call.path.name
        path = Path(os.path.normpath(path))
        if path.is_relative_to(self._copy):
            return self.places.directory / path.relative_to(self._copy)
        return None if any(map(path.is_relative_to, self._ours)) else path

    def _asked(self, call: Call, place: Path | None) -> None:
        if call.path.is_relative_to(self._copy):
            self._check_beside_the_code(call)
        path = self._real(call, place)
        if path is None or (self._base and path.is_relative_to(self._base)):
            return
        self._looks.take(call, path, is_a_link=bool(place and place.is_symlink()))
        if place and call.kind == "list" and call.program == "find":
            # It would pass over the mirror's links without a word.
            for file in filter(self._is_an_input, path.glob("*")):
                if file.resolve() not in self._planned:
                    raise self.unplanned(file)

    def _check_beside_the_code(self, call: Call) -> None:
        """Refuse a look beside a function's file, in its snapshot, that misses a user's file."""
        name = str(call.path.relative_to(self._copy))
        patterns = {"look": glob.escape(name), "glob": name, "list": f"{glob.escape(name)}/*"}
        # The kernel's listings are also those of imports, and Python tells of the others.
        if call.kind in patterns and not call.flags & os.O_DIRECTORY:
            for root in self.snapshot.roots:
                for found in glob.glob(patterns[call.kind], root_dir=root, recursive=True):  # noqa: PTH207
                    if self._observer.counts((root / found).resolve()):
                        self._check_not_left_out(Path(os.path.normpath(self._copy / found)), call)

    def _opened(self, call: Call, place: Path | None) -> Answer:
        folder = call.path.parent.resolve()
        path = folder / call.path.name
        self._check_library(path)
        is_library = self.places.holds_libraries(folder)
        if not is_library:
            path = call.path.resolve()
        if path in self._planned:
            return self._planned_file(self._planned[path], call)
        real = self._real(call, place)
        if real and call.may_write:
            self._looks.changed(real)
        elif real and not path.exists() and folder.name != "__pycache__":
            self._asked(replace(call, kind="look"), place)
        if any(map(path.is_relative_to, self._ours)):
            self._check_not_left_out(path, call)
            return GO_AHEAD
        if path in self._inputs or self._is_the_stores(path):
            if call.may_write and self._job.runs_a_command:
                self.denied = path
                return Answer(errno.EACCES)
            return GO_AHEAD
        if is_library:
            return GO_AHEAD
        if folder.name == "__pycache__":
            # Bytecode follows the file that lies there now, which need not be the planned one.
            return Answer(errno.EACCES)
        if call.flags & os.O_TRUNC or (call.may_write and not _has_content(path)):
            self._written.add(path)
        elif not call.only_writes and self._is_an_input(path):
            raise self.unplanned(path)
        elif not call.may_write and self._is_in_a_cache(path):
            self._looks.add("content", path)
        return GO_AHEAD

    def _is_in_a_cache(self, path: Path) -> bool:
        is_older = path.is_file() and not self._made_by_the_run(path)
        return is_older and self.places.holds_caches(path) and self._observer.counts(path)

    def _is_the_stores(self, path: Path) -> bool:
        """Say whether a path is the store's own. Other runs' weights can change, and are not."""
        name = self._observer.in_store(path)
        if name is None or not self._store.owns(self._store.root / name):
            return False
        return name.parts[0] != "weights" or name.parts[1] in self._job.holds

    def _planned_file(self, file: PlannedFile, call: Call) -> Answer:
        name = self._short(file.path)
        if call.only_writes:
            raise InputError(
                f'{self.snapshot.place}: the code writes to "{name}", which is in its identity. '
                f"If that is an output, add this line: {self._line('ignored', name)}"
            )
        if file.copied and call.can_swap and not call.may_write:
            return Answer(instead=self.snapshot.path / file.name)
        is_there = file.path.is_file()
        if is_there and (stamp(file.path) == file.stamp or file_digest(file.path) == file.sha256):
            return GO_AHEAD
        raise InputError(f"{name}: changed since the study was planned. Start it again.")

    def _check_not_left_out(self, path: Path, call: Call) -> None:
        """Refuse a read of what the snapshot lacks and the user has. Code may shrug that off."""
        if call.may_write or not path.is_relative_to(self._copy) or path.exists():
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
        if self._job.runs_a_command:
            advice = f'Add it to the command\'s "libraries", as in: libraries: ["{library}"]'
        return InputError(
            f"{self.snapshot.place}: the code loads {library}, which was installed from git or a "
            f"folder and is not in its identity, so nothing was stored. {advice}"
        )

    def _is_an_input(self, path: Path) -> bool:
        if not path.is_file() or self._made_by_the_run(path):
            return False
        # The job's other ranks share memory through this folder.
        is_fresh = path.parent == SHARED_MEMORY and path.stat().st_mtime > self._began
        if is_fresh or (path.parent == SHARED_MEMORY and LIBRARIES_MEMORY.match(path.name)):
            return False
        return self.places.is_the_users(path)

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
        """Make the error for a file that the code needs and its identity lacks."""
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
