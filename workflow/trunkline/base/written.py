"""The digests of the tables and figures that the workflow wrote. They tell if one was edited."""

import hashlib
from pathlib import Path

from trunkline.base.folders import OWN, study_folder


def _note(path: Path) -> Path | None:
    folder = study_folder(path)
    return folder and folder / OWN / "written" / f"{path.relative_to(folder)}.sha256"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def note_written(path: Path) -> None:
    note = _note(path)
    if note:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(_digest(path))


def was_edited(path: Path) -> bool:
    note = _note(path)
    return bool(path.is_file() and note and note.is_file() and note.read_text() != _digest(path))
