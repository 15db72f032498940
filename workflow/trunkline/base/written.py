"""The digests of the tables that the workflow has written, by which an edited one is known."""

import hashlib
from pathlib import Path

from trunkline.base.folders import RESULTS, WORK


def _note(table: Path) -> Path:
    return WORK / "written" / f"{table.relative_to(RESULTS)}.sha256"


def _digest(table: Path) -> str:
    return hashlib.sha256(table.read_bytes()).hexdigest()


def note_written(table: Path) -> None:
    if table.is_relative_to(RESULTS):
        _note(table).parent.mkdir(parents=True, exist_ok=True)
        _note(table).write_text(_digest(table))


def was_edited(table: Path) -> bool:
    if not table.is_file():
        return False
    return not _note(table).is_file() or _note(table).read_text() != _digest(table)
