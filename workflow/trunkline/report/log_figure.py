"""Logged curves, a panel for each metric. A run that stops being finite is marked, not dropped."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from trunkline.report.axes import legend, legend_height, short_count
from trunkline.report.style import GREY, Look, figure, nth_look, shorten

MOST_NAMED = 24
BROKEN: dict[str, Any] = {"color": GREY, "marker": "X", "linestyle": "", "mec": "white", "ms": 8}
TITLES = {"train_loss": "Training loss", "val_loss": "Validation loss"}


def _key(curves: pd.DataFrame, looks: dict[str, Look]) -> list[Line2D]:
    """The legend's entries: the first runs, and the marks that the curves have."""
    key = [
        Line2D([], [], color=look.colour, linestyle=look.dashes, label=shorten(run, 60))
        for run, look in list(looks.items())[:MOST_NAMED]
    ]
    if len(looks) > MOST_NAMED:
        key.append(Line2D([], [], ls="", label=f"and {len(looks) - MOST_NAMED:,} more"))
    if curves["value"].hasnans:
        key.append(Line2D([], [], label="not finite from here", **BROKEN))
    if (curves["attempt"] > 1).any():
        key.append(Line2D([], [], color=GREY, alpha=0.4, label="an earlier attempt"))
    return key


def draw_logs(
    curves: pd.DataFrame, path: Path, axis_name: str = "Step", log_x: bool = False
) -> None:
    """Draw a table of curves, which has the columns run, attempt, metric, x and value."""
    metrics = list(curves["metric"].unique())
    looks = {run: nth_look(number) for number, run in enumerate(curves["run"].unique())}
    key = _key(curves, looks)
    across = 3 if len(metrics) > 4 else max(1, min(2, len(metrics)))
    down = max(1, math.ceil(len(metrics) / across))
    panel_height = 2.6 if down == 1 else 1.9
    height = 0.4 + panel_height * down + legend_height([str(entry.get_label()) for entry in key])
    with figure(path, height) as canvas:
        axes: Sequence[Axes] = list(canvas.subplots(down, across, squeeze=False).flat)
        for axis, metric in zip(axes, metrics, strict=False):
            panel = curves[curves["metric"] == metric]
            for run, points in panel.groupby("run", sort=False):
                _draw_run(axis, points, looks[run])
            _frame(axis, panel, log_x)
            axis.set(xlabel=axis_name, ylabel=shorten(TITLES.get(metric, metric), 32))
        for axis in axes[len(metrics) :]:
            axis.set_axis_off()
        if key:
            legend(canvas, key)
        else:
            canvas.text(0.5, 0.5, "These runs have no curves.", ha="center")


def _draw_run(axis: Axes, points: pd.DataFrame, look: Look) -> None:
    last = points["attempt"].max()
    for attempt, curve in points[points["attempt"] > last - 20].groupby("attempt"):
        axis.plot(
            curve["x"],
            curve["value"],
            color=look.colour,
            ls=look.dashes,
            alpha=1 if attempt == last else 0.4,
            marker="." if len(curve) < 40 else "",
            markersize=3,
            linewidth=0.9,
        )
        if curve["value"].hasnans:
            at = curve.loc[curve["value"].isna(), "x"].iloc[0]
            mark: dict[str, Any] = BROKEN | {"color": look.colour, "clip_on": False}
            axis.plot(at, 0.96, transform=axis.get_xaxis_transform(), **mark)


def _frame(axis: Axes, points: pd.DataFrame, log_x: bool) -> None:
    """Set a panel's limits and ticks. First steps that would flatten the rest are cut off."""
    later = points.loc[points["x"] >= 0.02 * points["x"].max(), "value"].dropna()
    if len(later) > 100 and not log_x:
        span = np.ptp(later)
        if span > 0 and points["value"].max() > later.max() + span:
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
