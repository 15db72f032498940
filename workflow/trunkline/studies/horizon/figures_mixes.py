"""What each corpus does for each evaluation: a panel of bars for each, with a row for each corpus.

`trunkline mix` draws the same figure for anyone's table.
"""

from pathlib import Path

import pandas as pd

from trunkline.analysis.columns import by_line, matching
from trunkline.report.axes import (
    columns,
    facets,
    legend,
    name_rows,
    row_labels,
    rows_height,
    say,
    symbol,
)
from trunkline.report.looks import BLUE, GREY, ORANGE
from trunkline.report.style import figure
from trunkline.report.ticks import round_ticks
from trunkline.report.venue import shown
from trunkline.studies.horizon.figures import palette_of
from trunkline.sweep.measure import TITLES
from trunkline.tables.folder import TableFolder

# What a panel's title and ticks take, in inches.
FRAME = 0.75
NOTE = "Each bar gives a tenth of an equal mix to one corpus."


def mix_figure(tables: TableFolder, stem: Path) -> None:
    effects, runs = tables("horizon_mix_effects"), tables("horizon_runs")
    searches = list(by_line(effects))
    if len(searches) > 1:
        label = palette_of(runs).label
        named = (rows.assign(search=label(names, with_size=False)) for names, rows in searches)
        effects = pd.concat(named)
    draw_effects(effects, stem, runs)


def draw_effects(effects: pd.DataFrame, stem: Path, runs: pd.DataFrame | None = None) -> None:
    """Draw a table of effects. `runs` has the study's, if there is one."""
    with figure(stem, table=runs) as canvas:
        if effects.empty:
            say(canvas, "Too few trials have scores to fit a law to.")
            return
        keys = [name for name in ("search", "evaluation") if name in effects]
        panels = effects[keys].drop_duplicates().to_dict("records")
        titles = [": ".join(shown(str(name)) for name in each.values()) for each in panels]
        corpora = list(dict.fromkeys(effects["corpus"]))
        labels, across = row_labels(shown(str(name)) for name in corpora), columns(len(panels))
        axes = facets(canvas, titles, across, share_y=True, row_inches=rows_height(labels) + FRAME)
        for panel, each in zip(axes, panels, strict=True):
            rows = matching(effects, {str(name): value for name, value in each.items()})
            # Effects add up to about nothing, so a corpus helps if it is worth more than most.
            colours = [BLUE if worth > rows["worth"].mean() else ORANGE for worth in rows["worth"]]
            panel.barh(list(map(corpora.index, rows["corpus"])), rows["effect"], 0.6, color=colours)
            panel.axvline(0, color=GREY, linewidth=0.6)
            name_rows(panel, labels)
            round_ticks(panel.xaxis)
            metric = rows["metric"].iloc[0] if "metric" in rows else "loss"
            panel.set_xlabel(f"Change in {shown(TITLES.get(metric, metric))}", visible=True)
        key = [
            symbol(word, marker="s", color=c) for word, c in (("helps", BLUE), ("hurts", ORANGE))
        ]
        legend(canvas, key, notes=[NOTE])
