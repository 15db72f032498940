"""The digests of the tables and figures that the workflow wrote. They tell if one was edited."""

import hashlib
from pathlib import Path

from trunkline.base.folders import RESULTS, WORK


def _note(path: Path) -> Path:
    return WORK / "written" / f"{path.relative_to(RESULTS)}.sha256"


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def note_written(path: Path) -> None:
    if path.is_relative_to(RESULTS):
        _note(path).parent.mkdir(parents=True, exist_ok=True)
        _note(path).write_text(_digest(path))


def was_edited(path: Path) -> bool:
    note = _note(path)
    return path.is_file() and note.is_file() and note.read_text() != _digest(path)
