"""The search's model of the loss, with its runs: a panel for each line and horizon."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Ticks
from matplotlib.contour import QuadContourSet
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trunkline.report.axes import legend
from trunkline.report.style import BLUE, RED, figure, wrap
from trunkline.studies.horizon.analysis.surfaces import LineSurface, places_of
from trunkline.studies.horizon.columns import (
    by_line,
    horizon_words,
    is_modelled,
    line_label,
    matching,
    ranked,
    unit_in,
)
from trunkline.studies.horizon.search.exact import Array
from trunkline.tables.folder import TableFolder

PANELS_ACROSS, PLACES, MARGIN, MOST_TICKS = 4, 31, 0.3, 4
# Near the best, small differences matter most.
LEVELS = np.array([0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1])
MARKS: dict[str, dict[str, Any]] = {
    "run": {"marker": "o", "ms": 3.5, "mfc": "white", "mec": "black", "mew": 0.6},
    "winner": {"marker": "o", "ms": 9, "mfc": "none", "mec": "black", "mew": 1},
    "diverged": {"marker": "x", "ms": 5, "mec": RED},
}


def _label(ticks: Ticks, line: LineSurface, name: str) -> None:
    axis = line.axes[name]
    every = math.ceil(len(axis.places) / MOST_TICKS)
    ticks.set_ticks(places_of(axis)[::every], [f"{value:g}" for value in axis.places][::every])
    ticks.set_tick_params(labelsize=6.5)


def _places(line: LineSurface, runs: pd.DataFrame, name: str) -> list[float]:
    axis, configs = line.axes[name], map(line.config_of, runs.to_dict("records"))
    return [axis.places[config[axis.index_in_config]][0] for config in configs]


def _draw(
    axis: Axes, line: LineSurface, winner: dict[Any, Any], levels: Array
) -> QuadContourSet | None:
    """One horizon: a map over two settings, or a curve over one."""
    shown, stage = line.numeric[:2], line.runs[line.runs["horizon"] == winner["horizon"]]
    ends = {name: places_of(line.axes[name])[[0, -1]] for name in shown}
    places = {
        n: np.linspace(low - MARGIN, high + MARGIN, PLACES) for n, (low, high) in ends.items()
    }
    points = line.mesh(line.config_of(winner), [winner["horizon"]], places)
    fitted = line.surface.mean(points) * line.surface.spread
    marked = {
        "run": stage.dropna(subset="loss"),
        "winner": matching(stage, {name: winner[name] for name in line.names}).head(1),
        "diverged": stage[stage["loss"].isna()],
    }
    _label(axis.xaxis, line, shown[0])
    axis.set_xlabel(shown[0])
    if len(shown) == 1:
        axis.plot(places[shown[0]], fitted + stage["loss"].min(), color=BLUE)
        for mark, runs in marked.items():
            losses = runs["loss"].fillna(stage["loss"].max())
            axis.plot(_places(line, runs, shown[0]), losses, ls="", **MARKS[mark])
        axis.yaxis.set_major_locator(MaxNLocator(MOST_TICKS))
        return None
    _label(axis.yaxis, line, shown[1])
    for mark, runs in marked.items():
        axis.plot(*(_places(line, runs, name) for name in shown), ls="", **MARKS[mark])
    excess = (fitted - fitted.min()).reshape(PLACES, PLACES).T
    shades = colormaps["YlGnBu"](np.linspace(0, 0.8, len(levels)))
    return axis.contourf(*places.values(), excess, levels, colors=shades, extend="max")


def surface_figure(tables: TableFolder, stem: Path) -> None:
    runs, best = ranked(tables("horizon_runs")), tables("horizon_best")
    lines = [
        (names, LineSurface(rows), matching(best, names).to_dict("records"))
        for names, rows in by_line(runs)
        if is_modelled(rows)
    ]
    lines = [(names, line, winners) for names, line, winners in lines if line.numeric and winners]
    across = min(PANELS_ACROSS, max((len(winners) for *_, winners in lines), default=1))
    rows = [
        (names, line, winners[first : first + across])
        for names, line, winners in lines
        for first in range(0, len(winners), across)
    ]
    with figure(stem, 0.6 + 1.8 * len(rows), runs) as canvas:
        if not rows:
            canvas.text(0.5, 0.5, "No line has both a tuned number and a winner.", ha="center")
            return
        levels = LEVELS * 10 ** round(math.log10(max(line.surface.spread for _, line, _ in lines)))
        grid = canvas.subplots(len(rows), across, squeeze=False)
        shading = None
        for axes, (names, line, winners) in zip(grid, rows, strict=True):
            for axis, winner in zip(axes, winners, strict=False):
                shading = _draw(axis, line, winner, levels) or shading
                axis.set_title(f"horizon {horizon_words(winner['horizon'])}")
            for axis in axes[len(winners) :]:
                axis.set_visible(False)
            second = [*line.numeric, f"loss ({unit_in(runs)})"][1]
            axes[0].set_ylabel(f"{wrap(line_label(names))}\n{second}")
        if shading:
            label = f"Over the best ({unit_in(runs)})"
            canvas.colorbar(shading, ax=grid, label=label, format="{x:g}", aspect=15 * len(rows))
        legend(canvas, [Line2D([], [], ls="", label=name, **mark) for name, mark in MARKS.items()])
