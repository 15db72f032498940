"""Loss against lr: a panel for each size and horizon, in which the compared lines meet."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trunkline.report.axes import columns, facets, legend, symbol
from trunkline.report.looks import GREY, MARKERS, Look, Palette, distinct_looks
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
from trunkline.report.ticks import log_axis
from trunkline.report.venue import shown
from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import (
    Names,
    by_line,
    compared_columns,
    matching,
    ranked,
    settings_label,
    tuned_columns,
    varied_columns,
)
from trunkline.studies.horizon.figures_lines import (
    horizon_title,
    loss_label,
    measure_notes,
    of_size,
    palette_of,
    size_title,
    titled,
)
from trunkline.tables.folder import TableFolder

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
    runs, best = tuning_runs(ranked(tables("horizon_runs"))), tables("horizon_best")
    palette, others = palette_of(runs), varied_columns(runs)
    labels = [settings_label(run, others) or "no option" for run in runs.to_dict("records")]
    runs = runs.assign(curve=labels)
    runs = runs.assign(pruned=_were_pruned(runs))
    curves = list(runs.sort_values(others)["curve"].unique())
    stages = [
        (size, stage)
        for size in palette.sizes
        for _, stage in of_size(runs, size).groupby("horizon")
    ]
    titles = [titled(size_title(palette, size), horizon_title(stage)) for size, stage in stages]
    longest_row = max(of_size(runs, size)["horizon"].nunique() for size in palette.sizes)
    across = columns(longest_row, 1.6 if others else 1.35)
    with figure(stem, table=runs) as canvas:
        height = _row_inches(math.ceil(len(stages) / across), len(palette.rivals))
        panels = facets(
            canvas, titles, across, x="Peak learning rate", y=loss_label(runs), row_inches=height
        )
        marks: set[str] = set()
        for panel, (size, stage) in zip(panels, stages, strict=True):
            for names, line in by_line(stage):
                winner = matching(best, names | {"horizon": line["horizon"].iloc[0]})
                looks = _curve_looks(palette, names, curves)
                marks.update(_draw_line(panel, line, winner, looks, palette))
            marks.update(_mark_failures(panel, stage))
            log_axis(panel, of_size(runs, size)["lr"])
        legend(canvas, _entries(palette, curves), "upper")
        key = [symbol(name, **mark) for name, mark in MARKS.items() if name in marks]
        notes = measure_notes(runs)
        if palette.compared and others:
            notes.append("The strong curve has the winner's other settings.")
        legend(canvas, key, notes=notes)


def _row_inches(rows: int, lines: int) -> float:
    """The height of a row of panels: more for many lines, and less to keep many rows on a page."""
    if lines > 6:
        return 2.5
    return 1.75 if rows <= 4 else 1.4


def _were_pruned(runs: pd.DataFrame) -> "pd.Series[bool]":
    """For each run, whether its line went on to the next horizon without its configuration."""
    pruned = pd.Series(False, runs.index)
    for _, line in runs.groupby(compared_columns(runs)):
        stages = [stage for _, stage in line.groupby("horizon")]
        for stage, following in itertools.pairwise(stages):
            going_on = set(zip(following["curve"], following["lr"], strict=True))
            configs = zip(stage["curve"], stage["lr"], strict=True)
            pruned[stage.index] = np.array([config not in going_on for config in configs])
    return pruned


def _curve_looks(palette: Palette, names: Names, curves: list[str]) -> dict[str, Look]:
    """A look for each of a line's other settings. They get colours only if no lines need those."""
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


def _mark_failures(panel: Axes, stage: pd.DataFrame) -> Iterator[str]:
    """Mark the rates that diverged, and those whose losses are too far above the rest to show."""
    panel.margins(y=0.12)
    diverged = stage.loc[stage["status"] == "diverged", "lr"].unique()
    if len(diverged):
        mark_top(panel, diverged, DIVERGED)
        yield "diverged"
    runs = stage.dropna(subset="loss")
    least, usual = runs["loss"].quantile([0, 0.75])
    # No line's best may be cut off, however far behind the others it is.
    usual = max(usual, runs.groupby(compared_columns(runs))["loss"].min().max())
    far = runs["loss"] > least + FAR_OFF * (usual - least)
    if far.any() and usual > least:
        span = runs.loc[~far, "loss"].max() - least
        panel.set_ylim(least - 0.12 * span, least + 1.2 * span)
        mark_top(panel, runs.loc[far, "lr"].unique(), OFF_SCALE)
        yield "off the scale"
