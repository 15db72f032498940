"""Finding a corpus's files, and knowing them by content."""

import contextlib
import json
import os
import sysconfig
import time
from pathlib import Path

from trunkline.errors import InputError
from trunkline.plan.jobs import Format, SourceFile
from trunkline.spec.study import Source
from trunkline.store.entries import file_digest, write_json

NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
NOT_TEXT = {".gz", ".zst", ".zip", ".bz2", ".xz", ".parquet", ".arrow", ".npy", ".bin", ".pdf"}
JSON_LINES = {".jsonl", ".ndjson", ".json"}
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
        status = path.stat()
        stamp = [status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino]
        entry = self.known.get(str(path))
        if entry and entry["stamp"] == stamp:
            return str(entry["sha256"])
        settled = time.time() - status.st_ctime > SETTLED_SECONDS
        sha256 = file_digest(path)
        if settled and status.st_size >= REMEMBER_BYTES:
            self.known[str(path)] = {"stamp": stamp, "sha256": sha256}
            with contextlib.suppress(OSError):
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


def _user_file(name: str, place: str, digests: Digests) -> SourceFile:
    path = Path(name).expanduser().absolute()
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            raise InputError(f'{place}: "{name}" is a folder. List its files.')
        if not path.is_file():
            raise InputError(f'{place}: "{name}" does not exist (looked for {path})')
        if suffix in NOT_TEXT:
            raise InputError(f'{place}: "{name}": {suffix} files are not read. Use text or JSONL.')
        if not path.stat().st_size:
            raise InputError(f'{place}: "{name}" is empty')
        kind: Format = "jsonl" if suffix in JSON_LINES else "text"
        return SourceFile(path=path, format=kind, sha256=digests.of(path), size=path.stat().st_size)
    except OSError as error:
        raise InputError(f'{place}: cannot read "{name}": {error.strerror}') from None


def source_files(source: Source, place: str, digests: Digests) -> list[SourceFile]:
    if source.files is not None:
        return [_user_file(name, f"{place}.files", digests) for name in source.files]
    files = [
        SourceFile(path=path, format="python", sha256=digests.of(path), size=path.stat().st_size)
        for path in stdlib_files()
    ]
    if not files:
        raise InputError(f'{place}: this Python came without its library\'s source. Use "files".')
    return files
