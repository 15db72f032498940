"""The oom figure: the pairs, and under them whatever searches the study has.

The figure is a stack of parts, each drawn only if its table has rows: which arms finished in each
configuration, each phase's peak memory against the cap, the least cap that each arm fits, and the
headroom and speed of each combination of settings that was searched.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from trunkline.report import venue
from trunkline.report.axes import (
    Part,
    columns,
    facets,
    legend,
    name_rows,
    row_labels,
    row_text,
    rows_height,
    say,
    stacked,
    symbol,
)
from trunkline.report.looks import BLUE, GREEN, GREY, ORANGE, RED, SKY, joined
from trunkline.report.marks import ENDED
from trunkline.report.prose import if_there
from trunkline.report.style import figure
from trunkline.report.ticks import step_axis
from trunkline.report.venue import shown
from trunkline.studies.oom.statistics import by_configuration, configuration_labels
from trunkline.studies.oom.tables import PHASES
from trunkline.tables.folder import TableFolder

# The parts of the oom figure that show its pairs: their outcomes, and each phase's peak.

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


# The parts of the oom figure that show its searches: the boundary, and the settings that fit.

FAILED: dict[str, Any] = {"color": RED, "marker": "x", "markersize": 4, "linestyle": ""}
FITTED: dict[str, Any] = {"color": "black", "marker": "o", "markersize": 2.5, "linestyle": ""}
MARGIN: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 0.8}
MOST_CASES = 40


def search_parts(
    boundaries: pd.DataFrame, trials: pd.DataFrame, cases: pd.DataFrame
) -> Iterator[Drawer]:
    if len(boundaries):
        yield functools.partial(_draw_boundaries, boundaries, trials)
    for _, search in cases.groupby("source_config_id", sort=False):
        ordered = search.sort_values(["tried", "step_seconds"], ascending=[False, True])
        yield functools.partial(_draw_cases, ordered.head(MOST_CASES), len(search))


def _boundary_words(row: dict[Any, Any], unit: str, scale: int) -> str:
    least = row["fits_from_mib"] / scale
    words = "never fitted" if pd.isna(least) else f"from {least:,.{int(scale > 1)}f} {unit}"
    return words if row["confirmed"] else f"{words} (not confirmed)"


def _draw_boundaries(boundaries: pd.DataFrame, trials: pd.DataFrame, part: Part) -> None:
    rows = boundaries.to_dict("records")
    unit, scale = ("GiB", 1024) if trials["cap_mib"].max() >= 4096 else ("MiB", 1)
    end = 1.08 * max(trials["cap_mib"].max(), boundaries["cap_mib"].fillna(0).max()) / scale
    names = row_labels((f"{shown(r['source_config_id'])}: {shown(r['arm'])}" for r in rows), 0.27)
    results = row_labels((_boundary_words(row, unit, scale) for row in rows), 0.25)
    height = max(rows_height(names, 0.28), rows_height(results))
    (panel,) = facets(part, [""], row_inches=0.5 + height)
    for at, (row, words) in enumerate(zip(rows, results, strict=True)):
        least, colour = row["fits_from_mib"] / scale, ARM_COLOURS[row["arm"]]
        if not pd.isna(least):
            panel.barh(at, end - least, left=least, height=0.6, color=colour, alpha=0.55)
        tried = trials[
            (trials["source_config_id"] == row["source_config_id"]) & (trials["arm"] == row["arm"])
        ]
        for has_failed, caps in tried.groupby(tried["failed_phase"] != "")["cap_mib"]:
            panel.plot(caps / scale, [at] * len(caps), **(FAILED if has_failed else FITTED))
        panel.plot([row["cap_mib"] / scale] * 2, [at - 0.5, at + 0.5], **CAP)
        row_text(panel, 1.02, at, words)
    name_rows(panel, names)
    panel.set(xlim=(0, end), xlabel=f"Memory cap ({unit})")
    key = [
        *(Patch(color=c, alpha=0.55, label=f"{shown(arm)} fits") for arm, c in ARM_COLOURS.items()),
        symbol("a trial that finished", **FITTED),
        symbol("one that ran out", **FAILED),
        symbol("the study's cap", **CAP),
    ]
    legend(part, key, "upper")


def _case_colour(row: dict[Any, Any]) -> str:
    if row["fastest_safe"]:
        return GREEN
    return SKY if row["safe"] else GREY


def _failure_words(row: dict[Any, Any]) -> str:
    if not row["failed_phase"]:
        return ""
    return f"fails in {shown(row['failed_phase'])}" if row["tried"] else "must fail: not tried"


def _case_names(settings: list[str]) -> tuple[list[str], list[str]]:
    """Name each case, with notes. A narrow figure has the keys once, in a note."""
    split = [re.split(r"(?:^| )([\w.]+)=", text) for text in settings]
    keys = {tuple(pieces[1::2]) for pieces in split}
    if not venue.is_narrow() or len(keys) > 1 or not all(keys):
        return list(map(shown, settings)), []
    return [joined(pieces[2::2]) for pieces in split], [f"Each row: {joined(keys.pop())}."]


def _draw_cases(cases: pd.DataFrame, total: int, part: Part) -> None:
    rows = cases.to_dict("records")
    settings, notes = _case_names([row["settings"] for row in rows])
    names = row_labels(settings, 0.45)
    failures = row_labels(map(_failure_words, rows), 0.36 if notes else 0.24)
    height = max(rows_height(names, 0.17), rows_height(failures, 0.17))
    room, speed = facets(part, ["", ""], 2, share_y=True, row_inches=0.6 + height)
    for at, (row, words) in enumerate(zip(rows, failures, strict=True)):
        if words:
            row_text(speed, 0.03, at, words, RED if row["tried"] else GREY)
        else:
            room.barh(at, row["headroom_mib"], height=0.7, color=_case_colour(row))
            speed.barh(at, row["step_seconds"], height=0.7, color=_case_colour(row))
    room.axvline((cases["cap_mib"] * cases["headroom_percent"]).max() / 100, **MARGIN)
    name_rows(room, names)
    room.set(xlim=(0, None), xlabel="Headroom (MiB)")
    speed.set(xlim=(0, None), xlabel="Seconds a step")
    title = shown(rows[0]["source_config_id"])
    if total > len(rows):
        title += f" ({len(rows)} of {total} cases)"
    kinds = {"fastest safe": GREEN, "safe": SKY, "fits, but tight or growing": GREY}
    key = [Patch(color=colour, label=label) for label, colour in kinds.items()]
    legend(part, [*key, symbol("safe margin", **MARGIN)], "upper", notes=[title, *notes])


SEARCH_TABLES = ("oom_boundary", "oom_boundary_trials", "oom_search")


def oom_figure(tables: TableFolder, stem: Path) -> None:
    found = (if_there(tables, name) for name in SEARCH_TABLES)
    searches = [table for table in found if table is not None]
    draw_oom(tables("oom_pairs"), if_there(tables, "oom_phases"), stem, searches)


def draw_oom(
    pairs: pd.DataFrame,
    phases: pd.DataFrame | None,
    stem: Path,
    searches: Sequence[pd.DataFrame] = (),
) -> None:
    """Draw the figure. `searches` has all of `SEARCH_TABLES`, or none of them."""
    drawers = list(pair_parts(pairs, phases))
    if searches:
        drawers += search_parts(*searches)
    # Any table that has rows says whether the results are partial.
    marked = max([pairs, *searches], key=len)
    with figure(stem, table=marked) as canvas:
        if not drawers:
            say(canvas, "No trial has finished.")
            return
        for draw, part in zip(drawers, stacked(canvas, len(drawers)), strict=True):
            draw(part)
