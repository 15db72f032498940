"""The parts of the oom figure that show its searches: the boundary, and the settings that fit."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.patches import Patch

from trunkline.report import venue
from trunkline.report.axes import (
    Part,
    facets,
    legend,
    name_rows,
    row_labels,
    row_text,
    rows_height,
    symbol,
)
from trunkline.report.looks import GREEN, GREY, RED, SKY, joined
from trunkline.report.venue import shown
from trunkline.studies.oom.figures_pairs import ARM_COLOURS, CAP, Drawer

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
    """Each case's name, and notes. A narrow figure has the keys once, in a note."""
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
