"""Axes and legends that a sweep's figures share."""

import math
from collections.abc import Iterable, Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FuncFormatter, NullLocator

UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))
# The characters that fit across a figure, and those that a legend's symbol takes.
LEGEND_WIDTH, SYMBOL_WIDTH = 140, 9
LEGEND_ROW_INCHES = 0.15


def short_count(value: float, _: object = None) -> str:
    scale, unit = next((pair for pair in UNITS if value >= pair[0]), UNITS[-1])
    return f"{value / scale:.{1 if value / scale < 9.95 else 0}f}{unit}"


def flops_words(flops: float, _: object = None) -> str:
    return f"{flops:.2g}".replace("e+", "e")


def log_axis(axis: Axes, values: Iterable[float], labels: float) -> None:
    """Label the values themselves, from the largest down, as far as the labels have room."""
    ordered = sorted(set(values))
    least, most = ordered[0], ordered[-1]
    margin = max(1.2, (most / least) ** 0.06)
    axis.set_xscale("log")
    axis.set_xlim(least / margin, most * margin)
    room = (most / least * margin**2) ** (1 / labels)
    ticks = [most]
    for value in reversed(ordered):
        if ticks[-1] / value >= room:
            ticks.append(value)
    axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axis.xaxis.set_minor_locator(NullLocator())


def token_axis(axis: Axes, tokens: Iterable[float]) -> None:
    log_axis(axis, tokens, 6)
    axis.xaxis.set_major_formatter(FuncFormatter(short_count))
    axis.set_xlabel("Training tokens, D")


def _columns(labels: Sequence[str]) -> int:
    if sum(len(label) + SYMBOL_WIDTH for label in labels) <= LEGEND_WIDTH:
        return max(1, len(labels))
    return max(1, LEGEND_WIDTH // (max(map(len, labels)) + SYMBOL_WIDTH))


def legend_height(labels: Sequence[str]) -> float:
    return LEGEND_ROW_INCHES * math.ceil(len(labels) / _columns(labels))


def legend(canvas: Figure | SubFigure, handles: Sequence[Artist], side: str = "lower") -> None:
    """Put a legend outside the axes, in as many columns as fit."""
    # Passed by themselves, since matplotlib leaves out a handle's label that starts with "_".
    labels = [str(handle.get_label()) for handle in handles]
    canvas.legend(handles, labels, loc=f"outside {side} center", ncols=_columns(labels))  # type: ignore[call-overload]
