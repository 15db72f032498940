"""Loss against tokens for each model size, and against compute with the best split's frontier."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from trunkline.report.axes import legend, log_axis, short_count, token_axis
from trunkline.report.style import GREY, figure, shorten
from trunkline.studies.horizon.analysis.sizes import Sizes, sizes
from trunkline.studies.horizon.fit_words import interval
from trunkline.tables.folder import TableFolder

# Its yellow end is too pale on white.
COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0, 0.9, 128)))


def sizes_figure(tables: TableFolder, stem: Path) -> None:
    draw_sizes(sizes(tables("horizon_best")), stem, tables("horizon_runs"))


def draw_sizes(lines: Sequence[Sizes], stem: Path, table: pd.DataFrame | None = None) -> None:
    with figure(stem, 0.4 + 2.7 * max(1, len(lines)), table) as canvas:
        if not lines:
            canvas.suptitle("No method has winners with more than one model size.")
            return
        for part, line in zip(
            canvas.subfigures(len(lines), 1, squeeze=False)[:, 0], lines, strict=True
        ):
            by_tokens, by_compute = axes = part.subplots(1, 2, sharey=True)
            shade = ScalarMappable(LogNorm(line.params.min(), line.params.max()), COLOURS)
            _draw_sizes(by_tokens, by_compute, line, shade)
            ticks = np.geomspace(line.params.min(), line.params.max(), 4)
            bar = part.colorbar(shade, ax=axes, label="Parameters, N", pad=0.02)
            bar.set_ticks(list(ticks), labels=list(map(short_count, ticks)))
            bar.ax.yaxis.set_minor_locator(NullLocator())
            part.suptitle(_title(line), fontsize=8)
        key = [
            Line2D([], [], color=GREY, marker="o", ms=3.5, ls="", label="measured"),
            Line2D([], [], color=GREY, label="fit of E + A / N^α + B / D^β"),  # noqa: RUF001
            Line2D([], [], color="black", ls="--", label="best split of the compute"),
            Line2D(
                [],
                [],
                color="black",
                marker="D",
                mfc="none",
                ls="",
                label="predicted when held out",
            ),
        ]
        legend(canvas, key)


def _title(line: Sizes) -> str:
    if not line.fit:
        return f"{shorten(line.label)}: no fit"
    row = line.row()
    alpha, beta = (f"{row[name]:.2f}{interval(row, name, '.2f')}" for name in ("alpha", "beta"))
    bound = ", at a bound" if line.fit.at_bound else ""
    return f"{shorten(line.label)}: E = {row['E']:.3f}, α = {alpha}, β = {beta}{bound}"  # noqa: RUF001


def _draw_sizes(by_tokens: Axes, by_compute: Axes, line: Sizes, shade: ScalarMappable) -> None:
    for params in np.unique(line.params):
        at_size, colour = line.params == params, shade.to_rgba(params)
        by_tokens.plot(
            line.tokens[at_size], line.losses[at_size], "o", color=colour, markersize=3.5
        )
        by_compute.plot(
            line.flops[at_size], line.losses[at_size], "o", color=colour, markersize=3.5
        )
        if line.fit:
            grid = np.geomspace(
                line.tokens[at_size].min() / 1.1, line.tokens[at_size].max() * 1.1, 40
            )
            by_tokens.plot(grid, line.fit.surface(params, grid), color=colour, linewidth=0.8)
    if line.fit:
        surface, budgets = line.fit.surface, np.geomspace(line.flops.min(), line.flops.max(), 40)
        frontier = [surface(*surface.optimal(flops)) for flops in budgets]
        by_compute.plot(budgets, frontier, "--", color="black", linewidth=0.8)
        predicted = line.losses[line.costliest].mean() + line.holdout_error
        by_compute.plot(line.flops.max(), predicted, "D", color="black", mfc="none", ms=6)
    token_axis(by_tokens, line.tokens)
    by_tokens.set_ylabel(f"Loss ({'nats per token' if line.unit == 'nats' else line.unit})")
    log_axis(by_compute, line.flops, 5)
    by_compute.xaxis.set_major_formatter(lambda flops, _: f"{flops:.1e}".replace("+", ""))
    by_compute.set_xlabel("Compute, 6 N D (FLOPs)")
