"""The parts of the oom figure that show its pairs: their outcomes, and each phase's peak."""

import math
from collections.abc import Callable, Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from trunkline.report.style import BLUE, GREEN, GREY, ORANGE, RED, shorten, wrap
from trunkline.studies.oom.statistics import by_configuration, configuration_labels
from trunkline.studies.oom.tables import PHASES

ARM_COLOURS = {"release": BLUE, "resident": ORANGE}


OUTCOMES = {
    "both": ("both finish", GREEN),
    "release_only": ("only release finishes", BLUE),
    "resident_only": ("only resident finishes", ORANGE),
    "neither": ("neither finishes", GREY),
}


PANELS_ACROSS = 3


# A part of the figure: its height in inches, and what draws it.
Part = tuple[float, Callable[[SubFigure], None]]


def pair_parts(pairs: pd.DataFrame, phases: pd.DataFrame | None) -> Iterator[Part]:
    if pairs.empty:
        return
    labels = configuration_labels(pairs)
    yield 0.85 + 0.27 * len(labels), lambda part: _draw_outcomes(part, pairs, labels)
    if phases is not None and len(phases):
        row_height = 0.25 * max(6, phases["phase"].nunique())
        height = 1.1 + row_height * math.ceil(len(labels) / PANELS_ACROSS)
        yield height, lambda part: _draw_phases(part, phases, labels)


def _draw_outcomes(part: SubFigure, pairs: pd.DataFrame, labels: dict[str, str]) -> None:
    axis, counts = part.subplots(), by_configuration(pairs)
    starts, rows = counts.cumsum(axis=1) - counts, range(len(counts))
    for outcome, (_, colour) in OUTCOMES.items():
        axis.barh(rows, counts[outcome], left=starts[outcome], height=0.6, color=colour)
    for row, (_, seeds) in enumerate(pairs.groupby("source_config_id", sort=False)):
        kinds = {*seeds["release_failure_kind"], *seeds["resident_failure_kind"]} - {""}
        place = axis.get_yaxis_transform()
        axis.text(
            1.01,
            row,
            "\n".join(map(shorten, sorted(kinds))),
            transform=place,
            va="center",
            fontsize=7,
        )
    axis.set_yticks(rows, [wrap(label, 36) for label in labels.values()])
    axis.set_ylim(len(counts) - 0.5, -0.5)
    axis.set_xlim(0, counts.sum(axis=1).max())
    axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    axis.set_xlabel("Pairs (one for each seed)")
    key = [Patch(color=colour, label=label) for label, colour in OUTCOMES.values()]
    part.legend(handles=key, loc="outside upper center", ncols=len(key))


def _draw_phases(part: SubFigure, phases: pd.DataFrame, labels: dict[str, str]) -> None:
    across, names = min(PANELS_ACROSS, len(labels)), list(phases["phase"].unique())
    names = list(PHASES) if set(names) <= set(PHASES) else names
    axes = part.subplots(math.ceil(len(labels) / across), across, sharey=True, squeeze=False)
    for axis, (name, label) in zip(axes.flat, labels.items(), strict=False):
        _draw_configuration(axis, phases[phases["source_config_id"] == name], names)
        axis.set_title(wrap(label))
    for axis in axes.flat[len(labels) :]:
        axis.remove()
    axes[0, 0].set_yticks(range(len(names)), [shorten(name, 24) for name in names])
    axes[0, 0].set_ylim(len(names) - 0.5, -0.5)
    key = [
        *(Patch(color=colour, label=arm) for arm, colour in ARM_COLOURS.items()),
        Line2D([], [], color="black", marker="|", markersize=4, linestyle="", label="one seed"),
        Line2D([], [], color="black", linestyle="--", linewidth=0.8, label="cap"),
        Line2D([], [], color=RED, marker="X", linestyle="", label="ran out (a lower bound)"),
    ]
    part.legend(handles=key, loc="outside lower center", ncols=len(key))


def _draw_configuration(axis: Axes, phases: pd.DataFrame, names: list[str]) -> None:
    for offset, (arm, colour) in zip((-0.19, 0.19), ARM_COLOURS.items(), strict=True):
        peaks = phases[phases["arm"] == arm]
        peaks = peaks.assign(row=peaks["phase"].map(names.index) + offset)
        # The bar is the highest seed's peak: that decides a fit, and a lower bound has no mean.
        highest = peaks.groupby("row")["peak_mib"].max()
        axis.barh(highest.index, highest, height=0.36, color=colour)
        axis.plot(peaks["peak_mib"], peaks["row"], "|", color="black", markersize=4)
        failed = peaks[peaks["ran_out"]]
        axis.plot(failed["peak_mib"], failed["row"], "X", color=RED, mec="white", mew=0.5, ms=8)
    for cap in phases["cap_mib"].unique():
        axis.axvline(cap, color="black", linestyle="--", linewidth=0.8, zorder=1)
    axis.set_xlim(0, 1.08 * phases[["cap_mib", "peak_mib"]].max().max())
    axis.set_xlabel("Peak memory (MiB)")
