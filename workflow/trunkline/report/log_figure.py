"""The figure of logged curves, with a panel for each metric and a line for each run.

A run whose values stop being finite is marked at that step, and not dropped. The earlier attempts
of a restarted run are drawn faintly.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trunkline.report.axes import columns, facets, legend, say, symbol
from trunkline.report.looks import GREY, Look, distinct_looks
from trunkline.report.marks import ENDED, mark_top
from trunkline.report.style import figure
from trunkline.report.ticks import counts, log_axis, step_axis
from trunkline.report.venue import shown

MOST_NAMED = 24
TITLES = {"train_loss": "Training loss", "val_loss": "Validation loss"}


def _key(curves: pd.DataFrame, looks: dict[str, Look]) -> list[Line2D]:
    """Make the legend's entries: the first runs, and the marks that the curves have."""
    key = [symbol(shown(run), **look.stroke) for run, look in list(looks.items())[:MOST_NAMED]]
    if len(looks) > MOST_NAMED:
        key.append(symbol(f"and {len(looks) - MOST_NAMED:,} more"))
    if curves["value"].hasnans:
        key.append(symbol("not finite from here", **ENDED | {"color": GREY}))
    if (curves["attempt"] > 1).any():
        key.append(symbol("an earlier attempt", linestyle="-", alpha=0.4))
    return key


def draw_logs(
    curves: pd.DataFrame,
    path: Path,
    axis_name: str = "Step",
    log_x: bool = False,
    known: Mapping[str, Look] | None = None,
) -> None:
    """Draw a table of curves, which has the columns run, attempt, metric, x and value.

    `known` has the looks of those runs that have one in a study's figures.
    """
    metrics, names, known = list(curves["metric"].unique()), curves["run"].unique(), known or {}
    others = distinct_looks((name for name in names if name not in known), known.values())
    looks = {name: known.get(name) or others[name] for name in names}
    with figure(path) as canvas:
        if not metrics:
            say(canvas, "These runs have no curves.")
            return
        panels = facets(canvas, [""] * len(metrics), columns(len(metrics), 2.2), x=axis_name)
        for panel, metric in zip(panels, metrics, strict=True):
            points = curves[curves["metric"] == metric]
            for run, of_run in points.groupby("run", sort=False):
                _draw_run(panel, of_run, looks[str(run)])
            _frame(panel, points, log_x)
            panel.set_ylabel(TITLES.get(metric, metric))
        legend(canvas, _key(curves, looks))


def _draw_run(panel: Axes, points: pd.DataFrame, look: Look) -> None:
    last = points["attempt"].max()
    for attempt, curve in points[points["attempt"] > last - 20].groupby("attempt"):
        panel.plot(
            curve["x"],
            curve["value"],
            alpha=1 if attempt == last else 0.4,
            marker="." if len(curve) < 40 else "",
            linewidth=0.9,
            **look.stroke,
        )
        first_broken = curve.loc[curve["value"].isna(), "x"].head(1)
        if len(first_broken):
            mark_top(panel, first_broken, ENDED | {"color": look.colour, "clip_on": False})


def _frame(panel: Axes, points: pd.DataFrame, log_x: bool) -> None:
    """Set a panel's limits and ticks. First steps that would flatten the rest are cut off."""
    later = points.loc[points["x"] >= 0.02 * points["x"].max(), "value"].dropna()
    if len(later) > 100 and not log_x:
        span = np.ptp(later)
        if span > 0 and points["value"].max() > later.max() + span:
            panel.set_ylim(later.min() - 0.05 * span, later.max() + 0.15 * span)
    if points["value"].isna().all():
        panel.set(yticks=[], xlim=(0, max(1, points["x"].max())))
    positive = points.loc[points["x"] > 0, "x"]
    if log_x and len(positive):
        log_axis(panel, positive.unique(), counts)
    else:
        step_axis(panel)
