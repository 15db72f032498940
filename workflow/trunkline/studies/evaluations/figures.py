"""Each evaluation against tokens, and beside it the gaps between lines."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from trunkline.report.axes import legend, legend_height, token_axis
from trunkline.report.style import GREY, Look, figure, looks, shorten, wrap
from trunkline.studies.evaluations.shown import (
    against_first_rivals,
    of_metric,
    short_names,
    shown_metrics,
)
from trunkline.tables.folder import TableFolder

LABELS = {
    "bits_per_byte": "Bits per byte",
    "loss": "Loss (nats per token)",
    "acc": "Accuracy",
    "acc_norm": "Accuracy, by length",
}
ROW_INCHES = 1.55
# Lines stand this far apart on the axis of tokens, so that their intervals do not hide each other.
DODGE = 1.025


def _dodged(
    tokens: "pd.Series[float]", line: str, styles: Mapping[str, Look]
) -> "pd.Series[float]":
    place = list(styles).index(line) - (len(styles) - 1) / 2
    return tokens * DODGE ** (place * min(1, 5 / len(styles)))


def _draw_interval(axis: Axes, x: "pd.Series[float]", ends: pd.DataFrame, look: Look) -> None:
    low, high = ends.to_numpy(float).T
    axis.vlines(x, low, high, color=look.colour, linewidth=2.5, alpha=0.3)


def _draw_levels(
    axis: Axes, best: pd.DataFrame, seeds: pd.DataFrame, styles: Mapping[str, Look]
) -> None:
    chance = best["chance"].max()
    for line, rows in best.groupby("line", sort=False):
        look, runs = styles[str(line)], seeds[seeds["line"] == line]
        x, seed_x = rows["tokens"], runs["tokens"]
        if not x.any():
            # A base model has no tokens of this study.
            axis.axhline(rows["mean"].iloc[0], color=look.colour, linestyle=look.dashes)
            continue
        # Other metrics differ so much from item to item that only their gaps have a telling one.
        if not np.isnan(chance):
            x, seed_x = _dodged(x, str(line), styles), _dodged(seed_x, str(line), styles)
            _draw_interval(axis, x, rows[["low", "high"]], look)
        axis.plot(seed_x, runs["value"], ".", color=look.colour, alpha=0.45, ms=4, mew=0)
        axis.plot(x, rows["mean"], **look.line)
    if not np.isnan(chance):
        axis.axhline(chance, color="black", linewidth=0.8, linestyle=":")


def _draw_gaps(
    axis: Axes, gaps: pd.DataFrame, styles: Mapping[str, Look], names: Mapping[str, str]
) -> None:
    axis.axhline(0, color=GREY, linewidth=0.6)
    for line, rows in gaps.groupby("b", sort=False):
        look, x = styles[str(line)], _dodged(rows["tokens"], str(line), styles)
        _draw_interval(axis, x, rows[["gap_low", "gap_high"]], look)
        axis.plot(x, rows["gap"], **look.line)
    rivals = gaps["a"].unique()
    base = shorten(names[rivals[0]], 18) if len(rivals) == 1 else "its first rival"
    axis.set_ylabel(wrap(f"Gap to {base}", 20))


def _key(best: pd.DataFrame, gaps: pd.DataFrame) -> list[Artist]:
    key: list[Artist] = [
        Line2D([], [], color=GREY, marker=".", linestyle="", markersize=3, label="one seed"),
        Line2D([], [], color=GREY, marker="o", linestyle="", markersize=3.5, label="mean"),
    ]
    has_chance = best["chance"].notna().any()
    if has_chance or gaps["gap_low"].notna().any():
        label = "95% interval, over seeds and items"
        key.append(Line2D([], [], color=GREY, linewidth=2.5, alpha=0.4, label=label))
    if has_chance:
        key.append(Line2D([], [], color="black", linewidth=0.8, linestyle=":", label="chance"))
    return key


def evaluations_figure(tables: TableFolder, stem: Path) -> None:
    best, seeds, gaps = (tables(f"evaluations_{name}") for name in ("best", "seeds", "gaps"))
    if best.empty:
        with figure(stem, 1) as canvas:
            canvas.suptitle("No winner has been scored.")
        return
    lines, names, shown = best.drop_duplicates("line"), short_names(best), shown_metrics(best)
    styles = dict(zip(lines["line"], looks([{"method": m} for m in lines["method"]]), strict=True))
    labels = {line: shorten(name) for line, name in names.items()}
    height = 0.9 + ROW_INCHES * len(shown) + legend_height(list(labels.values()))
    with figure(stem, height, best) as canvas:
        grid = canvas.subplots(len(shown), 2 if len(gaps) else 1, squeeze=False)
        for axes, (evaluation, metric) in zip(grid, shown, strict=True):
            rows, runs, apart = (of_metric(t, evaluation, metric) for t in (best, seeds, gaps))
            _draw_levels(axes[0], rows, runs, styles)
            axes[0].set_ylabel(LABELS.get(metric) or wrap(metric, 20))
            if len(apart):
                _draw_gaps(axes[1], against_first_rivals(apart), styles, names)
            for axis in axes:
                axis.set_title(shorten(evaluation), loc="left")
                token_axis(
                    axis, best.loc[best["tokens"] > 0, "tokens"] if best["tokens"].any() else [1]
                )
                axis.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            if len(gaps) and not len(apart):
                axes[1].set_visible(False)
        for axis in grid[:-1].flat:
            axis.set_xlabel("")
        named = [Line2D([], [], label=labels[line], **look.line) for line, look in styles.items()]
        legend(canvas, named, "upper")
        legend(canvas, _key(best, gaps))
