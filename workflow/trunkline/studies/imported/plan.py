"""The outside runs that a study lists. They are read into its results, and never into the store.

The section has no runs. Its `inputs` list each entry's files with a digest of their content, so
that the tables are made again when a log grows.
"""

import glob
from pathlib import Path
from typing import TypedDict

from trunkline.base.folders import typed_path
from trunkline.inputs.files import expand
from trunkline.inputs.log_files import log_files
from trunkline.plan.context import Context
from trunkline.plan.section import Section
from trunkline.spec.base import digest
from trunkline.spec.load import short_path
from trunkline.studies.imported.spec import Imported, ImportedStudy


class Entry(TypedDict):
    """One entry of the section, as the tables need it."""

    name: str
    paths: list[str]
    # The digest of its files, so that the results follow a log that grows.
    content: str
    tokens_per_step: int | None
    patterns: list[str]
    step: str | None
    ignore: list[str]


def plan_imported(context: Context, study: ImportedStudy) -> Section:
    entries = [_entry(context, name, imported) for name, imported in study.items()]
    return Section(runs=[], data={}, rows=[], inputs=entries)


def _matches(text: str, place: str) -> list[Path]:
    """List the folders that a name or a pattern matches, or if there is none, its files."""
    pattern = typed_path(text)
    matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207
    return [path for path in matches if path.is_dir()] or expand([text], place)


def files_of(paths: list[Path]) -> list[Path]:
    """List the files that reading these files and folders opens."""
    files: list[Path] = []
    for path in paths:
        files += log_files(path) if path.is_dir() else [path]
    # SQLite keeps a database's latest rows in a second file.
    write_ahead_logs = [Path(f"{file}-wal") for file in files]
    return files + [log for log in write_ahead_logs if log.is_file()]


def _entry(context: Context, name: str, imported: Imported) -> Entry:
    place = context.place(f"imported.{name}.files")
    paths = [path for text in imported.files for path in _matches(text, place)]
    return Entry(
        name=name,
        paths=[short_path(path.absolute()) for path in paths],
        content=digest([context.digests.of(file.absolute()) for file in files_of(paths)]),
        tokens_per_step=imported.tokens_per_step,
        patterns=imported.pattern or [],
        step=imported.step,
        ignore=imported.ignore or [],
    )
