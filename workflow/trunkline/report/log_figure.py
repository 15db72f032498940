"""Logged curves, a panel for each metric. A run that stops being finite is marked, not dropped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from trunkline.report.axes import legend, legend_height, short_count
from trunkline.report.style import GREY, figure, nth_look, shorten

MOST_NAMED, ACROSS = 24, 2
BROKEN: dict[str, Any] = {"color": GREY, "marker": "X", "linestyle": "", "mec": "white", "ms": 8}
TITLES = {"train_loss": "Training loss", "val_loss": "Validation loss"}


def draw_logs(
    curves: pd.DataFrame, path: Path, axis_name: str = "Step", log_x: bool = False
) -> None:
    """`curves` has run, attempt, metric, x and value."""
    runs, metrics = list(curves["run"].unique()), list(curves["metric"].unique())
    looks = {run: nth_look(number) for number, run in enumerate(runs)}
    key = [
        Line2D([], [], color=look.colour, linestyle=look.dashes, label=shorten(run, 60))
        for run, look in list(looks.items())[:MOST_NAMED]
    ]
    key += [Line2D([], [], ls="", label=f"and {len(runs) - MOST_NAMED:,} more")] * (
        len(runs) > MOST_NAMED
    )
    key += [Line2D([], [], label="not finite from here", **BROKEN)] * curves["value"].hasnans
    key += [Line2D([], [], color=GREY, alpha=0.4, label="an earlier attempt")] * bool(
        (curves["attempt"] > 1).any()
    )
    across = max(1, min(ACROSS + (len(metrics) > 4), len(metrics)))
    down = max(1, -(-len(metrics) // across))
    height = (
        0.4 + (2.6 if down == 1 else 1.9) * down + legend_height([str(k.get_label()) for k in key])
    )
    with figure(path, height) as canvas:
        axes: Sequence[Axes] = list(canvas.subplots(down, across, squeeze=False).flat)
        for axis, metric in zip(axes, metrics, strict=False):
            own = curves[curves["metric"] == metric]
            for run, points in own.groupby("run", sort=False):
                _draw_run(axis, points, looks[run].colour, looks[run].dashes)
            _frame(axis, own, log_x)
            axis.set(xlabel=axis_name, ylabel=shorten(TITLES.get(metric, metric), 32))
        for axis in axes[len(metrics) :]:
            axis.set_axis_off()
        if key:
            legend(canvas, key)
        else:
            canvas.text(0.5, 0.5, "These runs have no curves.", ha="center")


def _draw_run(axis: Axes, points: pd.DataFrame, colour: str, dashes: Any) -> None:
    last = points["attempt"].max()
    for attempt, own in points[points["attempt"] > last - 20].groupby("attempt"):
        style: dict[str, Any] = {
            "marker": "." if len(own) < 40 else "",
            "markersize": 3,
            "linewidth": 0.9,
        }
        axis.plot(
            own["x"],
            own["value"],
            color=colour,
            ls=dashes,
            alpha=1 if attempt == last else 0.4,
            **style,
        )
        if own["value"].hasnans:
            at = own.loc[own["value"].isna(), "x"].iloc[0]
            mark: dict[str, Any] = BROKEN | {"color": colour, "clip_on": False}
            axis.plot(at, 0.96, transform=axis.get_xaxis_transform(), **mark)


def _frame(axis: Axes, points: pd.DataFrame, log_x: bool) -> None:
    """The first steps are far above the rest, and would flatten it."""
    later = points.loc[points["x"] >= 0.02 * points["x"].max(), "value"].dropna()
    if (
        len(later) > 100
        and (span := np.ptp(later)) > 0
        and points["value"].max() > later.max() + span
        and not log_x
    ):
        axis.set_ylim(later.min() - 0.05 * span, later.max() + 0.15 * span)
    if points["value"].isna().all():
        axis.set(yticks=[], xlim=(0, max(1, points["x"].max())))
    if log_x and (points["x"] > 0).any():
        axis.set_xscale("log")
    else:
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axis.xaxis.set_major_formatter(
            FuncFormatter(lambda at, _: short_count(at) if at >= 10_000 else f"{at:,.0f}")
        )
