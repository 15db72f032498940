"""The oom figure: the pairs, and under them whatever searches the study has."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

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
    parts = list(pair_parts(pairs, phases))
    if searches:
        parts += search_parts(*searches)
    heights, drawers = zip(*parts, strict=True)
    # Any table that has rows says whether the results are partial.
    marked = max([pairs, *searches], key=len)
    with figure(stem, sum(heights), marked) as canvas:
        places = canvas.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
        for draw, place in zip(drawers, places, strict=True):
            draw(place)
