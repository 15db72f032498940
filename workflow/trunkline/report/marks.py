"""Lines, seeds and intervals in a panel. Seaborn draws them, and computes no statistic.

The constants are the marks that mean the same in every figure, such as a ring for a winner and a
red cross for a run that diverged. Means and intervals come from the tables.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from trunkline.report import venue
from trunkline.report.axes import symbol
from trunkline.report.looks import RED, Look

SEED: dict[str, Any] = {"marker": ".", "markersize": 4, "markeredgewidth": 0, "alpha": 0.5}
WINNER: dict[str, Any] = {"marker": "o", "markersize": 8, "mfc": "none", "color": "black"}
DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 5, "color": RED}
ENDED: dict[str, Any] = {"marker": "X", "markersize": 8, "color": RED, "mec": "white"}
OFF_SCALE: dict[str, Any] = {"marker": "2", "markersize": 7, "color": "black"}
INTERVAL: dict[str, Any] = {"linewidth": 2.5, "alpha": 0.35}


def draw_lines(
    panel: Axes,
    table: pd.DataFrame,
    x: str,
    y: str,
    looks: Mapping[Any, Look],
    by: str = "line",
    markers: bool = True,
    **style: Any,
) -> None:
    """Draw a line for each value of the column `by`. A line breaks where its `y` is missing."""
    table = table.sort_values(x, kind="stable").reset_index(drop=True)
    present = set(table.loc[table[y].notna(), by])
    order = [name for name in looks if name in present]
    if not order:
        return
    labels = panel.get_xlabel(), panel.get_ylabel()
    visible = panel.xaxis.label.get_visible(), panel.yaxis.label.get_visible()
    sns.lineplot(
        x=table[x],
        y=table[y],
        hue=table[by],
        style=table[by],
        units=table[y].isna().groupby(table[by]).cumsum(),
        hue_order=order,
        style_order=order,
        palette={name: looks[name].colour for name in order},
        dashes={name: looks[name].dashes or "" for name in order},
        markers={name: looks[name].marker for name in order} if markers else False,
        estimator=None,
        legend=False,
        ax=panel,
        **{"markeredgewidth": 0, "markersize": 4 * venue.scale()} | style,
    )
    # Seaborn names the axes after the columns.
    panel.set_xlabel(labels[0], visible=visible[0])
    panel.set_ylabel(labels[1], visible=visible[1])


def draw_seeds(panel: Axes, x: ArrayLike, y: ArrayLike, look: Look) -> None:
    panel.plot(x, y, linestyle="", color=look.colour, **SEED)


def draw_intervals(panel: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, look: Look) -> None:
    panel.vlines(x, low, high, color=look.colour, **INTERVAL)


def mark_top(panel: Axes, x: ArrayLike, mark: Mapping[str, Any]) -> None:
    """Mark places along a panel's upper edge, for results that have no value to stand at."""
    heights = np.full(np.shape(x), 0.97)
    panel.plot(x, heights, linestyle="", transform=panel.get_xaxis_transform(), **mark)


def dodge(number: int, count: int) -> float:
    """Give the factor that shifts one of `count` lines on a log axis, so that intervals show."""
    return 1.045 ** ((number - (count - 1) / 2) * min(1, 5 / count))


def interval_entry(label: str = "95% interval") -> Line2D:
    return symbol(label, linestyle="-", solid_capstyle="butt", **INTERVAL)
