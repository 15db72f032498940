"""A variants study's two figures: what the arms cost and how far they differ, and their curves.

`variants_figure` has a row for each set-up, with the ratios of memory and time and the gaps between
the arms' losses, and under that the longest rows that fit. `curves_figure` has a panel for each
set-up, with the training losses of its two arms over each other.
"""

import math
from pathlib import Path
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes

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
    stacked,
    symbol,
)
from trunkline.report.lettering import SMALL, wrap
from trunkline.report.looks import BLUE, GREY, ORANGE, RED, SKY
from trunkline.report.marks import ENDED
from trunkline.report.prose import if_there
from trunkline.report.style import figure
from trunkline.report.ticks import counts, given_ticks, numbers, round_ticks, step_axis
from trunkline.report.venue import shown
from trunkline.studies.finetune.figures import LOSS
from trunkline.studies.variants.tables import by_variant
from trunkline.studies.variants.words import longest_words, notes, trouble
from trunkline.sweep.verdicts import LEVEL
from trunkline.tables.folder import TableFolder

RATIOS = {"peak_ratio": "Peak memory (b / a)", "time_ratio": "Time per step (b / a)"}
GAPS: dict[str, dict[str, Any]] = {
    "max_loss_gap": {"label": "largest gap", "marker": "o", "ms": 6, "color": BLUE},
    "median_loss_gap": {"label": "median gap", "marker": "o", "ms": 4, "color": BLUE, "mfc": "w"},
}
SEED: dict[str, Any] = {"color": "black", "marker": ".", "markersize": 3, "linestyle": ""}
INTERVAL: dict[str, Any] = {"color": "black", "linewidth": 0.9, "linestyle": "-"}
ARM_COLOURS = {"a": BLUE, "b": ORANGE}
NO_VALUE = "no value"


def variants_figure(tables: TableFolder, stem: Path) -> None:
    draw_variants(tables("variants"), stem, if_there(tables, "variants_longest"))


def draw_variants(table: pd.DataFrame, stem: Path, longest: pd.DataFrame | None = None) -> None:
    """Draw a row for each variant that has a value. The notes name all the others."""
    has_values = table[[*RATIOS, *GAPS]].notna().any(axis=1)
    pairs = table[table["variant"].isin(table.loc[has_values, "variant"])]
    has_searches = longest is not None and len(longest) > 0
    with figure(stem, table=table) as canvas:
        top, *below = stacked(canvas, 2) if has_searches else [canvas]
        key = _draw_pairs(top, pairs) if len(pairs) else []
        arms = [f"{arm}: {shown(table[f'arm_{arm}'].iloc[0])}" for arm in "ab"]
        legend(top, [], "upper", notes=["    ".join(arms)])
        legend(top, key, notes=_notes(table, pairs))
        if longest is not None and has_searches:
            _draw_longest(below[0], longest)


def _notes(table: pd.DataFrame, pairs: pd.DataFrame) -> list[str]:
    """Write the notes: on the drawn pairs, the arms that failed, and the pairs with no row."""
    found = [f"[{number}] {note}" for number, note in enumerate(notes(pairs), 1)]
    failed, silent = [], []
    for name, seeds in table.groupby("variant", sort=False):
        causes = dict.fromkeys(c for pair in seeds.to_dict("records") for c in trouble(pair))
        if causes:
            failed.append(f"{shown(name)} ({', '.join(causes)})")
        elif name not in set(pairs["variant"]):
            silent.append(shown(name))
    if failed:
        found.append(f"Incomplete: {'; '.join(failed)}.")
    if silent:
        found.append(f"Finished, with no published figures: {', '.join(silent)}.")
    return found


def _panels_across(count: int, variants: int) -> int:
    """Choose the panels in a row: all, or in a narrow figure one, or two to fit on a page."""
    if not venue.is_narrow():
        return count
    return 2 if variants > 6 and venue.width() > 3 else 1


def _draw_pairs(part: Part, pairs: pd.DataFrame) -> list[Artist]:
    """Draw a panel for each measure, and return the entries that explain their marks."""
    names, together = list(pairs["variant"].unique()), by_variant(pairs)
    pairs = pairs.assign(row=pairs["variant"].map(names.index))
    repeated = bool(together["final_loss_gap_low"].notna().any())
    marks = list(enumerate(notes(pairs).values(), 1))
    labels = row_labels(
        (shown(name) + "".join(f" [{n}]" for n, on in marks if name in on) for name in names), 0.3
    )
    count = 4 if repeated else 3
    across = _panels_across(count, len(names))
    panels = facets(part, [""] * count, across, share_y=True, row_inches=0.55 + rows_height(labels))
    name_rows(panels[0], labels)
    for panel, (column, label) in zip(panels, RATIOS.items(), strict=False):
        _draw_ratios(panel, pairs, together, column)
        panel.set_xlabel(label)
    key: list[Artist] = []
    if repeated:
        _draw_final_gaps(panels[2], pairs, together)
        key = [symbol("one seed", **SEED), symbol(f"{LEVEL:.0%} interval", **INTERVAL)]
    key += _draw_gaps(panels[-1], pairs)
    if (pairs["verdict"] != "incomplete").any():
        for row, verdict in enumerate(together["verdict"]):
            text = row_text(panels[-1], 1.03, row, verdict, "black" if verdict == "agrees" else RED)
            # Where the last row of panels has an empty place, that is room enough.
            text.set_in_layout(count % across == 0)
    return key


def _mark_missing(panel: Axes, values: "pd.Series[float]") -> None:
    for row in values.index[values.isna()]:
        row_text(panel, 0.03, row, NO_VALUE, GREY)


def _draw_seeds(panel: Axes, pairs: pd.DataFrame, together: pd.DataFrame, column: str) -> None:
    known = pairs.dropna(subset=column)
    repeated = known[known.duplicated("row", keep=False)]
    panel.plot(repeated[column], repeated["row"] + 0.14, **SEED)
    spans = together.dropna(subset=f"{column}_low")
    panel.hlines(spans.index, spans[f"{column}_low"], spans[f"{column}_high"], **INTERVAL)
    _mark_missing(panel, together[column])


def _draw_ratios(panel: Axes, pairs: pd.DataFrame, together: pd.DataFrame, column: str) -> None:
    means = together[column].dropna()
    panel.barh(means.index, means, height=0.6, color=SKY)
    _draw_seeds(panel, pairs, together, column)
    panel.axvline(1, color=GREY, linewidth=0.8, zorder=0)
    # An interval from two seeds could flatten every bar, and runs off the axis instead.
    seen = max([1.0, *pairs[column].dropna()])
    reach = min(2 * seen, max([seen, *together[f"{column}_high"].dropna()]))
    panel.set_xlim(0, 1.45 * reach)
    for row, mean in zip(means.index, means, strict=True):
        ends = pd.Series([together[f"{column}_high"][row], *pairs[column][pairs["row"] == row]])
        panel.annotate(
            f"{mean:.2f}",
            (min(ends.max(), reach), row),
            (3, 0),
            textcoords="offset points",
            va="center",
            size="small",
            bbox={"color": "white", "pad": 0.5},
        )


def _draw_final_gaps(panel: Axes, pairs: pd.DataFrame, together: pd.DataFrame) -> None:
    panel.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    panel.plot(together["final_loss_gap"], together.index, "s", color=BLUE)
    _draw_seeds(panel, pairs, together, "final_loss_gap")
    reach = 1.15 * together.filter(like="final_loss_gap").abs().max().max() or 1e-7
    panel.set_xlim(-reach, reach)
    panel.set_xlabel("Final loss, b \N{MINUS SIGN} a (nats)")


def _draw_gaps(panel: Axes, pairs: pd.DataFrame) -> list[Artist]:
    positive = [gap for gap in pairs[list(GAPS)].to_numpy(float).flatten() if gap > 0]
    lowest = math.floor(math.log10(min(positive, default=1e-7)))
    highest = math.ceil(math.log10(max(positive, default=1e-6)) + 1e-9)
    ticks = [float(f"1e{power}") for power in range(lowest, highest + 1)]
    labels = dict(zip(ticks, numbers(ticks), strict=True))
    # A logarithmic axis has no zero, so equal losses stand at a tick of their own.
    zero = 10.0 ** (lowest - 1)
    if (pairs[list(GAPS)] == 0).any(axis=None):
        labels[zero] = "0"
    key: list[Artist] = []
    for column, mark in GAPS.items():
        if pairs[column].notna().any():
            key += panel.plot(pairs[column].clip(lower=zero), pairs["row"], linestyle="", **mark)
    panel.set_xscale("log")
    margin = max(1.5, (max(labels) / min(labels)) ** 0.06)
    panel.set_xlim(min(labels) / margin, max(labels) * margin)
    given_ticks(panel.xaxis, labels)
    panel.set_xlabel("Loss gap over steps (nats)")
    _mark_missing(panel, pairs.groupby("row")[list(GAPS)].max().max(axis=1))
    return key


def _draw_longest(part: Part, searches: pd.DataFrame) -> None:
    rows = searches.to_dict("records")
    labels = row_labels((f"{shown(row['variant'])}, {row['arm']}" for row in rows), 0.3)
    caps = [f" in {row['cap_mib']:,.0f} MiB" if row["cap_mib"] > 0 else "" for row in rows]
    words = [longest_words(row) + cap for row, cap in zip(rows, caps, strict=True)]
    words = [wrap(each, 0.3 * venue.width(), SMALL) for each in words]
    (panel,) = facets(part, [""], row_inches=0.5 + max(rows_height(labels), rows_height(words)))
    sns.barplot(
        x=searches["longest"].to_numpy(),
        y=range(len(rows)),
        hue=searches["arm"].to_numpy(),
        palette=ARM_COLOURS,
        saturation=1,
        orient="y",
        errorbar=None,
        legend=False,
        ax=panel,
    )
    for row, each in enumerate(words):
        row_text(panel, 1.02, row, each)
    name_rows(panel, labels)
    panel.set(xlim=(0, max(1, searches["longest"].max())), xlabel="Longest row that fits (tokens)")
    round_ticks(panel.xaxis, counts, whole=True)


# For each variant, the training losses of its two arms over each other.

# Where the arms agree, b's thin line lies inside a's wide one.
ARMS: dict[str, dict[str, Any]] = {
    "a": {"color": BLUE, "linewidth": 2.2, "alpha": 0.55},
    "b": {"color": ORANGE, "linewidth": 0.9},
}


def curves_figure(tables: TableFolder, stem: Path) -> None:
    pairs, steps = tables("variants"), tables("variants_steps")
    names = list(pairs["variant"].unique())
    with figure(stem, table=pairs) as canvas:
        titles, across = list(map(venue.shown, names)), columns(len(names))
        # Many rows have to be low to fit on a page, and then have no room for a long label.
        height, label = (1.6, LOSS) if len(names) <= 5 * across else (1.05, "Loss (nats)")
        panels = facets(canvas, titles, across, x="Step", y=label, row_inches=height)
        for panel, name in zip(panels, names, strict=True):
            own_pairs = pairs[pairs["variant"] == name]
            _draw_variant(panel, own_pairs, steps[steps["variant"] == name])
            _write_causes(panel, own_pairs, venue.width() / across - 0.6)
        key = [
            symbol(f"{arm}: {venue.shown(pairs[f'arm_{arm}'].iloc[0])}", linestyle="-", **look)
            for arm, look in ARMS.items()
        ]
        if (pairs[["status_a", "status_b"]] != "completed").any(axis=None):
            key.append(symbol("last step before a failure", **ENDED))
        legend(canvas, key, "upper")


def _draw_variant(panel: Axes, pairs: pd.DataFrame, steps: pd.DataFrame) -> None:
    steps = steps.dropna(subset="loss")
    if steps.empty:
        panel.set(xticks=[], yticks=[])
        return
    for pair in pairs.to_dict("records"):
        for arm, look in ARMS.items():
            curve = steps[(steps["seed"] == pair["seed"]) & (steps["arm"] == arm)]
            panel.plot(curve["step"], curve["loss"], marker="." if len(curve) == 1 else "", **look)
            if pair[f"status_{arm}"] != "completed":
                panel.plot(curve["step"].tail(1), curve["loss"].tail(1), zorder=3, **ENDED)
    step_axis(panel)


def _write_causes(panel: Axes, pairs: pd.DataFrame, inches: float) -> None:
    """Say over the curves what kept any arm from finishing."""
    causes = dict.fromkeys(cause for pair in pairs.to_dict("records") for cause in trouble(pair))
    if not causes:
        return
    words = wrap("\n".join(causes), inches, SMALL, most_lines=4)
    low, high = panel.get_ylim()
    panel.set_ylim(low, high + 0.18 * len(words.splitlines()) * (high - low))
    place: dict[str, Any] = {"transform": panel.transAxes, "ha": "right", "va": "top"}
    panel.text(0.98, 0.98, words, color=RED, size="small", **place)
