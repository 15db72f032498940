"""Each evaluation against tokens, and beside it the gaps between lines."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from trunkline.report import venue
from trunkline.report.axes import facets, legend, say, symbol
from trunkline.report.looks import GREY, SIZE, Look, Names, Palette, distinct_looks
from trunkline.report.marks import (
    SEED,
    dodge,
    draw_intervals,
    draw_lines,
    draw_seeds,
    interval_entry,
)
from trunkline.report.style import figure
from trunkline.report.ticks import token_axis
from trunkline.studies.evaluations.shown import against_first_rivals, of_metric, shown_metrics
from trunkline.studies.horizon.columns import compared_columns
from trunkline.tables.folder import TableFolder

LABELS = {
    "bits_per_byte": "Bits per byte",
    "loss": "Loss (nats)",
    "acc": "Accuracy",
    "acc_norm": "Accuracy, by length",
}
CHANCE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": ":"}


class Lines:
    """The scored lines by their labels: those of a sweep, and fine-tunes with their bases."""

    def __init__(self, best: pd.DataFrame) -> None:
        firsts = best.drop_duplicates("line").set_index("line")
        swept = firsts[firsts["horizon"].notna()]
        self.swept: dict[str, Names] = {
            str(line): {kind: str(row[kind]) for kind in compared_columns(best)}
            for line, row in swept.iterrows()
        }
        self.palette = Palette(list(self.swept.values()))
        self.looks = {line: self.palette.shaded(names) for line, names in self.swept.items()}
        taken = map(self.palette.look, self.palette.rivals)
        self.tuned = distinct_looks(firsts.index.difference(swept.index, sort=False), taken)
        self.looks |= self.tuned

    def entries(self) -> list[Artist]:
        tuned = [look.entry(venue.shown(line)) for line, look in self.tuned.items()]
        swept = [*self.palette.entries(), *self.palette.shade_entries()]
        if tuned and not swept:
            swept = [self.looks[line].entry(venue.shown(line)) for line in self.swept]
        return [*swept, *tuned]

    def shown_gaps(self, gaps: pd.DataFrame) -> pd.DataFrame:
        """Each line's gaps to one rival, which is of its own size if the study compares such."""
        if self.palette.compared:
            size_of = {line: names.get(SIZE) or "" for line, names in self.swept.items()}
            gaps = gaps[gaps["a"].map(size_of).fillna("") == gaps["b"].map(size_of).fillna("")]
        return against_first_rivals(gaps)

    def against(self, gaps: pd.DataFrame) -> tuple[str, list[str]]:
        """The name of what the gaps are to, and notes if that varies."""
        pairs = list(dict.fromkeys(zip(gaps["a"], gaps["b"], strict=True)))
        if all(b in self.swept for _, b in pairs):
            return self.palette.against([(self.swept[a], self.swept[b]) for a, b in pairs])
        if gaps["a"].nunique() == 1:
            return venue.shown(pairs[0][0]), []
        each = (f"{venue.shown(b)} against {venue.shown(a)}" for a, b in pairs)
        return "its rival", [f"Rivals: {'; '.join(each)}."]


def _dodged(rows: pd.DataFrame, column: str, looks: Mapping[str, Look]) -> pd.DataFrame:
    lines = [line for line in looks if line in set(rows[column])]
    shifts = {line: dodge(number, len(lines)) for number, line in enumerate(lines)}
    return rows.assign(tokens=rows["tokens"] * rows[column].map(shifts))


def _draw_levels(
    panel: Axes, best: pd.DataFrame, seeds: pd.DataFrame, looks: Mapping[str, Look]
) -> None:
    # A base model has no tokens of this study.
    for base in best[best["tokens"] == 0].to_dict("records"):
        panel.axhline(base["mean"], **looks[base["line"]].stroke)
    chance = best["chance"].max()
    best, seeds = best[best["tokens"] > 0], seeds[seeds["tokens"] > 0]
    # Other metrics differ so much from item to item that only their gaps have a telling interval.
    if not np.isnan(chance):
        best, seeds = _dodged(best, "line", looks), _dodged(seeds, "line", looks)
        panel.axhline(chance, **CHANCE)
        for line, rows in best.groupby("line"):
            draw_intervals(panel, rows["tokens"], rows["low"], rows["high"], looks[str(line)])
    for line, rows in seeds.groupby("line"):
        draw_seeds(panel, rows["tokens"], rows["value"], looks[str(line)])
    draw_lines(panel, best, "tokens", "mean", looks)


def _draw_gaps(panel: Axes, gaps: pd.DataFrame, looks: Mapping[str, Look]) -> None:
    panel.axhline(0, color=GREY, linewidth=0.6)
    gaps = _dodged(gaps, "b", looks)
    for line, rows in gaps.groupby("b"):
        draw_intervals(panel, rows["tokens"], rows["gap_low"], rows["gap_high"], looks[str(line)])
    draw_lines(panel, gaps, "tokens", "gap", looks, by="b")


def _key(best: pd.DataFrame, gaps: pd.DataFrame) -> list[Artist]:
    key: list[Artist] = [symbol("one seed", **SEED), symbol("mean", marker="o")]
    has_chance = best["chance"].notna().any()
    if has_chance or gaps["gap_low"].notna().any():
        key.append(interval_entry("95% interval, over seeds and items"))
    if has_chance:
        key.append(symbol("chance", **CHANCE))
    return key


def evaluations_figure(tables: TableFolder, stem: Path) -> None:
    best, seeds, gaps = (tables(f"evaluations_{name}") for name in ("best", "seeds", "gaps"))
    with figure(stem, table=best) as canvas:
        if best.empty:
            say(canvas, "No winner has been scored.")
            return
        lines, metrics = Lines(best), shown_metrics(best)
        across = 2 if len(gaps) else 1
        titles = [venue.shown(evaluation) for evaluation, _ in metrics for _ in range(across)]
        panels = facets(canvas, titles, across, x="Training tokens", row_inches=1.5)
        notes: list[str] = []
        for row, (evaluation, metric) in enumerate(metrics):
            levels, runs, apart = (of_metric(t, evaluation, metric) for t in (best, seeds, gaps))
            _draw_levels(panels[row * across], levels, runs, lines.looks)
            panels[row * across].set_ylabel(LABELS.get(metric, metric))
            apart = lines.shown_gaps(apart)
            if len(apart):
                base, rivals = lines.against(apart)
                _draw_gaps(panels[row * across + 1], apart, lines.looks)
                panels[row * across + 1].set_ylabel(f"Gap to {base}")
                notes += rivals
            elif len(gaps):
                panels[row * across + 1].set_visible(False)
        for panel in panels:
            token_axis(panel, best["tokens"])
        legend(canvas, lines.entries(), "upper")
        legend(canvas, _key(best, gaps), notes=list(dict.fromkeys(notes)))
