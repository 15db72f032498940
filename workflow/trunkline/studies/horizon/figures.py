"""Best loss against tokens, the distance from each fit, and the gap between lines."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trunkline.report.axes import flops_words, legend, legend_height, token_axis
from trunkline.report.style import GREY, RED, Look, figure, looks, shorten, wrap
from trunkline.stats.fit import Array
from trunkline.stats.intervals import mean_with_interval
from trunkline.studies.horizon.analysis.comparison import compared_pairs, paired_gaps
from trunkline.studies.horizon.analysis.scaling import Scaling, scalings
from trunkline.studies.horizon.analysis.winners import judging_runs, winning_runs
from trunkline.studies.horizon.columns import (
    lacks_a_shared_measure,
    matching,
    measure_in,
    ranked,
    unit_in,
)
from trunkline.tables.csvfile import MARK
from trunkline.tables.folder import TableFolder


def horizon_figure(tables: TableFolder, stem: Path) -> None:
    runs = ranked(tables("horizon_runs"))
    # Outside runs have no score on the study's evaluations.
    shows_imported = "imported" in runs and "measure" not in runs
    imported = tables.imported("horizon_runs") if shows_imported else None
    draw_horizon(runs, tables("horizon_best"), stem, imported)


def draw_horizon(
    runs: pd.DataFrame, best: pd.DataFrame, stem: Path, imported: pd.DataFrame | None = None
) -> None:
    lines = scalings(runs, best)
    outside = runs.iloc[:0] if imported is None else imported.dropna(subset="loss")
    labels = [*map(_label, lines), *outside["method"].unique()]
    # Models meet at equal horizons, which are not equal tokens.
    pairs = [
        (a, b) for a, b in compared_pairs(lines) if a.names.get("model") == b.names.get("model")
    ]
    pairs = [(a, b) for a, b in pairs if a is _first_rival(b, pairs) and len(b.tokens)]
    side = []
    if any(line.fit for line in lines):
        side.append("residual")
    if pairs:
        side.append("gap")
    height = (3.2 if len(side) < 2 else 3.9) + legend_height(labels)
    with figure(stem, height, runs) as canvas:
        rows = [["loss", name] for name in side] or [["loss"]]
        axes = canvas.subplot_mosaic(rows, width_ratios=[1.35, 1][: len(rows[0])])  # type: ignore[arg-type]
        styles = _draw_lines(
            axes, lines, runs["tokens"].tolist(), more=_draw_imported(axes["loss"], outside)
        )
        token_axis(axes["loss"], [*runs["tokens"], *outside["tokens"]])
        _mark_diverged(axes["loss"], runs)
        _label_losses(axes, runs)
        if pairs:
            _draw_gaps(axes["gap"], pairs, judging_runs(winning_runs(runs, best)), styles)


def _label_losses(axes: dict[str, Axes], runs: pd.DataFrame) -> None:
    """Say what the losses are, where they are not the validation loss on one corpus."""
    measure = measure_in(runs)
    if lacks_a_shared_measure(runs):
        axes["loss"].set_ylabel(
            "Best loss on each line's own data (nats per token),\nwhich cannot rank the lines"
        )
    if measure:
        axes["loss"].set_ylabel(f"Best loss on {shorten(measure.evaluation, 18)} ({measure.unit})")
    if measure and "residual" in axes:
        axes["residual"].set_ylabel(f"Distance from the fit\n({measure.unit})")


def draw_fits(
    lines: Sequence[Scaling], budget: float | None, stem: Path, in_flops: bool = False
) -> None:
    """Draw the fits of anyone's table, with a prediction at `budget`."""
    tokens = [value for line in lines for value in line.tokens]
    with figure(stem, 3.2 + legend_height(list(map(_label, lines)))) as canvas:
        names = ["loss", "residual"] if any(line.fit for line in lines) else ["loss"]
        axes = canvas.subplot_mosaic([names], width_ratios=[1.35, 1][: len(names)])  # type: ignore[list-item]
        _draw_lines(axes, lines, tokens, budget)
        axes["loss"].set_ylabel("Loss")
        if in_flops:
            for axis in axes.values():
                axis.xaxis.set_major_formatter(flops_words)
                axis.set_xlabel("Compute, D (FLOPs)")


def _draw_imported(axis: Axes, runs: pd.DataFrame) -> list[Artist]:
    """Draw each outside line's lowest losses in grey, and return their legend entries."""
    key: list[Artist] = []
    for number, (name, rows) in enumerate(runs.groupby("method", sort=False)):
        label = shorten(str(name).removesuffix(MARK)) + MARK + ": lowest run"
        look: dict[str, Any] = Look(GREY, number).line | {
            "ls": ":",
            "mfc": "white",
            "markersize": 5,
        }
        del look["linestyle"]
        key += axis.plot(rows.groupby("tokens")["loss"].min(), label=label, **look)
    return key


def _first_rival(line: Scaling, pairs: list[tuple[Scaling, Scaling]]) -> Scaling:
    """The first line that this one is compared with, or the baseline if that is among them."""
    return max((a for a, b in pairs if b is line), key=lambda rival: rival.is_baseline)


def _draw_lines(
    axes: dict[str, Axes],
    lines: Sequence[Scaling],
    tokens: list[float],
    budget: float | None = None,
    more: Sequence[Artist] = (),
) -> dict[Scaling, Look]:
    styles = dict(zip(lines, looks([line.names for line in lines]), strict=True))
    for line, look in styles.items():
        _draw_line(axes["loss"], line, look, residual=False, budget=budget)
        if line.fit:
            _draw_line(axes["residual"], line, look, residual=True)
    for name, axis in axes.items():
        token_axis(axis, [*tokens, budget] if budget and name == "loss" else tokens)
    axes["loss"].set_ylabel("Best validation loss (nats per token)")
    if "residual" in axes:
        axes["residual"].set_ylabel("Distance from\nthe fit (nats)")
    canvas = axes["loss"].figure
    named = [Line2D([], [], label=_label(line), **look.line) for line, look in styles.items()]
    legend(canvas, [*named, *more], "upper")
    legend(canvas, _key(lines, budget))
    return styles


def _label(line: Scaling) -> str:
    name = shorten(line.label)
    if not line.fit:
        return f"{name}: no {'fit' if len(line.tokens) else 'winner'}"
    curve, (low, high) = line.fit.curve, line.fit.alpha_interval()
    interval = "" if np.isnan(low) else f" [{low:.2f}, {high:.2f}]".replace("inf", "∞")
    bound = ", at a bound" if line.fit.at_bound else ""
    return f"{name}: E = {curve.E:.3f}, α = {curve.alpha:.2f}{interval}{bound}"  # noqa: RUF001


def _draw_points(axis: Axes, tokens: Array, by_seed: Array, look: Look) -> None:
    axis.plot(tokens, by_seed, ".", color=look.colour, alpha=0.45, markersize=4, markeredgewidth=0)
    axis.plot(tokens, np.nanmean(by_seed, 1), **look.points)


def _draw_line(
    axis: Axes, line: Scaling, look: Look, residual: bool, budget: float | None = None
) -> None:
    colour, fit, tokens = look.colour, line.fit, line.tokens

    def base(at: Array) -> Array:
        return fit.curve(at) if fit and residual else np.zeros_like(at)

    if fit:
        ends = [tokens[0], tokens[-1], budget or tokens[0]]
        grid = np.geomspace(min(ends), max(ends), 80)
        low, high = fit.band(grid) - base(grid)
        frame = axis.dataLim.frozen()
        axis.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
        if not (residual or budget):
            # A vague fit's band would flatten the curves. The other panel shows all of it.
            axis.dataLim.set(frame)
        axis.plot(grid, fit.curve(grid) - base(grid), color=colour, linestyle=look.dashes)
    if fit and budget:
        axis.plot(budget, fit.curve(np.array(budget)), "*", color=colour, markersize=8)
    if line.without_longest:
        predicted = line.without_longest.curve(tokens[-1:]) - base(tokens[-1:])
        axis.plot(tokens[-1:], predicted, "D", color=colour, markerfacecolor="none", markersize=6)
    if len(tokens):
        _draw_points(axis, tokens, line.by_seed.to_numpy(float) - base(tokens)[:, None], look)


def _draw_gaps(
    axis: Axes, pairs: list[tuple[Scaling, Scaling]], won: pd.DataFrame, styles: dict[Scaling, Look]
) -> None:
    """Draw the gap between each two lines, paired by seed, with its 95% interval."""
    axis.axhline(0, color=GREY, linewidth=0.6)
    for a, b in pairs:
        gaps = paired_gaps(won, a, b)
        if gaps.empty:
            continue
        budgets = matching(won, b.names).groupby("horizon")["tokens"].first()
        tokens, look = budgets[gaps.index].to_numpy(float), styles[b]
        mean, low, high = np.array(
            [mean_with_interval(row.dropna()) for _, row in gaps.iterrows()]
        ).T
        axis.plot(tokens, mean, color=look.colour, linestyle=look.dashes)
        axis.vlines(tokens, low, high, color=look.colour, linewidth=3, alpha=0.25)
        _draw_points(axis, tokens, gaps.to_numpy(float), look)

    def apart(line: Scaling, other: Scaling) -> str:
        return next(name for kind, name in line.names.items() if name != other.names[kind])

    subjects = {apart(b, a) for a, b in pairs}
    bases = {apart(a, b) for a, b in pairs}
    subject = shorten(subjects.pop(), 14) if len(subjects) == 1 else "Loss"
    base = shorten(bases.pop(), 14) if len(bases) == 1 else "its first rival's"
    second_line = wrap(f"{base} ({unit_in(won)})", 24)
    axis.set_ylabel(f"{subject} minus\n{second_line}")


def _mark_diverged(axis: Axes, runs: pd.DataFrame) -> None:
    counts = runs.loc[runs["status"] == "diverged", "tokens"].value_counts()
    if len(counts):
        axis.set_title("Diverged runs at each horizon", color=RED, pad=12)
    for tokens, count in zip(counts.index, counts, strict=True):
        place = axis.get_xaxis_transform()
        axis.text(tokens, 1.01, f"✕{count}", transform=place, ha="center", va="bottom", color=RED)


def _key(lines: Sequence[Scaling], budget: float | None) -> list[Artist]:
    key: list[Artist] = [
        Line2D([], [], color=GREY, marker=".", linestyle="", markersize=3, label="one seed"),
        Line2D([], [], color=GREY, marker="o", linestyle="", markersize=3.5, label="mean"),
    ]
    if any(line.fit for line in lines):
        key.append(Line2D([], [], color=GREY, label="fit of E + A / D^α"))  # noqa: RUF001
    if any(line.fit and np.isfinite(line.fit.band(line.tokens[:1])).all() for line in lines):
        key.append(Patch(color=GREY, alpha=0.25, linewidth=0, label="95% interval"))
    if any(line.without_longest for line in lines):
        label = "predicted when held out"
        key.append(Line2D([], [], color=GREY, marker="D", fillstyle="none", ls="", label=label))
    if budget:
        key.append(Line2D([], [], color=GREY, marker="*", ls="", markersize=8, label="prediction"))
    return key
