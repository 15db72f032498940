"""The parts of the oom figure that show its searches: the boundary, and the settings that fit."""

import functools
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from trunkline.report.axes import legend
from trunkline.report.style import GREEN, GREY, RED, SKY, shorten, wrap
from trunkline.studies.oom.figures_pairs import ARM_COLOURS, Part

FAILED: dict[str, Any] = {"color": RED, "marker": "x", "markersize": 4, "linestyle": ""}
FITTED: dict[str, Any] = {"color": "black", "marker": "o", "markersize": 2.5, "linestyle": ""}
MOST_CASES = 40


def search_parts(
    boundaries: pd.DataFrame, trials: pd.DataFrame, cases: pd.DataFrame
) -> Iterator[Part]:
    if len(boundaries):
        yield 0.95 + 0.3 * len(boundaries), functools.partial(_draw_boundaries, boundaries, trials)
    for _, search in cases.groupby("source_config_id", sort=False):
        shown = search.sort_values(["tried", "step_seconds"], ascending=[False, True]).head(
            MOST_CASES
        )
        yield 1.15 + 0.17 * len(shown), functools.partial(_draw_cases, shown, len(search))


def _draw_boundaries(boundaries: pd.DataFrame, trials: pd.DataFrame, part: SubFigure) -> None:
    axis, rows = part.subplots(), boundaries.to_dict("records")
    unit, scale = ("GiB", 1024) if trials["cap_mib"].max() >= 4096 else ("MiB", 1)
    end = 1.08 * max(trials["cap_mib"].max(), boundaries["cap_mib"].fillna(0).max()) / scale
    for at, row in enumerate(rows):
        least, words = row["fits_from_mib"] / scale, "never fitted"
        if not pd.isna(least):
            axis.barh(
                at, end - least, left=least, height=0.6, color=ARM_COLOURS[row["arm"]], alpha=0.55
            )
            words = f"from {least:,.{1 if scale > 1 else 0}f} {unit}"
        tried = trials[
            (trials["source_config_id"] == row["source_config_id"]) & (trials["arm"] == row["arm"])
        ]
        for caps, look in (
            (tried[tried["failed_phase"] == ""], FITTED),
            (tried[tried["failed_phase"] != ""], FAILED),
        ):
            axis.plot(caps["cap_mib"] / scale, [at] * len(caps), **look)
        axis.plot([row["cap_mib"] / scale] * 2, [at - 0.5, at + 0.5], "k--", linewidth=0.8)
        words += "" if row["confirmed"] else " (not confirmed)"
        axis.text(1.01, at, words, transform=axis.get_yaxis_transform(), va="center", fontsize=7)
    axis.set_yticks(
        range(len(rows)), [f"{shorten(r['source_config_id'], 28)}: {r['arm']}" for r in rows]
    )
    axis.set(xlim=(0, end), ylim=(len(rows) - 0.5, -0.5), xlabel=f"Memory cap ({unit})")
    key = [
        *(
            Patch(color=colour, alpha=0.55, label=f"{arm} fits")
            for arm, colour in ARM_COLOURS.items()
        ),
        Line2D([], [], label="a trial that finished", **FITTED),
        Line2D([], [], label="one that ran out", **FAILED),
        Line2D([], [], color="black", linestyle="--", linewidth=0.8, label="the study's cap"),
    ]
    legend(part, key, "upper")


def _case_colour(row: dict[Any, Any]) -> str:
    if row["fastest_safe"]:
        return GREEN
    return SKY if row["safe"] else GREY


def _draw_cases(cases: pd.DataFrame, total: int, part: SubFigure) -> None:
    room, speed = part.subplots(1, 2, sharey=True)
    rows = cases.to_dict("records")
    for at, row in enumerate(rows):
        if row["failed_phase"]:
            words = (
                f"fails in {shorten(row['failed_phase'], 24)}"
                if row["tried"]
                else "must fail: not tried"
            )
            colour = RED if row["tried"] else GREY
            speed.text(
                0.02,
                at,
                words,
                transform=speed.get_yaxis_transform(),
                color=colour,
                va="center",
                size=7,
            )
            continue
        colour = _case_colour(row)
        room.barh(at, row["headroom_mib"], height=0.7, color=colour)
        speed.barh(at, row["step_seconds"], height=0.7, color=colour)
    margin = (cases["cap_mib"] * cases["headroom_percent"]).max() / 100
    room.axvline(margin, color="black", linestyle=":", linewidth=0.8, zorder=0)
    room.set_yticks(range(len(rows)), [shorten(row["settings"], 70) for row in rows], fontsize=6)
    room.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5), xlabel="Headroom (MiB)")
    speed.set(xlim=(0, None), xlabel="Seconds a step")
    more = f" ({len(rows)} of {total} cases)" if total > len(rows) else ""
    room.set_title(wrap(rows[0]["source_config_id"] + more, 60), loc="left")
    kinds = {"fastest safe": GREEN, "safe": SKY, "fits, but tight or growing": GREY}
    key = [Patch(color=colour, label=label) for label, colour in kinds.items()]
    legend(part, [*key, Line2D([], [], color="black", ls=":", linewidth=0.8, label="safe margin")])
