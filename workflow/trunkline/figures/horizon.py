"""Best loss against tokens, the distance from each fit, and the gap between methods."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullLocator

from trunkline.analysis.fit import Array
from trunkline.analysis.scaling import Scaling, scalings
from trunkline.figures.style import GREY, RED, figure, method_colour

UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))


def draw_horizon(runs: pd.DataFrame, best: pd.DataFrame, stem: Path) -> None:
    methods = scalings(runs, best)
    drawn = [scaling for scaling in methods if len(scaling.tokens)]
    side = ["residual"] * any(s.fit for s in methods) + ["gap"] * (len(drawn) > 1)
    with figure(stem, 3.3 if len(side) < 2 else 4.0, runs) as canvas:
        rows = [["loss", name] for name in side] or [["loss"]]
        axes = canvas.subplot_mosaic(rows, width_ratios=[1.35, 1][: len(rows[0])])  # type: ignore[arg-type]
        for scaling in methods:
            _draw_method(axes["loss"], scaling, residual=False)
            if scaling.fit:
                _draw_method(axes["residual"], scaling, residual=True)
        axes["loss"].set_ylabel("Best validation loss (nats per token)")
        axes["loss"].legend(loc="upper right")
        _mark_diverged(axes["loss"], runs)
        if "residual" in axes:
            axes["residual"].set_ylabel("Distance from the fit (nats)")
        if "gap" in axes:
            _draw_gaps(axes["gap"], drawn)
        for axis in axes.values():
            _token_axis(axis, np.unique(runs["tokens"].to_numpy(float)))
        canvas.legend(handles=_key(methods), loc="outside lower center", ncols=5)


def _tokens_label(tokens: float, _: object = None) -> str:
    scale, unit = next((pair for pair in UNITS if tokens >= pair[0]), UNITS[-1])
    return f"{tokens / scale:.{1 if tokens / scale < 9.95 else 0}f}{unit}"


def _token_axis(axis: Axes, tokens: Array) -> None:
    axis.set_xscale("log")
    axis.set_xlim(tokens[0] / 1.2, tokens[-1] * 1.2)
    # Label the horizons themselves, from the longest down, as far as the labels have room.
    room, ticks = (tokens[-1] / tokens[0] * 1.44) ** 0.15, [tokens[-1]]
    for value in tokens[::-1]:
        if ticks[-1] / value >= room:
            ticks.append(value)
    axis.set_xticks(ticks)
    axis.xaxis.set_minor_locator(NullLocator())
    axis.xaxis.set_major_formatter(FuncFormatter(_tokens_label))
    axis.set_xlabel("Training tokens, D")


def _label(scaling: Scaling) -> str:
    if not scaling.fit:
        return f"{scaling.method}: no fit"
    curve, (low, high) = scaling.fit.curve, scaling.fit.alpha_interval()
    interval = "" if np.isnan(low) else f" [{low:.2f}, {high:.2f}]".replace("inf", "∞")
    bound = ", at a bound" if scaling.fit.at_bound else ""
    return f"{scaling.method}: E = {curve.E:.3f}, α = {curve.alpha:.2f}{interval}{bound}"  # noqa: RUF001


def _draw_points(axis: Axes, tokens: Array, by_seed: Array, colour: str, label: str) -> None:
    axis.plot(tokens, by_seed, ".", color=colour, alpha=0.45, markersize=4, markeredgewidth=0)
    mean = by_seed.mean(1) if by_seed.size else []
    axis.plot(tokens, mean, "o", color=colour, markersize=3.5, label=label)


def _draw_method(axis: Axes, scaling: Scaling, residual: bool) -> None:
    colour, fit, tokens = method_colour(scaling.method), scaling.fit, scaling.tokens

    def base(at: Array) -> Array:
        return fit.curve(at) if fit and residual else np.zeros_like(at)

    if fit:
        grid = np.geomspace(tokens[0], tokens[-1], 80)
        low, high = fit.band(grid) - base(grid)
        axis.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
        axis.plot(grid, fit.curve(grid) - base(grid), color=colour)
    if scaling.without_longest:
        predicted = scaling.without_longest.curve(tokens[-1:]) - base(tokens[-1:])
        axis.plot(tokens[-1:], predicted, "D", color=colour, markerfacecolor="none", markersize=6)
    if len(tokens):
        _draw_points(axis, tokens, scaling.losses - base(tokens)[:, None], colour, _label(scaling))
    else:
        axis.plot([], [], "o", color=colour, label=f"{scaling.method}: no winner")


def _draw_gaps(axis: Axes, methods: list[Scaling]) -> None:
    first, *others = methods
    axis.axhline(0, color=GREY, linewidth=0.6)
    for other in others:
        # Paired by seed, at the horizons that both methods reached.
        gaps = (other.by_seed - first.by_seed).dropna(how="all").dropna(axis=1)
        if gaps.size:
            tokens, colour = gaps.index.to_numpy(float), method_colour(other.method)
            axis.plot(tokens, gaps.mean(axis=1), color=colour)
            _draw_points(axis, tokens, gaps.to_numpy(float), colour, other.method)
    subject = others[0].method if len(others) == 1 else "Loss"
    axis.set_ylabel(f"{subject} minus {first.method} (nats)")


def _mark_diverged(axis: Axes, runs: pd.DataFrame) -> None:
    counts = runs.loc[runs["status"] == "diverged", "tokens"].value_counts()
    if len(counts):
        axis.set_title("Diverged runs at each horizon", color=RED, pad=12)
    for tokens, count in zip(counts.index, counts, strict=True):
        place = axis.get_xaxis_transform()
        axis.text(tokens, 1.01, f"✕{count}", transform=place, ha="center", va="bottom", color=RED)


def _key(methods: list[Scaling]) -> list[Line2D | Patch]:
    key: list[Line2D | Patch] = [
        Line2D([], [], color=GREY, marker=".", linestyle="", markersize=3, label="one seed"),
        Line2D([], [], color=GREY, marker="o", linestyle="", markersize=3.5, label="mean"),
    ]
    if any(scaling.fit for scaling in methods):
        key.append(Line2D([], [], color=GREY, label="fit of E + A / D^α"))  # noqa: RUF001
    if any(scaling.fit and scaling.fit.degrees_of_freedom for scaling in methods):
        key.append(Patch(color=GREY, alpha=0.25, linewidth=0, label="95% band"))
    if any(scaling.without_longest for scaling in methods):
        label = "predicted from the shorter horizons"
        key.append(Line2D([], [], color=GREY, marker="D", fillstyle="none", ls="", label=label))
    return key
