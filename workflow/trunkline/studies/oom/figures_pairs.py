"""The parts of the oom figure that show its pairs: their outcomes, and each phase's peak."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from trunkline.report.axes import (
    Part,
    columns,
    facets,
    legend,
    name_rows,
    row_labels,
    row_text,
    rows_height,
    symbol,
)
from trunkline.report.looks import BLUE, GREEN, GREY, ORANGE, joined
from trunkline.report.marks import ENDED
from trunkline.report.ticks import step_axis
from trunkline.report.venue import shown
from trunkline.studies.oom.statistics import by_configuration, configuration_labels
from trunkline.studies.oom.tables import PHASES

ARM_COLOURS = {"release": BLUE, "resident": ORANGE}
OUTCOMES = {
    "both": ("both finish", GREEN),
    "release_only": ("only release finishes", BLUE),
    "resident_only": ("only resident finishes", ORANGE),
    "neither": ("neither finishes", GREY),
}
CAP: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 0.8}
SEED: dict[str, Any] = {"color": "black", "marker": "|", "markersize": 4, "linestyle": ""}

# Draws one part of the figure.
Drawer = Callable[[Part], None]


def pair_parts(pairs: pd.DataFrame, phases: pd.DataFrame | None) -> Iterator[Drawer]:
    if pairs.empty:
        return
    named = configuration_labels(pairs)
    labels = {name: joined(label.split(", ")) for name, label in named.items()}
    yield functools.partial(_draw_outcomes, pairs, labels)
    if phases is not None and len(phases):
        yield functools.partial(_draw_phases, phases, labels)


def _draw_outcomes(pairs: pd.DataFrame, labels: dict[str, str], part: Part) -> None:
    failures = []
    for _, seeds in pairs.groupby("source_config_id", sort=False):
        kinds = {*seeds["release_failure_kind"], *seeds["resident_failure_kind"]} - {""}
        failures.append("\n".join(map(shown, sorted(kinds))))
    names, failures = row_labels(labels.values()), row_labels(failures, 0.33)
    (panel,) = facets(part, [""], row_inches=0.5 + max(rows_height(names), rows_height(failures)))
    counts = by_configuration(pairs)
    starts, rows = counts.cumsum(axis=1) - counts, range(len(counts))
    for outcome, (_, colour) in OUTCOMES.items():
        panel.barh(rows, counts[outcome], left=starts[outcome], height=0.6, color=colour)
    for row, words in enumerate(failures):
        row_text(panel, 1.02, row, words)
    name_rows(panel, names)
    panel.set(xlim=(0, counts.sum(axis=1).max()), xlabel="Pairs (one for each seed)")
    step_axis(panel)
    seen = [OUTCOMES[outcome] for outcome in OUTCOMES if counts[outcome].any()]
    legend(part, [Patch(color=colour, label=label) for label, colour in seen], "upper")


def _draw_phases(phases: pd.DataFrame, labels: dict[str, str], part: Part) -> None:
    names = list(phases["phase"].unique())
    if set(names) <= set(PHASES):
        names.sort(key=PHASES.index)
    rows = row_labels(map(shown, names), 0.3)
    panels = facets(
        part,
        list(labels.values()),
        columns(len(labels), 2.0),
        x="Peak memory (MiB)",
        share_y=True,
        row_inches=0.7 + rows_height(rows),
    )
    for panel, name in zip(panels, labels, strict=True):
        _draw_configuration(panel, phases[phases["source_config_id"] == name], names)
    name_rows(panels[0], rows)
    key = [
        *(Patch(color=colour, label=arm) for arm, colour in ARM_COLOURS.items()),
        symbol("one seed", **SEED),
        symbol("cap", **CAP),
        symbol("ran out (a lower bound)", **ENDED),
    ]
    legend(part, key, "upper")


def _draw_configuration(panel: Axes, phases: pd.DataFrame, names: list[str]) -> None:
    if phases.empty:
        return
    for offset, (arm, colour) in zip((-0.19, 0.19), ARM_COLOURS.items(), strict=True):
        peaks = phases[phases["arm"] == arm]
        peaks = peaks.assign(row=peaks["phase"].map(names.index) + offset)
        # The bar is the highest seed's peak: that decides a fit, and a lower bound has no mean.
        highest = peaks.groupby("row")["peak_mib"].max()
        panel.barh(highest.index, highest, height=0.36, color=colour)
        panel.plot(peaks["peak_mib"], peaks["row"], **SEED)
        failed = peaks[peaks["ran_out"]]
        panel.plot(failed["peak_mib"], failed["row"], linestyle="", mew=0.5, **ENDED)
    for cap in phases["cap_mib"].unique():
        panel.axvline(cap, zorder=1, **CAP)
    panel.set_xlim(0, 1.08 * phases[["cap_mib", "peak_mib"]].max().max())
