"""Memory and time ratios and the loss gap, for each variant."""

import math
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from trunkline.analysis.summary import variant_trouble
from trunkline.figures.style import BLUE, GREY, RED, figure, wrap

RATIOS = {"peak_ratio": "Peak memory, b / a", "time_ratio": "Time per step, b / a"}
GAPS = ["max_loss_gap", "median_loss_gap"]


def draw_variants(table: pd.DataFrame, stem: Path) -> None:
    table = table.assign(trouble=[variant_trouble(pair) for pair in table.to_dict("records")])
    pairs = table[table[[*RATIOS, *GAPS]].notna().any(axis=1) | (table["trouble"] != "")]
    names = list(pairs["variant"].unique())
    pairs = pairs.assign(row=pairs["variant"].map(names.index))
    with figure(stem, 1.35 + 0.28 * len(names), table) as canvas:
        *ratio_axes, gap_axis = canvas.subplots(1, 3, sharey=True)
        for axis, (column, label) in zip(ratio_axes, RATIOS.items(), strict=True):
            _draw_ratios(axis, pairs, column)
            axis.set_xlabel(label)
        _draw_gaps(gap_axis, pairs)
        ratio_axes[0].set_yticks(range(len(names)), [wrap(name) for name in names])
        ratio_axes[0].set_ylim(len(names) - 0.5, -0.5)
        title = f"a: {wrap(table['arm_a'].iloc[0], 50)}      b: {wrap(table['arm_b'].iloc[0], 50)}"
        if silent := len(table) - len(pairs):
            title += f"\n{silent} more pairs ran to their end, with no published figures"
        canvas.suptitle(title, fontsize=8)
        if gap_axis.get_legend_handles_labels()[0]:
            canvas.legend(loc="outside lower right", ncols=2)


def _draw_ratios(axis: Axes, pairs: pd.DataFrame, column: str) -> None:
    """A bar for each variant's mean, and a dot for each of several seeds."""
    known = pairs.dropna(subset=column)
    means = known.groupby("row")[column].agg(["mean", "max"])
    axis.barh(means.index, means["mean"], height=0.55, color=BLUE, alpha=0.55)
    repeated = known[known.duplicated("row", keep=False)]
    axis.plot(repeated[column], repeated["row"], ".", color="black", markersize=3)
    axis.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    axis.set_xlim(0, 1.25 * max([1.0, *known[column]]))
    axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    box = {"color": "white", "pad": 0.5}
    for row, mean, most in means.itertuples():
        axis.annotate(
            f"{mean:.2f}", (most, row), (3, 0), textcoords="offset points", va="center", bbox=box
        )


def _draw_gaps(axis: Axes, pairs: pd.DataFrame) -> None:
    positive = [gap for gap in pairs[GAPS].to_numpy(float).flatten() if gap > 0]
    # A logarithmic axis has no zero, so equal losses stand at a tick of their own.
    lowest = math.floor(math.log10(min(positive, default=1e-7)))
    highest = math.ceil(math.log10(max(positive, default=1e-6)) + 1e-9)
    powers = range(highest, lowest - 1, -math.ceil((highest - lowest + 1) / 4))
    ticks = {10.0**power: f"1e{power}" for power in powers}
    zero = 10.0 ** (lowest - max(1, (highest - lowest) / 3))
    if (pairs[GAPS] == 0).any(axis=None):
        ticks[zero] = "0"
    for column, fill, label in zip(
        GAPS, (BLUE, "white"), ("largest gap", "median gap"), strict=True
    ):
        if pairs[column].notna().any():
            gaps = pairs[column].clip(lower=zero)
            size = 6 if fill == BLUE else 4
            axis.plot(gaps, pairs["row"], "o", color=BLUE, mfc=fill, markersize=size, label=label)
    axis.set_xscale("log")
    axis.set_xticks(list(ticks), list(ticks.values()))
    axis.xaxis.set_minor_locator(NullLocator())
    axis.set_xlim(min(10.0**lowest, *ticks) / 1.5, 10.0**highest * 1.5)
    axis.set_xlabel("Loss gap over steps (nats)")
    for row, own in pairs.groupby("row"):
        troubles = sorted(set(own["trouble"]) - {""})
        verdict = "differs" if (own["verdict"] == "differs").any() else ""
        note = "\n".join(part for part in [verdict, *troubles] if part).replace("; ", "\n")
        agrees = (own["verdict"] == "agrees").all()
        axis.text(
            1.03,
            float(str(row)),
            "agrees" if agrees else note,
            transform=axis.get_yaxis_transform(),
            va="center",
            color="black" if agrees else RED,
            fontsize=7,
        )
