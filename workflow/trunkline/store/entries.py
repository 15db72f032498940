"""Writing, checking and removing the store's entries, safely against crashes.

An entry is a folder that appears whole, by one rename after fsync, and never changes. Its
`checksums.json` lists its files, and so is also the proof that we wrote them. No other file is ever
deleted.
"""

import functools
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from trunkline.base.errors import InfrastructureError, naming_os_errors, warn

CHECKSUMS = "checksums.json"
SCRATCH = ".tmp-"
# What a job leaves if it is killed while it writes.
LEFTOVER = re.compile(r"\.tmp-(.*-[0-9a-f]{32}|spill|pilot-\w{8})")
HASHING_THREADS = 8
READ_ONLY = 0o444
T = TypeVar("T")


class DamagedEntryError(InfrastructureError):
    pass


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> list[int]:
    """Read a file's size, times and inode, of which one changes whenever the file does."""
    status = path.stat()
    return [status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino]


def paths_in(folder: Path, pattern: str) -> list[Path]:
    """Glob in a store whose running jobs remove folders, at which `Path.glob` itself can raise."""
    while True:
        with suppress(FileNotFoundError):
            return sorted(folder.glob(pattern))


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _scratch_name(path: Path) -> Path:
    # Not tempfile: its private modes would lock other users out of a shared store.
    return path.with_name(f"{SCRATCH}{path.name[:64]}-{uuid.uuid4().hex}")


def scratch_target(scratch: Path) -> str:
    """Recover the name that a scratch folder is to have."""
    return scratch.name.removeprefix(SCRATCH).rpartition("-")[0]


def _write_text(path: Path, content: Any, indent: int | None = 1) -> None:
    path.write_text(json.dumps(content, indent=indent, allow_nan=False) + "\n")


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    """Replace a file in one step. With no indent, a large one is several times faster."""
    scratch = _scratch_name(path)
    with naming_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_text(scratch, content, indent)
            _fsync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def new_entry(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which then becomes `path`, unless another writer got there first."""
    scratch = _scratch_name(path)
    try:
        with naming_os_errors(path):
            scratch.mkdir(parents=True)
            yield scratch
            _seal(scratch)
            try:
                scratch.rename(path)
            except OSError:
                if not path.is_dir():
                    raise
            _fsync(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _seal(folder: Path) -> None:
    """Write the checksums of a folder's files, and flush all of it to the disk."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    # A large model's state is a hundred files of a gigabyte.
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        names = (file.relative_to(folder).as_posix() for file in files)
        sums = dict(zip(names, pool.map(file_digest, files), strict=True))
    _write_text(folder / CHECKSUMS, sums)
    # Some libraries save with a private mode. Give every file the umask's, and let none be written.
    mode = (folder / CHECKSUMS).stat().st_mode & READ_ONLY
    for file in [*files, folder / CHECKSUMS]:
        file.chmod(mode)
        _fsync(file)
    _fsync(folder)


def written_files(path: Path) -> Iterator[Path]:
    """Yield the files that we wrote into an entry, a leftover, or a folder of those."""
    if LEFTOVER.fullmatch(path.name) or path.name == "__pycache__":
        yield from (file for file in (path, *paths_in(path, "**/*")) if not file.is_dir())
        return
    with suppress(OSError, ValueError, TypeError, AttributeError):
        listed = json.loads((path / CHECKSUMS).read_text()).keys()
        inside = (name for name in listed if name[:1] != "/" and ".." not in name.split("/"))
        yield from filter(Path.is_file, (path / name for name in (*inside, CHECKSUMS)))
    for folder in paths_in(path, "*"):
        if not folder.is_symlink() and (folder.is_dir() or LEFTOVER.fullmatch(folder.name)):
            yield from written_files(folder)


def remove_empty_folders(path: Path) -> None:
    for folder, _, _ in os.walk(path, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()


def remove_entry(path: Path) -> None:
    """Take an entry, or a folder of entries, out in one step, so that nobody sees half of it.

    Any file in it that we did not write is left beside it, and named in a warning.
    """
    if path.is_symlink() or (LEFTOVER.fullmatch(path.name) and path.is_file()):
        path.unlink()
        return
    ours = {file.relative_to(path) for file in written_files(path)}
    files = (file for file in paths_in(path, "**/*") if not file.is_dir())
    has_others = any(file.relative_to(path) not in ours for file in files)
    # `gc` takes a scratch folder whole, so nobody else's file is ever in one.
    aside = path.with_name(f"{path.name}.kept-{uuid.uuid4().hex[:8]}")
    moved = aside if has_others else _scratch_name(path)
    try:
        path.rename(moved)
    except FileNotFoundError:
        return
    for name in ours:
        with suppress(OSError):
            (moved / name).unlink()
    remove_empty_folders(moved)
    if has_others:
        warn(f"{path} held files that Trunkline has no note of writing. They are now in {moved}.")


def check_entry(path: Path, *names: str) -> None:
    """Compare the named files, or all of them, with the checksums that they were written with."""
    try:
        sums = json.loads((path / CHECKSUMS).read_text())
        for name in names or sums:
            if file_digest(path / name) != sums[name]:
                raise DamagedEntryError(f"{path / name} is damaged: its checksum has changed")
    except FileNotFoundError as error:
        raise DamagedEntryError(f"{path} is damaged: {error.filename} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedEntryError(f"{path / CHECKSUMS} is damaged: it cannot be read") from None


def check_entry_if_touched(path: Path) -> None:
    """Check an entry if a file is younger than its checksums. Reading them all would take long."""
    try:
        sealed = (path / CHECKSUMS).stat().st_mtime_ns
        touched = any(file.stat().st_mtime_ns > sealed for file in path.iterdir())
    except FileNotFoundError:
        touched = True
    if touched:
        check_entry(path)
        # As after a copy. Once is enough.
        with suppress(OSError):
            os.utime(path / CHECKSUMS)


def copy_out(source: Path, target: Path) -> None:
    """Copy a folder of an entry, as files that can be written to."""
    shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)


def read_json(entry: Path, name: str) -> Any:
    """Read one file of an entry, once it has passed its checksum."""
    check_entry(entry, name)
    return json.loads((entry / name).read_text())


@functools.cache
def _reader(form: Any) -> TypeAdapter[Any]:
    return TypeAdapter(form)


def parsed(form: type[T], content: bytes) -> T:
    """Parse JSON that no checksum guards. Raise a ValueError unless it has the type `form`."""
    return cast(T, _reader(cast(Any, form)).validate_json(content))
