"""Writing results, and telling them from a user's files.

Each file in a folder of results gets a note of its digest. A file without a note is not ours, and
one that differs from its note was edited. Neither is ever lost.
"""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trunkline.base.folders import OWN, study_folder


def _note(path: Path) -> Path | None:
    folder = study_folder(path)
    if folder is None or path.is_relative_to(folder / OWN):
        return None
    return folder / OWN / "written" / f"{path.relative_to(folder)}.sha256"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _noted(path: Path) -> list[str]:
    note = _note(path)
    return note.read_text(errors="replace").split() if note and note.is_file() else []


def _write_note(path: Path, digests: list[str]) -> None:
    note = _note(path)
    if note:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(" ".join(digests))


@contextmanager
def replacing(path: Path, is_ours: bool = False) -> Iterator[Path]:
    """Yield a file to write, which takes the place of `path` once it is whole.

    A file that the user has asked for by name is theirs, wherever it lies.
    """
    if path.exists() and not path.is_file():
        # Such as a pipe.
        yield path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    place = path.resolve()
    scratch = place.with_name(f".tmp-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        if is_ours:
            # Wherever this is killed, the note is true of the file that is there.
            _write_note(path, [*_noted(path), _digest(scratch)])
        scratch.replace(place)
        if is_ours:
            note_written(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path, is_ours=True) as scratch:
        scratch.write_text(text, encoding="utf-8")


def note_written(path: Path) -> None:
    if path.is_file():
        _write_note(path, [_digest(path)])


def forget_written(path: Path) -> None:
    note = _note(path)
    if note:
        note.unlink(missing_ok=True)


def is_noted(path: Path) -> bool:
    """Say whether we have ever written a file of this name."""
    return bool(_noted(path))


def is_as_written(path: Path) -> bool:
    """Say whether a file is one that we wrote, and has not been edited since."""
    return path.is_file() and _digest(path) in _noted(path)


def keep_copy(path: Path, folder: Path) -> Path:
    """Copy a file that is about to be replaced to where nothing replaces it."""
    copy = folder / "edited" / f"{path.stem}-{_digest(path)[:8]}{path.suffix}"
    copy.parent.mkdir(exist_ok=True)
    copy.write_bytes(path.read_bytes())
    return copy
