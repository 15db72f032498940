"""The evaluations' figures: the lines' scores, and what fine-tunes gain against what they forget.

A sweep with several budgets has a row of panels for each metric: its scores against tokens, and
each line's gap to one other. With one budget, and for fine-tunes, there is no axis of tokens. Each
line then has a row, and each evaluation a panel.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from trunkline.analysis.columns import in_unit
from trunkline.report import venue
from trunkline.report.axes import (
    Part,
    columns,
    facets,
    legend,
    name_rows,
    row_labels,
    rows_height,
    say,
    stacked,
    symbol,
)
from trunkline.report.looks import GREY, SIZE, Look, Names, Palette, distinct_looks, joined
from trunkline.report.marks import (
    INTERVAL,
    SEED,
    WINNER,
    dodge,
    draw_intervals,
    draw_lines,
    draw_seeds,
    interval_entry,
)
from trunkline.report.style import figure
from trunkline.report.ticks import token_axis
from trunkline.studies.evaluations.comparison import (
    against_first_rivals,
    main_metrics,
    of_metric,
    short_names,
    shown_metrics,
)
from trunkline.studies.evaluations.scored_runs import START, part_columns
from trunkline.sweep.measure import TITLES
from trunkline.tables.folder import TableFolder

BEFORE: dict[str, Any] = {"marker": "D", "markersize": 4}
START_LEVEL: dict[str, Any] = {"color": GREY, "linewidth": 0.9, "linestyle": "--"}
CHANCE: dict[str, Any] = {"color": "black", "linewidth": 0.8, "linestyle": ":"}


def metric_label(rows: pd.DataFrame) -> str:
    metric, unit = rows["metric"].iloc[0], rows["unit"].iloc[0]
    title = TITLES.get(metric, metric)
    return in_unit(
        title.capitalize() if metric in (*TITLES, "loss") else title, "" if unit == title else unit
    )


class Lines:
    """The scored lines by their labels: those of a sweep, and fine-tunes with their bases."""

    def __init__(self, best: pd.DataFrame) -> None:
        firsts = best.drop_duplicates("line").set_index("line")
        swept = firsts[firsts["horizon"].notna()]
        self.swept: dict[str, Names] = {
            str(line): {kind: str(row[kind]) for kind in part_columns(best)}
            for line, row in swept.iterrows()
        }
        self.palette = Palette(list(self.swept.values()))
        self.looks = {line: self.palette.shaded(names) for line, names in self.swept.items()}
        others = firsts.drop(index=swept.index)
        taken = map(self.palette.look, self.palette.rivals)
        self.looks |= distinct_looks(others.index[others["tokens"] != 0], taken)
        self.looks |= dict.fromkeys(others.index[others["tokens"] == 0], Look(GREY))

    def shown_gaps(self, gaps: pd.DataFrame) -> pd.DataFrame:
        """Keep each line's gaps to one other, of its own size if the study compares such."""
        if self.palette.compared:
            size_of = {line: names.get(SIZE) or "" for line, names in self.swept.items()}
            gaps = gaps[gaps["a"].map(size_of).fillna("") == gaps["b"].map(size_of).fillna("")]
        return against_first_rivals(gaps)

    def against(self, gaps: pd.DataFrame) -> tuple[str, list[str]]:
        """Name what the gaps are to, with a note if that varies."""
        pairs = list(dict.fromkeys(zip(gaps["a"], gaps["b"], strict=True)))
        return self.palette.against([(self.swept[a], self.swept[b]) for a, b in pairs])


def _dodged(rows: pd.DataFrame, column: str, looks: Mapping[str, Look]) -> pd.DataFrame:
    lines = [line for line in looks if line in set(rows[column])]
    shifts = {line: dodge(number, len(lines)) for number, line in enumerate(lines)}
    return rows.assign(tokens=rows["tokens"] * rows[column].map(shifts))


def _draw_levels(
    panel: Axes, best: pd.DataFrame, seeds: pd.DataFrame, looks: Mapping[str, Look]
) -> None:
    chance = best["chance"].max()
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


def _over_tokens(
    part: Part, best: pd.DataFrame, seeds: pd.DataFrame, gaps: pd.DataFrame, lines: Lines
) -> None:
    starts, best = best[best["horizon"].isna()], best[best["horizon"].notna()]
    gaps = gaps[gaps["a"].isin(lines.swept)]
    metrics, across = shown_metrics(best), 2 if len(gaps) else 1
    titles = [venue.shown(evaluation) for evaluation, _ in metrics for _ in range(across)]
    panels = facets(part, titles, across, x="Training tokens", row_inches=1.5)
    notes: list[str] = []
    for row, (evaluation, metric) in enumerate(metrics):
        levels, runs, apart = (of_metric(t, evaluation, metric) for t in (best, seeds, gaps))
        _draw_levels(panels[row * across], levels, runs, lines.looks)
        for level in of_metric(starts, evaluation, metric)["mean"]:
            panels[row * across].axhline(level, **START_LEVEL)
        panels[row * across].set_ylabel(metric_label(levels))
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
    legend(part, [*lines.palette.entries(), *lines.palette.shade_entries()], "upper")
    key = [symbol("before training", **START_LEVEL)] if len(starts) else []
    legend(part, [*_key(best, gaps), *key], notes=list(dict.fromkeys(notes)))


def _side_by_side(part: Part, best: pd.DataFrame, seeds: pd.DataFrame, lines: Lines) -> None:
    metrics, names = main_metrics(best), short_names(best)
    labels = row_labels(joined(name.split(", ")) for name in names.values())
    titles = [venue.shown(evaluation) for evaluation, _ in metrics]
    across, inches = columns(len(metrics), 1.7), rows_height(labels) + 0.7
    panels = facets(part, titles, across, share_y=True, row_inches=inches)
    for panel, measure in zip(panels, metrics, strict=True):
        levels, runs = of_metric(best, *measure), of_metric(seeds, *measure)
        for row in levels.to_dict("records"):
            place, look = list(names).index(row["line"]), lines.looks[row["line"]]
            own = runs.loc[runs["line"] == row["line"], "value"]
            draw_seeds(panel, own, np.full(len(own), place), look)
            panel.plot(row["mean"], place, **look.points)
            if not np.isnan(row["chance"]):
                panel.hlines(place, row["low"], row["high"], color=look.colour, **INTERVAL)
        if levels["chance"].notna().any():
            panel.axvline(levels["chance"].max(), **CHANCE)
        panel.margins(x=0.12)
        panel.set_xlabel(metric_label(levels))
        name_rows(panel, labels)
    shown = pd.concat(of_metric(best, *measure) for measure in metrics)
    legend(part, _key(shown, shown.iloc[:0].assign(gap_low=0.0)))


def evaluations_figure(tables: TableFolder, stem: Path) -> None:
    best, seeds, gaps = (tables(f"evaluations_{name}") for name in ("best", "seeds", "gaps"))
    with figure(stem, table=best) as canvas:
        if best.empty:
            say(canvas, "No winner has been scored.")
            return
        lines = Lines(best)
        is_swept = best["horizon"].notna() | best["line"].astype(str).str.match(f"{START}( |$)")
        has_a_curve = is_swept & (best["horizon"].nunique() > 1)
        parts = stacked(canvas, 2) if has_a_curve.nunique() > 1 else [canvas]
        if has_a_curve.any():
            swept = (table.dropna(subset="horizon") for table in (seeds, gaps))
            _over_tokens(parts[0], best[has_a_curve], next(swept), next(swept), lines)
        if not has_a_curve.all():
            _side_by_side(parts[-1], best[~has_a_curve], seeds, lines)


def forgetting_figure(tables: TableFolder, stem: Path) -> None:
    """Draw each fine-tune's gain on its own rows against the change in each evaluation."""
    best, changes = tables("evaluations_best"), tables("evaluations_changes").dropna(subset="gain")
    metrics = [pair for pair in main_metrics(best) if len(of_metric(changes, *pair))]
    with figure(stem, table=changes) as canvas:
        if not metrics:
            say(canvas, "This needs a pretrained model to start from, and rows to validate on.")
            return
        looks = distinct_looks(changes["line"])
        titles = [venue.shown(evaluation) for evaluation, _ in metrics]
        panels = facets(canvas, titles, columns(len(titles), 2), x="Gain on held-out rows (nats)")
        for panel, measure in zip(panels, metrics, strict=True):
            panel.axhline(0, color=GREY, linewidth=0.6)
            panel.plot(0, 0, color=GREY, **BEFORE)
            for (line, _), runs in of_metric(changes, *measure).groupby(["line", "configuration"]):
                look, mean = looks[str(line)], runs[["gain", "change"]].mean()
                draw_seeds(panel, runs["gain"], runs["change"], look)
                panel.plot(*mean, **look.points)
                if runs["winner"].any():
                    panel.plot(*mean, **WINNER)
            panel.margins(0.08)
            label = metric_label(of_metric(best, *measure))
            panel.set_ylabel(f"Change in {label[0].lower()}{label[1:]}")
        named = [symbol(venue.shown(name), **look.points) for name, look in looks.items() if name]
        legend(canvas, named, "upper")
        key = [symbol("before training", **BEFORE), symbol("a configuration", marker="o")]
        key += [symbol("one seed", **SEED)] if changes["seed"].nunique() > 1 else []
        legend(canvas, [*key, symbol("winner", **WINNER)])
