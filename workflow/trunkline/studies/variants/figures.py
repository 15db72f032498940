"""Memory and time ratios and the loss gap for each variant, and the longest rows that fit."""

import math
import textwrap
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator

from trunkline.report.prose import if_there
from trunkline.report.style import BLUE, GREY, ORANGE, RED, figure, wrap
from trunkline.stats.intervals import LEVEL
from trunkline.studies.variants.over_seeds import by_variant
from trunkline.studies.variants.words import longest_words, notes, trouble
from trunkline.tables.folder import TableFolder

RATIOS = {"peak_ratio": "Peak memory, b / a", "time_ratio": "Time per step, b / a"}
GAPS = ["max_loss_gap", "median_loss_gap"]
NOTE_WIDTH, NOTE_INCHES = 150, 0.11


def variants_figure(tables: TableFolder, stem: Path) -> None:
    draw_variants(tables("variants"), stem, if_there(tables, "variants_longest"))


def draw_variants(table: pd.DataFrame, stem: Path, longest: pd.DataFrame | None = None) -> None:
    table = table.assign(trouble=pd.Series(map(trouble, table.to_dict("records")), table.index))
    pairs = table[table[[*RATIOS, *GAPS]].notna().any(axis=1) | table["trouble"].map(bool)]
    footnotes = [
        line
        for number, note in enumerate(notes(pairs), 1)
        for line in textwrap.wrap(f"[{number}] {note}", NOTE_WIDTH)
    ]
    lines = max((len(_outcome(rows)) for _, rows in pairs.groupby("variant")), default=1)
    heights = [1.35 + max(0.28, 0.12 * lines) * pairs["variant"].nunique()]
    searches = pd.DataFrame() if longest is None else longest
    if len(searches):
        heights.append(0.55 + 0.2 * len(searches))
    if footnotes:
        heights.append(NOTE_INCHES * len(footnotes) + 0.05)
    with figure(stem, sum(heights), table) as canvas:
        parts = canvas.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
        _draw_pairs(parts[0], pairs)
        title = f"a: {wrap(table['arm_a'].iloc[0], 50)}      b: {wrap(table['arm_b'].iloc[0], 50)}"
        silent = len(table) - len(pairs)
        if silent:
            title += f"\n{silent} more pairs ran to their end, with no published figures"
        parts[0].suptitle(title, fontsize=8)
        if len(searches):
            _draw_longest(parts[1].subplots(), searches)
        if footnotes:
            parts[-1].text(0.01, 0.5, "\n".join(footnotes), fontsize=6, va="center")


def _draw_pairs(part: SubFigure, pairs: pd.DataFrame) -> None:
    names, together = list(pairs["variant"].unique()), by_variant(pairs)
    pairs = pairs.assign(row=pairs["variant"].map(names.index))
    repeated = bool(together["final_loss_gap_low"].notna().any())
    axes = part.subplots(1, 4 if repeated else 3, sharey=True)
    for axis, (column, label) in zip(axes, RATIOS.items(), strict=False):
        _draw_ratios(axis, pairs, together, column)
        axis.set_xlabel(label)
    if repeated:
        _draw_final_gaps(axes[2], pairs, together)
    _draw_gaps(axes[-1], pairs)
    marks = list(enumerate(notes(pairs).values(), 1))
    labels = [
        wrap(name) + "".join(f" [{n}]" for n, noted in marks if name in noted) for name in names
    ]
    axes[0].set_yticks(range(len(names)), labels)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    key = axes[-1].get_legend_handles_labels()[0]
    if repeated:
        key.insert(0, Line2D([], [], color="black", linewidth=0.9, label=f"{LEVEL:.0%} interval"))
        key.insert(0, Line2D([], [], color="black", marker=".", ms=3, ls="", label="one seed"))
    if key:
        part.legend(handles=key, loc="outside lower right", ncols=len(key))


def _draw_seeds(axis: Axes, pairs: pd.DataFrame, together: pd.DataFrame, column: str) -> None:
    known = pairs.dropna(subset=column)
    repeated = known[known.duplicated("row", keep=False)]
    axis.plot(repeated[column], repeated["row"] + 0.14, ".", color="black", markersize=3)
    spans = together.dropna(subset=f"{column}_low")
    axis.hlines(
        spans.index, spans[f"{column}_low"], spans[f"{column}_high"], "black", linewidth=0.9
    )


def _draw_ratios(axis: Axes, pairs: pd.DataFrame, together: pd.DataFrame, column: str) -> None:
    means = together[column].dropna()
    axis.barh(means.index, means, height=0.55, color=BLUE, alpha=0.55)
    _draw_seeds(axis, pairs, together, column)
    axis.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    # An interval from two seeds could flatten every bar, and runs off the axis instead.
    seen = max([1.0, *pairs[column].dropna()])
    reach = min(2 * seen, max([seen, *together[f"{column}_high"].dropna()]))
    axis.set_xlim(0, 1.35 * reach)
    axis.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    box = {"color": "white", "pad": 0.5}
    for row, mean in zip(means.index, means, strict=True):
        ends = pd.Series([together[f"{column}_high"][row], *pairs[column][pairs["row"] == row]])
        at = (min(ends.max(), reach), row)
        axis.annotate(f"{mean:.2f}", at, (3, 0), textcoords="offset points", va="center", bbox=box)


def _draw_final_gaps(axis: Axes, pairs: pd.DataFrame, together: pd.DataFrame) -> None:
    axis.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    axis.plot(together["final_loss_gap"], together.index, "s", color=BLUE, markersize=3.5)
    _draw_seeds(axis, pairs, together, "final_loss_gap")
    reach = 1.15 * together.filter(like="final_loss_gap").abs().max().max() or 1e-7
    tick = float(f"{0.7 * reach:.0e}")
    axis.set_xlim(-1.1 * max(reach, tick), 1.1 * max(reach, tick))
    axis.set_xticks([-tick, 0, tick], [f"{-tick:g}", "0", f"{tick:g}"], fontsize=7)
    axis.set_xlabel("Final loss,\nb - a (nats)")


def _draw_longest(axis: Axes, searches: pd.DataFrame) -> None:
    rows = searches.to_dict("records")
    colours = [BLUE if row["arm"] == "a" else ORANGE for row in rows]
    bars = axis.barh(range(len(rows)), searches["longest"], height=0.7, color=colours)
    caps = [f" in {row['cap_mib']:,.0f} MiB" if row["cap_mib"] > 0 else "" for row in rows]
    labels = [longest_words(row) + cap for row, cap in zip(rows, caps, strict=True)]
    axis.bar_label(bars, labels, padding=3, fontsize=7)
    axis.set_yticks(range(len(rows)), [f"{wrap(row['variant'])}, {row['arm']}" for row in rows])
    axis.set_ylim(len(rows) - 0.5, -0.5)
    axis.set_xlim(0, 1.5 * max(1, searches["longest"].max()))
    axis.set_xlabel("Longest row that fits (tokens)")


def _outcome(pairs: pd.DataFrame) -> list[str]:
    if (pairs["verdict"] == "agrees").all():
        return ["agrees"]
    troubles = sorted({cause for causes in pairs["trouble"] for cause in causes})
    if (pairs["verdict"] == "differs").any():
        return ["differs", *troubles]
    return troubles


def _draw_gaps(axis: Axes, pairs: pd.DataFrame) -> None:
    positive = [gap for gap in pairs[GAPS].to_numpy(float).flatten() if gap > 0]
    # A logarithmic axis has no zero, so equal losses stand at a tick of their own.
    lowest = math.floor(math.log10(min(positive, default=1e-7)))
    highest = math.ceil(math.log10(max(positive, default=1e-6)) + 1e-9)
    powers = range(highest, lowest - 1, -math.ceil((highest - lowest + 1) / 3))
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
    axis.set_xlabel("Loss gap over\nsteps (nats)")
    for row, rows in pairs.groupby("row"):
        words = "\n".join(_outcome(rows))
        colour = "black" if words == "agrees" else RED
        place = axis.get_yaxis_transform()
        axis.text(1.03, float(str(row)), words, transform=place, va="center", color=colour, size=7)
