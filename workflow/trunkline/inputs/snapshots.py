"""Snapshots: the copies of users' files that jobs run."""

from collections.abc import Mapping
from pathlib import Path

from trunkline.base.folders import WORK
from trunkline.inputs.code import CodeFile
from trunkline.spec.base import digest
from trunkline.spec.files import PlannedFile
from trunkline.store.entries import DamagedEntryError, check_entry, new_entry, remove_entry


def write_snapshot(files: Mapping[str, CodeFile]) -> Path:
    """Keep these files in a folder that is named for their content, and return it."""
    path = WORK.absolute() / "code" / digest({name: file.sha256 for name, file in files.items()})
    try:
        check_entry(path)
    except DamagedEntryError:
        remove_entry(path)
        with new_entry(path) as folder:
            for name, file in files.items():
                if file.content is not None:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(file.content)
    return path


def planned_files(files: Mapping[str, CodeFile]) -> list[PlannedFile]:
    return [
        PlannedFile(
            path=file.path.resolve(),
            sha256=file.sha256,
            stamp=file.stamp,
            name=name,
            copied=file.content is not None,
        )
        for name, file in files.items()
    ]
