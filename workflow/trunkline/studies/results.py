"""Making a kind's tables and figures in a folder of results.

An analysis or a figure sees only the tables that its kind declares for it, and never the store.
Figures are drawn with the options that the study has left in the folder, or else the defaults.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from trunkline.base.written import note_written, write_text
from trunkline.plan.kind import STAGES, Figure, Kind
from trunkline.spec.figures import FigureOptions
from trunkline.tables.folder import TableFolder

if TYPE_CHECKING:
    import matplotlib.figure

# In a folder of results, the file that has the study's `figures` under the key "options".
FIGURE_OPTIONS = Path(".work/current/figures.json")


def write(folder: Path, made: Mapping[str, pd.DataFrame | str]) -> None:
    """Write what a step has made: tables by their names, and texts by their paths."""
    for name, content in made.items():
        if isinstance(content, str):
            write_text(folder / name, content)
        else:
            TableFolder(folder).write(name, content)


def analyse(kind: Kind, folder: Path) -> None:
    """Carry out a kind's second step, if it has one."""
    if kind.analysis:
        write(folder, kind.analysis.make(TableFolder(folder, only=kind.analysis.reads)))


def figure_options(folder: Path) -> FigureOptions:
    """Read the settings of this folder's figures: its study's, or else the defaults."""
    is_a_stage = folder.parent.name == STAGES and not (folder / FIGURE_OPTIONS).is_file()
    path = (folder.parents[1] if is_a_stage else folder) / FIGURE_OPTIONS
    if not path.is_file():
        return FigureOptions()
    return FigureOptions.model_validate(json.loads(path.read_text(encoding="utf-8"))["options"])


def typeset(kind: Kind, folder: Path, options: FigureOptions | None = None) -> None:
    """Write a kind's tables for LaTeX, by default with the labels of the folder's study."""
    if kind.latex:
        labels = (options or figure_options(folder)).labels
        write(folder, kind.latex.make(TableFolder(folder, only=kind.latex.reads), labels))


def _draw(
    figure: Figure,
    folder: Path,
    options: FigureOptions,
    kept: "list[matplotlib.figure.Figure] | None" = None,
) -> None:
    # Making tables must not wait for matplotlib.
    from trunkline.report.venue import Venue, drawing_for

    tables = TableFolder(folder, only=figure.tables + figure.optional_tables)
    with drawing_for(Venue(options, kept)):
        figure.draw(tables, folder / "figures" / figure.name)


def draw(figure: Figure, folder: Path, options: FigureOptions | None = None) -> None:
    """Write a figure into the folder's `figures`, by default as the folder's study sets it."""
    _draw(figure, folder, options or figure_options(folder))
    for suffix in ("pdf", "png"):
        note_written(folder / "figures" / f"{figure.name}.{suffix}")


def as_object(figure: Figure, folder: Path, options: FigureOptions) -> "matplotlib.figure.Figure":
    """Draw a figure and return it, with no file written."""
    kept: list[matplotlib.figure.Figure] = []
    _draw(figure, folder, options, kept)
    return kept[0]
