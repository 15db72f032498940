"""Making a kind's tables and figures in a folder of results."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from trunkline.base.written import note_written
from trunkline.plan.kind import Figure, Kind
from trunkline.tables.folder import TableFolder


def write(folder: Path, made: Mapping[str, pd.DataFrame | str]) -> None:
    """Write what a step has made: tables by their names, and texts by their paths."""
    for name, content in made.items():
        if isinstance(content, str):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content, encoding="utf-8")
            note_written(folder / name)
        else:
            TableFolder(folder).write(name, content)


def analyse(kind: Kind, folder: Path) -> None:
    """Carry out a kind's second step, if it has one."""
    if kind.analysis:
        write(folder, kind.analysis.make(TableFolder(folder, only=kind.analysis.reads)))


def draw(figure: Figure, folder: Path) -> None:
    tables = TableFolder(folder, only=figure.tables + figure.optional_tables)
    figure.draw(tables, folder / "figures" / figure.name)
    for drawn in folder.glob(f"figures/{figure.name}.*"):
        note_written(drawn)
