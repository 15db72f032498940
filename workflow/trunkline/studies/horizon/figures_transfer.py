"""Loss against lr for all model sizes in one panel, to see whether the best rate carries over."""

from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes

from trunkline.report.axes import columns, facets, legend, symbol
from trunkline.report.looks import SIZE, Palette
from trunkline.report.marks import DIVERGED, WINNER, draw_lines, mark_top
from trunkline.report.style import figure
from trunkline.report.ticks import log_axis
from trunkline.studies.horizon.analysis.winners import mean_losses, tuning_runs
from trunkline.studies.horizon.columns import by_line, compared_columns, ranked, tuned_columns
from trunkline.studies.horizon.figures_lines import (
    horizon_title,
    loss_label,
    measure_notes,
    palette_of,
    titled,
)
from trunkline.tables.folder import TableFolder

# More curves than this cannot be followed in one panel, so each rival gets its own on one scale.
MOST_CURVES = 8


def _stage(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs at the horizon that has the most models and rates, or the longest of those."""
    spread = runs.drop_duplicates(["horizon", SIZE, "lr"]).groupby("horizon").size()
    return runs[runs["horizon"] == spread.index[spread == spread.max()].max()]


def _draw_stage(panel: Axes, stage: pd.DataFrame, palette: Palette) -> bool:
    """Draw each line's lowest loss at each rate, and return whether any rate has none."""
    curves, looks = [], {}
    for number, (names, runs) in enumerate(by_line(stage)):
        losses = mean_losses(runs, tuned_columns(runs)).groupby("lr")["loss"].min()
        panel.plot(losses.nsmallest(1), linestyle="", mew=0.8, zorder=4, **WINNER)
        tried = pd.Index(runs["lr"].unique(), name="lr")
        curves.append(losses.reindex(tried).reset_index().assign(line=number))
        looks[number] = palette.shaded(names)
    table = pd.concat(curves)
    draw_lines(panel, table, "lr", "loss", looks)
    failed = table.loc[table["loss"].isna(), "lr"].unique()
    mark_top(panel, failed, DIVERGED)
    panel.margins(y=0.1)
    return len(failed) > 0


def transfer_figure(tables: TableFolder, stem: Path) -> None:
    runs = tuning_runs(ranked(tables("horizon_runs")))
    runs = runs if SIZE in runs else runs.assign(model="the model")
    palette = palette_of(runs)
    others = [name for name in compared_columns(runs) if name != SIZE]
    stages = [_stage(rows) for _, rows in runs.groupby(others, sort=False)]
    together = pd.concat(stages)
    if len(palette.lines) <= MOST_CURVES and together["horizon"].nunique() == 1:
        stages, titles = [together], [horizon_title(together)]
    else:
        rivals = [palette.label(next(by_line(stage))[0], with_size=False) for stage in stages]
        titles = list(map(titled, rivals, map(horizon_title, stages)))
    with figure(stem, table=runs) as canvas:
        across, label = columns(len(stages), 1.6), loss_label(runs)
        panels = facets(canvas, titles, across, x="Peak learning rate", y=label, share_y=True)
        has_failures = False
        for panel, stage in zip(panels, stages, strict=True):
            has_failures |= _draw_stage(panel, stage, palette)
            log_axis(panel, runs["lr"])
        legend(canvas, [*palette.entries(), *palette.shade_entries()], "upper")
        key = [symbol("best rate", **WINNER)]
        if has_failures:
            key.append(symbol("diverged", **DIVERGED))
        legend(canvas, key, notes=measure_notes(runs))
