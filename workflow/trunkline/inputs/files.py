"""Finding a corpus's files, and knowing them by content."""

import contextlib
import glob
import json
import os
import sysconfig
import time
from pathlib import Path

from trunkline.base.errors import AbsentError, InputError, TrunklineError
from trunkline.base.textfile import COMPRESSED
from trunkline.spec.files import Format, SourceFile
from trunkline.spec.sources import DataSource
from trunkline.store.entries import file_digest, stamp, write_json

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


class Digests:
    """File digests, remembered by size and change time, which no program can set back."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.known = dict(json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            self.known = {}

    def of(self, path: Path) -> str:
        status, now = path.stat(), stamp(path)
        entry = self.known.get(str(path))
        if entry and entry["stamp"] == now:
            return str(entry["sha256"])
        settled = time.time() - status.st_ctime > SETTLED_SECONDS
        sha256 = file_digest(path)
        if settled and status.st_size >= REMEMBER_BYTES:
            self.known[str(path)] = {"stamp": now, "sha256": sha256}
            with contextlib.suppress(TrunklineError):
                write_json(self.path, self.known)
        return sha256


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
    """The file of that name, or else the sorted matches of that pattern."""
    path = Path(name).expanduser()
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
    """The readable files that these names and patterns give, in order, each once."""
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
    """Every file under a folder that is not hidden."""
    names = sorted(glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    return [described(folder / n, "text", digests) for n in names if (folder / n).is_file()]
