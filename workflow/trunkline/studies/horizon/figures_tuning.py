"""Three figures of how a sweep's loss depends on its tuned settings.

`rates_figure` draws the loss against the lr, with a panel for each size and horizon.
`transfer_figure` puts all sizes into one panel, to show whether the best lr carries over.
`surface_figure` draws the search's model of the loss with its runs, for each line and horizon.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.axis import Axis as Ticks
from matplotlib.contour import QuadContourSet
from matplotlib.lines import Line2D

from trunkline.analysis.columns import (
    Names,
    by_line,
    compared_columns,
    in_unit,
    is_modelled,
    matching,
    ranked,
    settings_label,
    tuned_columns,
    unit_in,
    varied_columns,
)
from trunkline.analysis.trends import LineSurface, places_of
from trunkline.analysis.winners import mean_losses, tuning_runs
from trunkline.report import venue
from trunkline.report.axes import columns, facets, grow, legend, say, symbol
from trunkline.report.looks import GREY, MARKERS, RED, SIZE, Look, Palette, distinct_looks
from trunkline.report.marks import (
    DIVERGED,
    OFF_SCALE,
    SEED,
    WINNER,
    draw_lines,
    draw_seeds,
    mark_top,
)
from trunkline.report.style import figure
from trunkline.report.ticks import given_ticks, log_axis, numbers
from trunkline.report.venue import shown
from trunkline.studies.horizon.figures import (
    horizon_title,
    loss_label,
    measure_notes,
    of_size,
    palette_of,
    size_title,
    titled,
)
from trunkline.sweep.surface import Array
from trunkline.tables.folder import TableFolder

# Loss against lr: a panel for each size and horizon, in which the compared lines meet.

# A run this many times further above the best than the third quartile is would flatten its panel.
FAR_OFF = 4
FAINT: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.45, "markersize": 3}
MARKS: dict[str, dict[str, Any]] = {
    "one seed": SEED,
    "mean": {"marker": "o"},
    "then pruned": {"marker": "o", "mfc": "white"},
    "winner": WINNER,
    "fitted best lr": {"linestyle": ":", "linewidth": 0.8},
    "off the scale": OFF_SCALE,
    "diverged": DIVERGED,
}


def rates_figure(tables: TableFolder, stem: Path) -> None:
    """Draw the loss against the learning rate, with a panel for each horizon and size."""
    runs, best = tuning_runs(ranked(tables("horizon_runs"))), tables("horizon_best")
    palette, others = palette_of(runs), varied_columns(runs)
    labels = [settings_label(run, others) or "no option" for run in runs.to_dict("records")]
    runs = runs.assign(curve=labels)
    runs = runs.assign(pruned=_were_pruned(runs))
    curves = list(runs.sort_values(others)["curve"].unique())
    rungs = [
        (size, rung) for size in palette.sizes for _, rung in of_size(runs, size).groupby("horizon")
    ]
    titles = [titled(size_title(palette, size), horizon_title(rung)) for size, rung in rungs]
    longest_row = max(of_size(runs, size)["horizon"].nunique() for size in palette.sizes)
    across = columns(longest_row, 1.6 if others else 1.35)
    with figure(stem, table=runs) as canvas:
        height = _row_inches(math.ceil(len(rungs) / across), len(palette.rivals))
        panels = facets(
            canvas, titles, across, x="Peak learning rate", y=loss_label(runs), row_inches=height
        )
        marks: set[str] = set()
        for panel, (size, rung) in zip(panels, rungs, strict=True):
            for names, line in by_line(rung):
                winner = matching(best, names | {"horizon": line["horizon"].iloc[0]})
                looks = _curve_looks(palette, names, curves)
                marks.update(_draw_line(panel, line, winner, looks, palette))
            marks.update(_mark_failures(panel, rung))
            log_axis(panel, of_size(runs, size)["lr"])
        legend(canvas, _entries(palette, curves), "upper")
        key = [symbol(name, **mark) for name, mark in MARKS.items() if name in marks]
        notes = measure_notes(runs)
        if palette.compared and others:
            notes.append("The strong curve has the winner's other settings.")
        legend(canvas, key, notes=notes)


def _row_inches(rows: int, lines: int) -> float:
    """Choose a row's height: more for many lines, and less to keep many rows on a page."""
    if lines > 6:
        return 2.5
    return 1.75 if rows <= 4 else 1.4


def _were_pruned(runs: pd.DataFrame) -> "pd.Series[bool]":
    """Say for each run whether its line went on to the next horizon without its configuration."""
    pruned = pd.Series(False, runs.index)
    for _, line in runs.groupby(compared_columns(runs)):
        rungs = [rung for _, rung in line.groupby("horizon")]
        for rung, following in itertools.pairwise(rungs):
            going_on = set(zip(following["curve"], following["lr"], strict=True))
            configs = zip(rung["curve"], rung["lr"], strict=True)
            pruned[rung.index] = np.array([config not in going_on for config in configs])
    return pruned


def _curve_looks(palette: Palette, names: Names, curves: list[str]) -> dict[str, Look]:
    """Give each of a line's other settings a look: a colour, unless lines need the colours."""
    if len(curves) == 1:
        return {curves[0]: palette.look(names)}
    if not palette.compared:
        return distinct_looks(curves)
    if len(curves) > len(MARKERS):
        # Markers that came again would name the wrong settings, so these curves go unnamed.
        return dict.fromkeys(curves, palette.look(names))
    # The dashes stay the line's own, since they may be what tells it from another.
    look = palette.look(names)
    return {c: replace(look, marker=look.restyled(n).marker) for n, c in enumerate(curves)}


def _entries(palette: Palette, curves: list[str]) -> list[Line2D]:
    if len(curves) == 1 or (palette.compared and len(curves) > len(MARKERS)):
        return palette.entries()
    looks = _curve_looks(palette, dict(palette.lines[0]), curves)
    if not palette.compared:
        return [look.entry(shown(curve)) for curve, look in looks.items()]
    lines = palette.entries()
    for entry in lines:
        entry.set_marker("")
    return lines + [symbol(shown(curve), marker=look.marker) for curve, look in looks.items()]


def _with_shared_seeds(line: pd.DataFrame) -> pd.DataFrame:
    # A mean over other seeds than its neighbour's would show their luck as an effect of the lr.
    seeds = line.groupby("seed").size()
    return line[line["seed"].isin(seeds.index[seeds == seeds.max()])]


def _draw_line(
    panel: Axes, line: pd.DataFrame, winner: pd.DataFrame, looks: dict[str, Look], palette: Palette
) -> Iterator[str]:
    """Draw one line's runs at one horizon, and yield the names of the marks that this took."""
    runs = _with_shared_seeds(line)
    means = runs.groupby(["curve", "lr", "pruned"])["loss"].mean(skipna=False).reset_index()
    strong = set(looks)
    for won in winner.to_dict("records"):
        winning = matching(runs, {name: won[name] for name in tuned_columns(line)})
        panel.plot(won["lr"], winning["loss"].mean(), mew=0.8, zorder=4, **WINNER)
        yield "winner"
        if palette.compared:
            strong = set(winning["curve"])
        if not math.isnan(won["lr_optimum"]):
            colour = next(iter(looks.values())).colour if palette.compared else GREY
            panel.axvline(won["lr_optimum"], color=colour, zorder=0, **MARKS["fitted best lr"])
            yield "fitted best lr"

    is_strong = means["curve"].isin(strong)
    draw_lines(panel, means[~is_strong], "lr", "loss", looks, by="curve", **FAINT)
    draw_lines(panel, means[is_strong], "lr", "loss", looks, by="curve", linewidth=1)
    for curve, pruned in means[means["pruned"]].groupby("curve"):
        edge = 0.7 if curve in strong else 0.3
        panel.plot(pruned["lr"], pruned["loss"], mfc="white", mew=edge, **looks[str(curve)].points)
        yield "then pruned"
    if runs["seed"].nunique() > 1:
        for curve, seeds in runs[runs["curve"].isin(strong)].groupby("curve"):
            draw_seeds(panel, seeds["lr"], seeds["loss"], looks[str(curve)])
        yield from ("one seed", "mean")


def _mark_failures(panel: Axes, rung: pd.DataFrame) -> Iterator[str]:
    """Mark the rates that diverged, and those whose losses are too far above the rest to show."""
    panel.margins(y=0.12)
    diverged = rung.loc[rung["status"] == "diverged", "lr"].unique()
    if len(diverged):
        mark_top(panel, diverged, DIVERGED)
        yield "diverged"
    runs = rung.dropna(subset="loss")
    least, usual = runs["loss"].quantile([0, 0.75])
    # No line's best may be cut off, however far behind the others it is.
    usual = max(usual, runs.groupby(compared_columns(runs))["loss"].min().max())
    far = runs["loss"] > least + FAR_OFF * (usual - least)
    if far.any() and usual > least:
        span = runs.loc[~far, "loss"].max() - least
        panel.set_ylim(least - 0.12 * span, least + 1.2 * span)
        mark_top(panel, runs.loc[far, "lr"].unique(), OFF_SCALE)
        yield "off the scale"


# Loss against lr for all model sizes in one panel, to see whether the best rate carries over.

# More curves than this cannot be followed in one panel, so each rival gets its own on one scale.
MOST_CURVES = 8


def _rung(runs: pd.DataFrame) -> pd.DataFrame:
    """Select the runs at the horizon with the most models and rates, the longest of any tie."""
    spread = runs.drop_duplicates(["horizon", SIZE, "lr"]).groupby("horizon").size()
    return runs[runs["horizon"] == spread.index[spread == spread.max()].max()]


def _draw_rung(panel: Axes, rung: pd.DataFrame, palette: Palette) -> bool:
    """Draw each line's lowest loss at each rate, and return whether any rate has none."""
    curves, looks = [], {}
    for number, (names, runs) in enumerate(by_line(rung)):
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
    """Draw the loss against the learning rate for all sizes together."""
    runs = tuning_runs(ranked(tables("horizon_runs")))
    runs = runs if SIZE in runs else runs.assign(model="the model")
    palette = palette_of(runs)
    others = [name for name in compared_columns(runs) if name != SIZE]
    rungs = [_rung(rows) for _, rows in runs.groupby(others, sort=False)]
    together = pd.concat(rungs)
    if len(palette.lines) <= MOST_CURVES and together["horizon"].nunique() == 1:
        rungs, titles = [together], [horizon_title(together)]
    else:
        rivals = [palette.label(next(by_line(rung))[0], with_size=False) for rung in rungs]
        titles = list(map(titled, rivals, map(horizon_title, rungs)))
    with figure(stem, table=runs) as canvas:
        across, label = columns(len(rungs), 1.6), loss_label(runs)
        panels = facets(canvas, titles, across, x="Peak learning rate", y=label, share_y=True)
        has_failures = False
        for panel, rung in zip(panels, rungs, strict=True):
            has_failures |= _draw_rung(panel, rung, palette)
            log_axis(panel, runs["lr"])
        legend(canvas, [*palette.entries(), *palette.shade_entries()], "upper")
        key = [symbol("best rate", **WINNER)]
        if has_failures:
            key.append(symbol("diverged", **DIVERGED))
        legend(canvas, key, notes=measure_notes(runs))


# The search's model of the loss, with its runs: a panel for each line and horizon.

PLACES, MARGIN = 31, 0.3
# Near the best, small differences matter most.
LEVELS = np.array([0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1])
SURFACE_MARKS: dict[str, dict[str, Any]] = {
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
    """Draw one horizon's surface: a map over two settings, or a curve over one."""
    shown, rung = line.numeric[:2], line.runs[line.runs["horizon"] == winner["horizon"]]
    ends = {name: places_of(line.axes[name])[[0, -1]] for name in shown}
    places = {
        n: np.linspace(low - MARGIN, high + MARGIN, PLACES) for n, (low, high) in ends.items()
    }
    points = line.mesh(line.config_of(winner), [winner["horizon"]], places)
    fitted = line.surface.mean(points) * line.surface.spread
    marked = {
        "run": rung.dropna(subset="loss"),
        "winner": matching(rung, {name: winner[name] for name in line.names}).head(1),
        "diverged": rung[rung["loss"].isna()],
    }
    _label(axis.xaxis, line, shown[0])
    if len(shown) == 1:
        axis.plot(places[shown[0]], fitted + rung["loss"].min(), color=colour)
        for mark, runs in marked.items():
            losses = runs["loss"].fillna(rung["loss"].max())
            axis.plot(_places(line, runs, shown[0]), losses, ls="", **SURFACE_MARKS[mark])
        axis.set_ylabel(loss_label(rung))
        return None
    _label(axis.yaxis, line, shown[1])
    for mark, runs in marked.items():
        axis.plot(*(_places(line, runs, name) for name in shown), ls="", **SURFACE_MARKS[mark])
    excess = (fitted - fitted.min()).reshape(PLACES, PLACES).T
    shades = sns.color_palette("YlGnBu", len(levels) + 1)[:-1]
    return axis.contourf(*places.values(), excess, levels, colors=shades, extend="max")


def surface_figure(tables: TableFolder, stem: Path) -> None:
    """Draw the loss that the search's model expects, with the runs that were trained."""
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
        rungs = [(names, line, winner) for names, line, winners in lines for winner in winners]
        titles = [
            titled(palette.label(names), horizon_title(matching(line.runs, {"horizon": horizon})))
            for names, line, winners in lines
            for horizon in (winner["horizon"] for winner in winners)
        ]
        across = columns(max(len(winners) for *_, winners in lines), 1.5)
        panels = facets(canvas, titles, across, row_inches=1.75)
        shading = None
        for panel, (names, line, winner) in zip(panels, rungs, strict=True):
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
                label=in_unit("Expected loss over the best", unit_in(runs)),
            )
            given_ticks(bar.ax.xaxis, dict(zip(levels, numbers(list(levels)), strict=True)))
        legend(canvas, [symbol(name, **mark) for name, mark in SURFACE_MARKS.items()])
