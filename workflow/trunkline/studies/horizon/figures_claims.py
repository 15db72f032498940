"""The figures of a paper's claims: the token speed-up against scale, and IsoFLOP curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from trunkline.report.axes import (
    flops_words,
    legend,
    legend_height,
    log_axis,
    short_count,
    token_axis,
)
from trunkline.report.style import GREY, Look, figure, looks, shorten
from trunkline.stats import isoflop
from trunkline.studies.horizon.analysis.comparison import against_the_baseline
from trunkline.studies.horizon.analysis.isoflop import IsoFlop, isoflops
from trunkline.studies.horizon.columns import by_line, line_label, matching, ranked, unit_in
from trunkline.studies.horizon.figures_sizes import COLOURS
from trunkline.studies.horizon.fit_words import interval
from trunkline.tables.folder import TableFolder

# Lines stand this far apart on the axis of tokens, so that their intervals do not hide each other.
DODGE = 1.02


def _symbol(label: str, **look: object) -> Line2D:
    return Line2D([], [], label=label, **{"color": GREY, "linestyle": ""} | look)  # type: ignore[arg-type]


def _draw_speedups(axis: Axes, rows: pd.DataFrame, look: Look, shift: float) -> None:
    tokens = rows["tokens_a"] * DODGE**shift
    ends = rows[["token_speedup_low", "token_speedup_high"]].to_numpy(float).T
    axis.vlines(tokens, *ends, color=look.colour, linewidth=3, alpha=0.3)
    axis.plot(tokens, rows["token_speedup"], **look.line)
    loose = rows["token_speedup_low"].isna()
    axis.plot(tokens[loose], rows.loc[loose, "token_speedup"], mfc="white", **look.points)


def speedup_figure(tables: TableFolder, stem: Path) -> None:
    runs, pooled = tables("horizon_runs"), tables("horizon_speedup")
    rows = against_the_baseline(runs, tables("horizon_comparison"))
    rows = rows[rows["a"] == rows.groupby("b")["a"].transform("first")]
    rows = rows.dropna(subset="token_speedup")
    lines = [names for names, _ in by_line(runs)]
    styles = dict(zip(map(line_label, lines), looks(lines), strict=True))
    pairs = list(rows.groupby(["a", "b"], sort=False))
    labels = []
    for (a, b), _ in pairs:
        over_all = matching(pooled, {"a": a, "b": b}).to_dict("records")
        words = [
            f": {r['token_speedup']:.2f}{interval(r, 'token_speedup', '.2f')}" for r in over_all
        ]
        labels.append(f"{shorten(str(b), 28)} over {shorten(str(a), 28)}{''.join(words)}")
    with figure(stem, 3 + legend_height(labels or [""]), runs) as canvas:
        if not pairs:
            canvas.suptitle("No line's losses reach another's, so there is no speed-up to show.")
            return
        axis, named = canvas.subplots(), []
        axis.axhline(1, color=GREY, linewidth=0.6)
        for number, (((_, b), pair), label) in enumerate(zip(pairs, labels, strict=True)):
            _draw_speedups(axis, pair, styles[str(b)], number - (len(pairs) - 1) / 2)
            named.append(Line2D([], [], label=label, **styles[str(b)].line))
        token_axis(axis, rows["tokens_a"])
        axis.set_xlabel("Training tokens of the baseline")
        axis.set_ylabel("Token speed-up (times fewer tokens)")
        legend(canvas, named, "upper")
        band = _symbol("95% interval over seeds", linestyle="-", linewidth=3, alpha=0.4)
        legend(canvas, [band, _symbol("no interval", marker="o", ms=3.5, mfc="white")])


def _draw_profiles(by_size: Axes, by_compute: Axes, line: IsoFlop) -> None:
    shades = COLOURS(np.linspace(0, 1, len(line.profiles)))
    for (flops, params, losses), colour in zip(line.profiles, shades, strict=True):
        mean = losses.mean(axis=1)
        best = isoflop.minimum(params, mean)
        by_size.plot(params, losses, ".", color=colour, alpha=0.4, ms=3, mew=0)
        by_size.plot(params, mean, "o", color=colour, ms=3)
        by_size.plot(*isoflop.curve(params, mean), color=colour, linewidth=0.8)
        star = {"color": colour, "ms": 8, "mec": "black", "mew": 0.4}
        fill = "white" if best.edge else colour
        by_size.plot(best.params, best.loss, "*", mfc=fill, **star)
        by_compute.plot(flops, best.params, "*", mfc=fill, **star)
    budgets = np.array([profile.flops for profile in line.profiles])
    by_compute.plot(
        budgets, line.fit.scale * budgets**line.fit.exponent, "--", color="black", lw=0.8
    )
    log_axis(by_size, (size for profile in line.profiles for size in profile.params), 6)
    by_size.xaxis.set_major_formatter(short_count)
    by_size.set_xlabel("Parameters, N")
    log_axis(by_compute, budgets, 5)
    by_compute.xaxis.set_major_formatter(flops_words)
    by_compute.set_xlabel("Compute, C (FLOPs)")
    by_compute.set_yscale("log")
    low, high = by_compute.get_ylim()
    by_compute.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    by_compute.yaxis.set_minor_locator(NullLocator())
    by_compute.yaxis.set_major_formatter(short_count)
    by_compute.set_ylabel("Best size (parameters)")


def draw_isoflop(
    lines: Sequence[IsoFlop], stem: Path, unit: str = "nats", table: pd.DataFrame | None = None
) -> None:
    with figure(stem, 0.4 + 2.7 * max(1, len(lines)), table) as canvas:
        if not lines:
            canvas.suptitle("No line has winners with more than one model size.")
            return
        parts = canvas.subfigures(len(lines), 1, squeeze=False)[:, 0]
        for part, line in zip(parts, lines, strict=True):
            by_size, by_compute = part.subplots(1, 2)
            _draw_profiles(by_size, by_compute, line)
            by_size.set_ylabel(f"Loss ({unit})")
            fit = line.fit._asdict()
            law = f"N grows as C^{fit['exponent']:.3f}{interval(fit, 'exponent')}"
            found = "no exponent" if np.isnan(fit["exponent"]) else law
            part.suptitle(f"{shorten(line.label)}: {found}", fontsize=8)
        key = [
            _symbol("mean over seeds, in a shade for each budget", marker="o", ms=3),
            _symbol("best size", marker="*", ms=8),
            _symbol("at an edge, left out", marker="*", ms=8, mfc="white"),
            _symbol("fit", linestyle="--", color="black", linewidth=0.8),
        ]
        legend(canvas, key)


def isoflop_figure(tables: TableFolder, stem: Path) -> None:
    runs = ranked(tables("horizon_runs"))
    draw_isoflop(isoflops(runs, tables("horizon_best")), stem, unit_in(runs), runs)
