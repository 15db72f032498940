"""The search's model of the loss, with its runs: a panel for each line and horizon."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Ticks
from matplotlib.contour import QuadContourSet

from trunkline.report import venue
from trunkline.report.axes import columns, facets, grow, legend, say, symbol
from trunkline.report.looks import RED
from trunkline.report.style import figure
from trunkline.report.ticks import given_ticks, numbers
from trunkline.studies.horizon.analysis.surfaces import LineSurface, places_of
from trunkline.studies.horizon.columns import (
    by_line,
    is_modelled,
    matching,
    ranked,
    unit_in,
)
from trunkline.studies.horizon.figures_lines import horizon_title, loss_label, palette_of, titled
from trunkline.studies.horizon.search.exact import Array
from trunkline.tables.folder import TableFolder

PLACES, MARGIN = 31, 0.3
# Near the best, small differences matter most.
LEVELS = np.array([0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1])
MARKS: dict[str, dict[str, Any]] = {
    "run": {"marker": "o", "ms": 3.5, "mfc": "white", "mec": "black", "mew": 0.6},
    "winner": {"marker": "o", "ms": 9, "mfc": "none", "mec": "black", "mew": 1},
    "diverged": {"marker": "x", "ms": 5, "mec": RED},
}


def _label(ticks: Ticks, line: LineSurface, name: str) -> None:
    axis = line.axes[name]
    labels = numbers([float(f"{value:.6g}") for value in axis.places])
    given_ticks(ticks, dict(zip(places_of(axis), labels, strict=True)))
    ticks.set_label_text(name)


def _places(line: LineSurface, runs: pd.DataFrame, name: str) -> list[float]:
    axis, configs = line.axes[name], map(line.config_of, runs.to_dict("records"))
    return [axis.places[config[axis.index_in_config]][0] for config in configs]


def _draw(
    axis: Axes, line: LineSurface, winner: dict[Any, Any], levels: Array, colour: str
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
    if len(shown) == 1:
        axis.plot(places[shown[0]], fitted + stage["loss"].min(), color=colour)
        for mark, runs in marked.items():
            losses = runs["loss"].fillna(stage["loss"].max())
            axis.plot(_places(line, runs, shown[0]), losses, ls="", **MARKS[mark])
        axis.set_ylabel(loss_label(stage))
        return None
    _label(axis.yaxis, line, shown[1])
    for mark, runs in marked.items():
        axis.plot(*(_places(line, runs, name) for name in shown), ls="", **MARKS[mark])
    excess = (fitted - fitted.min()).reshape(PLACES, PLACES).T
    shades = sns.color_palette("YlGnBu", len(levels) + 1)[:-1]
    return axis.contourf(*places.values(), excess, levels, colors=shades, extend="max")


def surface_figure(tables: TableFolder, stem: Path) -> None:
    runs, best = ranked(tables("horizon_runs")), tables("horizon_best")
    lines = [
        (names, LineSurface(rows), matching(best, names).to_dict("records"))
        for names, rows in by_line(runs)
        if is_modelled(rows)
    ]
    lines = [(names, line, winners) for names, line, winners in lines if line.numeric and winners]
    with figure(stem, table=runs) as canvas:
        if not lines:
            say(canvas, "No line has both a tuned number and a winner.")
            return
        palette = palette_of(runs)
        levels = LEVELS * 10 ** round(math.log10(max(line.surface.spread for _, line, _ in lines)))
        stages = [(names, line, winner) for names, line, winners in lines for winner in winners]
        titles = [
            titled(palette.label(names), horizon_title(matching(line.runs, {"horizon": horizon})))
            for names, line, winners in lines
            for horizon in (winner["horizon"] for winner in winners)
        ]
        across = columns(max(len(winners) for *_, winners in lines), 1.5)
        panels = facets(canvas, titles, across, row_inches=1.75)
        shading = None
        for panel, (names, line, winner) in zip(panels, stages, strict=True):
            shading = _draw(panel, line, winner, levels, palette.look(names).colour) or shading
        if shading:
            grow(canvas, 0.5)
            bar = canvas.colorbar(
                shading,
                ax=panels,
                location="top",
                shrink=min(1, 3.5 / venue.width()),
                aspect=35,
                pad=0.1 / canvas.get_figheight(),
                label=f"Expected loss over the best ({unit_in(runs)})",
            )
            given_ticks(bar.ax.xaxis, dict(zip(levels, numbers(list(levels)), strict=True)))
        legend(canvas, [symbol(name, **mark) for name, mark in MARKS.items()])
