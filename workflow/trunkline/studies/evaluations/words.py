"""The evaluations in sentences: which differences are real, and which tasks are at chance."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, count, escape, if_there, table
from trunkline.studies.evaluations.comparison import ACCURACIES
from trunkline.studies.evaluations.shown import (
    against_first_rivals,
    of_metric,
    short_names,
    shown_metrics,
)
from trunkline.studies.horizon.columns import measure_in
from trunkline.studies.horizon.fit_words import interval

LESS_IS_BETTER = ("bits_per_byte", "loss")
# With more pairs of lines than this, each line is set only against its first rival.
MOST_PAIRS = 6


def _longest(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return rows[rows["tokens"] == rows.groupby(keys)["tokens"].transform("max")]


def _levels(best: pd.DataFrame, metrics: list[str], names: Mapping[str, str]) -> str:
    """A table of each line's values at its longest horizon."""
    rows = []
    for line, last in _longest(best, ["line"]).groupby("line", sort=False):
        means = dict(zip(last["metric"], last["mean"], strict=True))
        cells = (f"{means[metric]:.4f}" if metric in means else "" for metric in metrics)
        rows.append([escape(names[str(line)]), f"{last['tokens'].iloc[0]:,}", *cells])
    return table(["line", "tokens", *map(escape, metrics)], rows)


def _verdict(gap: dict[Any, Any]) -> str:
    if pd.isna(gap["gap_low"]):
        return "one seed cannot tell"
    if gap["gap_low"] <= 0 <= gap["gap_high"]:
        return "no difference shown"
    is_lower = gap["gap"] < 0
    if gap["metric"] not in (*LESS_IS_BETTER, *ACCURACIES):
        return f"**real: {'lower' if is_lower else 'higher'}**"
    return f"**real: {'better' if is_lower == (gap['metric'] in LESS_IS_BETTER) else 'worse'}**"


def _gap_rows(gaps: pd.DataFrame, names: Mapping[str, str]) -> Iterator[list[str]]:
    """For each pair of lines, one metric's gap at the longest horizon that both have."""
    if gaps.groupby(["a", "b"]).ngroups > MOST_PAIRS:
        gaps = against_first_rivals(gaps)
    for last in _longest(gaps, ["a", "b"]).to_dict("records"):
        pair = gaps[(gaps["a"] == last["a"]) & (gaps["b"] == last["b"])]
        agreeing = (pair["gap_low"] > 0) if last["gap"] > 0 else (pair["gap_high"] < 0)
        yield [
            escape(f"{names[last['b']]} against {names[last['a']]}"),
            escape(last["metric"]),
            f"{last['gap']:+.4f}{interval(last, 'gap', '+.4f')}",
            _verdict(last),
            f"{int(agreeing.sum())} of {len(pair)}",
        ]


def _chance_sentence(best: pd.DataFrame, names: Mapping[str, str]) -> str:
    last = _longest(best.dropna(subset="chance"), ["line"])
    if last.empty:
        return ""
    chance = f"chance, which is {last['chance'].iloc[0]:.3f}"
    above = last[last["low"] > last["chance"]]
    if above.empty:
        return (
            f"**This task is still at chance**: no line's accuracy is shown to be above {chance}."
        )
    by_metric = above.groupby("metric", sort=False)["line"].agg(list)
    parts = (f"{', '.join(names[line] for line in lines)} by {m}" for m, lines in by_metric.items())
    rest = (
        " The others cannot be told from chance." if set(above["line"]) < set(last["line"]) else ""
    )
    return f"Above {chance}: {escape('; '.join(parts))}.{rest}"


def _caveats(gaps: pd.DataFrame, tables: Tables) -> Iterator[str]:
    if gaps["gap_low"].notna().any():
        yield (
            "A difference counts as real if its 95% interval, paired by seed and item, leaves out "
            "zero. Where lines do not differ, up to one interval in twenty does that too."
        )
    elif len(gaps):
        yield "With one seed, no gap has an interval. Give the sweep three or more `seeds`."
    found = (if_there(tables, f"{name}_best") for name in ("horizon", "finetune"))
    measures = (measure_in(winners) for winners in found if winners is not None)
    for name in dict.fromkeys(measure.evaluation for measure in measures if measure):
        yield f"The winners were picked on {escape(name)}, which flatters them there."


def evaluations_section(tables: Tables) -> Iterator[str]:
    best, gaps, audit = (tables(f"evaluations_{name}") for name in ("best", "gaps", "audit"))
    names, shown = short_names(best), shown_metrics(best)
    yield "## Evaluations"
    if best.empty:
        yield "No winner has been scored: its runs diverged, or their weights are gone."
    for evaluation, rows in best.groupby("evaluation", sort=False):
        metrics = [metric for name, metric in shown if name == evaluation]
        items = int(rows["items"].max())
        size = f", {count(items, 'item')}" if items > 1 else ""
        yield f"**{escape(evaluation)}**{size}. {_chance_sentence(rows, names)}".strip()
        warnings = audit[(audit["run"] == evaluation) & (audit["severity"] == "warning")]
        for message in warnings["message"]:
            yield f"Caution: {escape(message)}."
        yield _levels(rows, metrics, names)
        parts = (of_metric(gaps, str(evaluation), metric) for metric in metrics)
        cells = [row for part in parts for row in _gap_rows(part, names)]
        if cells:
            header = [
                "lines",
                "metric",
                "gap at the longest horizon",
                "verdict",
                "horizons that show it",
            ]
            yield table(header, cells)
    yield "\n".join(f"- {caveat}" for caveat in _caveats(gaps, tables))
