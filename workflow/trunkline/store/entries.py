"""An entry is a folder that appears whole, by one rename after fsync, and never changes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trunkline.base.errors import InfrastructureError, naming_os_errors

CHECKSUMS = "checksums.json"
SCRATCH = ".tmp-"
HASHING_THREADS = 8
READ_ONLY = 0o444


class DamagedEntryError(InfrastructureError):
    pass


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> list[int]:
    """What changes whenever a file does."""
    status = path.stat()
    return [status.st_size, status.st_ctime_ns, status.st_mtime_ns, status.st_ino]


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
    """The name that a scratch folder is to have."""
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


def remove_entry(path: Path) -> None:
    """Take an entry out in one step, so that nobody sees half of it."""
    scratch = _scratch_name(path)
    try:
        path.rename(scratch)
    except FileNotFoundError:
        return
    if scratch.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)
    else:
        scratch.unlink()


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
