"""The oom figure: the pairs, and under them whatever searches the study has."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from trunkline.report.axes import say, stacked
from trunkline.report.prose import if_there
from trunkline.report.style import figure
from trunkline.studies.oom.figures_pairs import pair_parts
from trunkline.studies.oom.figures_searches import search_parts
from trunkline.tables.folder import TableFolder

SEARCH_TABLES = ("oom_boundary", "oom_boundary_trials", "oom_search")


def oom_figure(tables: TableFolder, stem: Path) -> None:
    found = (if_there(tables, name) for name in SEARCH_TABLES)
    searches = [table for table in found if table is not None]
    draw_oom(tables("oom_pairs"), if_there(tables, "oom_phases"), stem, searches)


def draw_oom(
    pairs: pd.DataFrame,
    phases: pd.DataFrame | None,
    stem: Path,
    searches: Sequence[pd.DataFrame] = (),
) -> None:
    """Draw the figure. `searches` has all of `SEARCH_TABLES`, or none of them."""
    drawers = list(pair_parts(pairs, phases))
    if searches:
        drawers += search_parts(*searches)
    # Any table that has rows says whether the results are partial.
    marked = max([pairs, *searches], key=len)
    with figure(stem, table=marked) as canvas:
        if not drawers:
            say(canvas, "No trial has finished.")
            return
        for draw, part in zip(drawers, stacked(canvas, len(drawers)), strict=True):
            draw(part)
