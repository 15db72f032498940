"""Loss against tokens for each model size, and against compute with the best split's frontier.

Both panels show the winners with the fit over sizes of `analysis/sizes.py`. The frontier is the
loss that the fit predicts for the compute-optimal model. `trunkline fit` draws the same figure for
anyone's table. The figure of a forecast has the panel of compute, with the prediction in it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trunkline.analysis.columns import by_active_size, by_line, matching
from trunkline.analysis.power_law import Array
from trunkline.analysis.sizes import Sizes, sizes
from trunkline.analysis.winners import as_reported
from trunkline.report.axes import columns, facets, legend, say, symbol
from trunkline.report.looks import SIZE, Look, Palette, shades
from trunkline.report.marks import draw_intervals, interval_entry
from trunkline.report.style import figure
from trunkline.report.ticks import count_words, log_axis, token_axis
from trunkline.studies.horizon.figures import HELD_OUT, loss_label, measure_notes, palette_of
from trunkline.tables.folder import TableFolder

FRONTIER: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
# With more sizes than this, the legend names only some of their shades.
MOST_NAMED_SIZES = 6


def sizes_figure(tables: TableFolder, stem: Path) -> None:
    draw_sizes(sizes(tables("horizon_best")), stem, tables("horizon_runs"))


def draw_sizes(lines: Sequence[Sizes], stem: Path, table: pd.DataFrame | None = None) -> None:
    """Draw all lines in the same two panels. `table` has the runs, if they are a study's."""
    with figure(stem, table=table) as canvas:
        if not lines:
            say(canvas, "No line has winners with more than one model size.")
            return
        palette = Palette([line.names for line in lines]) if table is None else palette_of(table)
        label = "Loss" if table is None else loss_label(table)
        by_tokens, by_compute = facets(canvas, ["", ""], columns(2, 2.4), y=label, share_y=True)
        all_params = np.unique(np.concatenate([line.params for line in lines]))
        for line in lines:
            look = palette.look(line.names)
            if table is None:
                by_params = dict(zip(all_params, shades(look.colour, len(all_params)), strict=True))
            else:
                by_params = _model_shades(line, table, palette)
            _draw_runs(by_tokens, by_compute, line, look, by_params)
            _draw_fit(by_tokens, by_compute, line, look, by_params)
        token_axis(by_tokens, [tokens for line in lines for tokens in line.tokens])
        log_axis(by_compute, [flops for line in lines for flops in line.flops])
        by_compute.set_xlabel("Compute, 6 N D (FLOPs)")

        ramp = _size_entries(palette, all_params) if table is None else palette.shade_entries()
        legend(canvas, [*palette.entries(), *ramp], "upper")
        notes = [] if table is None else measure_notes(table)
        legend(canvas, _key(lines), notes=[*notes, *_fit_notes(lines, palette)])


def _size_entries(palette: Palette, all_params: Array) -> list[Line2D]:
    """Make the legend's entries for sizes that have no names, or an even selection of many."""
    entries = palette.shade_entries([f"N = {count_words(float(f'{n:.2g}'))}" for n in all_params])
    return entries[:: math.ceil(len(all_params) / MOST_NAMED_SIZES)]


def _model_shades(line: Sizes, runs: pd.DataFrame, palette: Palette) -> dict[float, str]:
    """Map each of a line's counts of parameters to the shade of the model that has it."""
    models = matching(by_active_size(runs), line.names).drop_duplicates("params")
    return {
        params: palette.shaded(line.names | {"model": model}).colour
        for params, model in zip(models["params"], models["model"], strict=True)
    }


def _draw_runs(
    by_tokens: Axes, by_compute: Axes, line: Sizes, look: Look, by_params: dict[float, str]
) -> None:
    for panel, x in ((by_tokens, line.tokens), (by_compute, line.flops)):
        sns.scatterplot(
            x=x,
            y=line.losses,
            hue=line.params,
            palette=by_params,
            marker=look.marker,
            linewidth=0,
            legend=False,
            zorder=3,
            ax=panel,
        )


def _draw_fit(
    by_tokens: Axes, by_compute: Axes, line: Sizes, look: Look, by_params: dict[float, str]
) -> None:
    if not line.fit:
        return
    surface = line.fit.surface
    for params in np.unique(line.params):
        tokens = line.tokens[line.params == params]
        grid = np.geomspace(tokens.min() / 1.1, tokens.max() * 1.1, 40)
        stroke = replace(look, colour=by_params[params]).stroke
        by_tokens.plot(grid, surface(params, grid), linewidth=0.8, **stroke)
    budgets = np.geomspace(line.flops.min(), line.flops.max(), 40)
    if line.gives_advice:
        frontier = [surface(*surface.optimal(flops)) for flops in budgets]
        by_compute.plot(budgets, frontier, color=look.colour, **FRONTIER)
    predicted = line.losses[line.costliest].mean() + line.holdout_error
    by_compute.plot(line.flops.max(), predicted, color=look.colour, **HELD_OUT)


def _key(lines: Sequence[Sizes]) -> list[Artist]:
    key: list[Artist] = [symbol("measured", marker="o")]
    if any(line.fit for line in lines):
        key.append(symbol("fit of E + A / N^α + B / D^β", linestyle="-"))  # noqa: RUF001
    if any(line.gives_advice for line in lines):
        key.append(symbol("best split of the compute", **FRONTIER))
    if any(line.fit and np.isfinite(line.holdout_error) for line in lines):
        key.append(symbol("predicted when held out", **HELD_OUT))
    return key


def _fit_notes(lines: Sequence[Sizes], palette: Palette) -> list[str]:
    kinds = {
        "No fit": [line for line in lines if not line.fit],
        "The fit is at a bound": [line for line in lines if line.fit and line.fit.at_bound],
    }
    notes = []
    for kind, found in kinds.items():
        names = "; ".join(palette.label(line.names, with_size=False) for line in found)
        if found:
            notes.append(f"{kind}: {names}." if names else f"{kind}.")
    return notes


FORECAST: dict[str, Any] = {"marker": "_", "markersize": 9, "markeredgewidth": 1.5, "linestyle": ""}


def _flops(rows: pd.DataFrame) -> "pd.Series[float]":
    return 6 * rows["params"].astype(float) * rows["tokens"]


def forecast_figure(tables: TableFolder, stem: Path) -> None:
    """Draw a panel for each forecast, with its ladder, its back-tests and what was measured."""
    runs, forecasts = tables("horizon_runs"), list(by_line(tables("horizon_forecast")))
    best, tests = by_active_size(as_reported(tables("horizon_best"))), tables("horizon_back_tests")
    with figure(stem, table=runs) as canvas:
        if not forecasts:
            say(canvas, "Nothing is forecast until the smaller models have winners.")
            return
        palette = palette_of(runs)
        titles = [palette.label(names) if len(forecasts) > 1 else "" for names, _ in forecasts]
        labels = {"x": "Compute, 6 N D (FLOPs)", "y": loss_label(runs)}
        panels = facets(
            canvas, titles, columns(len(titles), 2.4), x=labels["x"], y=labels["y"], share_y=True
        )
        for panel, (names, made) in zip(panels, forecasts, strict=True):
            ladder = matching(best, {part: name for part, name in names.items() if part != SIZE})
            for own, rows in by_line(ladder):
                panel.plot(
                    _flops(rows), rows["loss_mean"], linewidth=0.8, **palette.shaded(own).line
                )
            look, tested = palette.look(names), matching(tests, names | {"of": "loss"})
            panel.plot(_flops(tested), tested["predicted"], ls="", color=look.colour, **HELD_OUT)
            draw_intervals(panel, _flops(made), made["loss_low"], made["loss_high"], look)
            panel.plot(_flops(made), made["loss"], color=look.colour, **FORECAST)
            log_axis(panel, [*_flops(ladder), *_flops(made)])
        legend(canvas, [*palette.entries(), *palette.shade_entries()], "upper")
        key = [symbol("measured", marker="o"), symbol("back-test", **HELD_OUT)]
        legend(canvas, [*key, symbol("forecast", **FORECAST), interval_entry()])
