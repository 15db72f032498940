"""Finding a corpus's files, and knowing them by content.

A study's names and glob patterns are expanded to readable files, each with its format and its
SHA-256. Hashing a large corpus is slow, so `Digests` caches the digests of large files on disk, and
hashes a file again only when its size, times or inode have changed.
"""

import contextlib
import glob
import os
import sysconfig
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from typing_extensions import TypedDict

from trunkline.base.errors import AbsentError, InputError, TrunklineError
from trunkline.base.folders import typed_path
from trunkline.base.textfile import COMPRESSED
from trunkline.spec.base import WITHHELD
from trunkline.spec.files import Format, SourceFile
from trunkline.spec.sources import DataSource
from trunkline.store.entries import file_digest, parsed, stamp, write_json

NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
NOT_TEXT = {".zip", ".tar", ".tgz", ".bz2", ".xz", ".parquet", ".arrow", ".pdf"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
BUILT_IN_FORMATS: dict[str, Format] = {
    "python-stdlib": "python",
    "python-code": "python-code",
    "python-prose": "python-prose",
}
# Smaller files are hashed about as fast as they are looked up.
REMEMBER_BYTES = 2**20
# A file's clock is coarse, so one that has just changed can change again under the same stamp.
SETTLED_SECONDS = 2.0
STAND_IN_BYTES = 200


class Remembered(TypedDict):
    stamp: list[int]
    sha256: str


class Digests:
    """File digests, remembered by size and change time, which no program can set back."""

    def __init__(self, path: Path) -> None:
        self.path, self._unsaved = path, 0
        try:
            self.known = parsed(dict[str, Remembered], path.read_bytes())
        except (OSError, ValueError):
            self.known = {}

    def of(self, path: Path) -> str:
        """Return a file's SHA-256, from the cache if the file has not changed."""
        status, now = path.stat(), stamp(path)
        entry = self.known.get(str(path))
        if entry and entry["stamp"] == now:
            return entry["sha256"]
        settled = time.time() - status.st_ctime > SETTLED_SECONDS
        sha256 = file_digest(path)
        if settled and status.st_size >= REMEMBER_BYTES:
            self.known[str(path)] = Remembered(stamp=now, sha256=sha256)
            self._unsaved += status.st_size
            # So saving costs a small part of what hashing does, however many files there are.
            if self._unsaved >= REMEMBER_BYTES * len(self.known):
                self.save()
        return sha256

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = 0
            with contextlib.suppress(TrunklineError):
                write_json(self.path, self.known, indent=None)

    def of_those_there(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the digests of the files that these names find, and skip absent ones."""
        for name in names:
            with contextlib.suppress(AbsentError):
                yield from map(self.of, expand([name], ""))


def is_withheld(path: Path) -> bool:
    """Say whether a file is a bundle's stand-in for one that it leaves out."""
    return path.stat().st_size < STAND_IN_BYTES and path.read_bytes().startswith(WITHHELD.encode())


def stdlib_files() -> list[Path]:
    found = []
    for folder, folders, names in os.walk(sysconfig.get_path("stdlib")):
        # Build settings hold this machine's paths, and are no source.
        folders[:] = [f for f in folders if f not in NOT_STDLIB and not f.startswith("config-")]
        found += [
            Path(folder, name)
            for name in names
            if name.endswith(".py") and not name.startswith("_sysconfigdata")
        ]
    return sorted(path for path in found if path.is_file() and path.stat().st_size)


def _matches(name: str, place: str) -> list[Path]:
    """Find the file of that name, or else the sorted matches of that pattern."""
    path = typed_path(name)
    if path.is_dir():
        raise InputError(f'{place}: "{name}" is a folder. Name its files, as in "{path}/*".')
    if path.exists() or not glob.has_magic(name):
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    files = [match for match in matches if not match.is_dir()]
    if not files:
        raise AbsentError(f'{place}: "{name}" matches no file (looked from {Path.cwd()})')
    return files


def expand(names: list[str], place: str, empty: bool = False) -> list[Path]:
    """Expand names and patterns to readable files, in order, each once.

    Empty files and a bundle's stand-ins are refused, unless `empty` is set.
    """
    found: dict[Path, None] = {}
    for name in names:
        for path in _matches(name, place):
            if not path.is_file():
                raise AbsentError(
                    f'{place}: "{path}" does not exist (looked for {path.absolute()})'
                )
            if not os.access(path, os.R_OK):
                raise InputError(f'{place}: cannot read "{path}": Permission denied')
            if not (empty or path.stat().st_size):
                raise InputError(f'{place}: "{path}" is empty')
            if not empty and is_withheld(path):
                raise AbsentError(f'{place}: "{path}" was left out of the bundle')
            found[path.absolute()] = None
    return list(found)


def described(path: Path, kind: Format, digests: Digests) -> SourceFile:
    before = stamp(path)
    return SourceFile(path=path, format=kind, stamp=before, sha256=digests.of(path), size=before[0])


def _format(path: Path, place: str) -> Format:
    suffix = path.suffix.lower()
    if suffix in COMPRESSED:
        suffix = path.with_suffix("").suffix.lower()
    elif suffix == ".parquet":
        return "parquet"
    if suffix in (".bin", ".npy"):
        raise InputError(f'{place}: "{path.name}" is no text. If it holds tokens, use "tokens".')
    if suffix in NOT_TEXT:
        raise InputError(
            f'{place}: "{path.name}": {suffix} files are not read. Use text, JSONL or parquet.'
        )
    return "jsonl" if suffix in JSON_LINES else "text"


def source_files(source: DataSource, place: str, digests: Digests) -> list[SourceFile]:
    if source.files is not None:
        place = f"{place}.files"
        paths = expand(source.files, place)
        return [described(path, _format(path, place), digests) for path in paths]
    paths = stdlib_files()
    if not paths:
        raise AbsentError(f'{place}: this Python came without its library\'s source. Use "files".')
    assert source.builtin
    return [described(path, BUILT_IN_FORMATS[source.builtin], digests) for path in paths]


def folder_files(folder: Path, digests: Digests) -> list[SourceFile]:
    """Describe every file under a folder that is not hidden."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    return [described(folder / n, "text", digests) for n in names if (folder / n).is_file()]
