"""Loss against lr for all model sizes in one panel, to see whether the best rate carries over."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trunkline.report.axes import legend, log_axis
from trunkline.report.style import RED, figure, shorten, wrap
from trunkline.studies.horizon.analysis.winners import mean_losses, tuning_runs
from trunkline.studies.horizon.columns import (
    compared_columns,
    horizon_words,
    ranked,
    tuned_columns,
    unit_in,
)
from trunkline.studies.horizon.figures_sizes import COLOURS
from trunkline.tables.folder import TableFolder

PANELS_ACROSS = 3


def _stage(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs at the horizon that has the most models and rates, or the longest of those."""
    spread = runs.drop_duplicates(["horizon", "model", "lr"]).groupby("horizon").size()
    return runs[runs["horizon"] == spread.index[spread == spread.max()].max()]


def _draw_model(axis: Axes, runs: pd.DataFrame, colour: tuple[float, ...]) -> None:
    losses = mean_losses(runs, tuned_columns(runs)).groupby("lr")["loss"].min()
    axis.plot(losses, "o-", color=colour, ms=3)
    if len(losses):
        axis.plot(losses.nsmallest(1), "o", ms=8, mfc="none", color="black", mew=0.8)
    failed = sorted(set(runs["lr"]) - set(losses.index))
    top = axis.get_xaxis_transform()
    axis.plot(failed, [0.97] * len(failed), "x", color=RED, transform=top, markersize=5)


def transfer_figure(tables: TableFolder, stem: Path) -> None:
    runs = tuning_runs(ranked(tables("horizon_runs")))
    runs = runs if "model" in runs else runs.assign(model="the model")
    models = list(runs.groupby("model")["params"].min().sort_values(kind="stable").index)
    shades = dict(zip(models, map(tuple, COLOURS(np.linspace(0, 1, len(models)))), strict=True))
    others = [name for name in compared_columns(runs) if name != "model"]
    panels = list(runs.groupby(others, sort=False))
    across = min(PANELS_ACROSS, len(panels))
    down = math.ceil(len(panels) / across)
    with figure(stem, 0.7 + 2.4 * down, runs) as canvas:
        grid = canvas.subplots(down, across, squeeze=False, sharey=True)
        for axis, (names, rows) in zip(grid.flat, panels, strict=False):
            stage = _stage(rows)
            for model, of_model in stage.groupby("model"):
                _draw_model(axis, of_model, shades[model])
            log_axis(axis, runs["lr"], 5)
            axis.set_xlabel("Peak lr")
            horizon = horizon_words(stage["horizon"].iloc[0])
            axis.set_title(f"{wrap(', '.join(map(str, names)))}\nhorizon {horizon}")
        for axis in grid.flat[len(panels) :]:
            axis.remove()
        for axis in grid[:, 0]:
            axis.set_ylabel(f"Loss ({unit_in(runs)})")
        named = [
            Line2D([], [], color=c, marker="o", ms=3, label=shorten(m)) for m, c in shades.items()
        ]
        legend(canvas, named, "upper")
        best = Line2D([], [], color="black", marker="o", ms=8, mfc="none", ls="", label="best rate")
        legend(canvas, [best, Line2D([], [], color=RED, marker="x", ls="", label="diverged")])
