"""The evaluations' part of the summary: its opening, and then each one's values and gaps."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from trunkline.report.prose import Tables, count, escape, listed, table
from trunkline.studies.evaluations.shown import (
    against_first_rivals,
    of_metric,
    short_names,
    shown_metrics,
)
from trunkline.studies.evaluations.words_answer import is_better, longest, opening
from trunkline.studies.horizon.fit_words import interval

# With more pairs of lines than this, each line is set only against its first rival.
MOST_PAIRS = 6


def _levels(best: pd.DataFrame, metrics: list[str], names: Mapping[str, str]) -> str:
    """A table of each line's values at its longest horizon."""
    rows = []
    for line, last in longest(best, ["line"]).groupby("line", sort=False):
        means = dict(zip(last["metric"], last["mean"], strict=True))
        cells = (f"{means[metric]:.4f}" if metric in means else "" for metric in metrics)
        rows.append([escape(names[str(line)]), f"{last['tokens'].iloc[0]:,}", *cells])
    return table(["scored", "tokens", *map(escape, metrics)], rows)


def _verdict(gap: dict[Any, Any]) -> str:
    if pd.isna(gap["gap_low"]):
        return "one seed cannot tell"
    if gap["gap_low"] <= 0 <= gap["gap_high"]:
        return "tie"
    better = is_better(gap["metric"], gap["gap"])
    if better is None:
        return f"**real: {'lower' if gap['gap'] < 0 else 'higher'}**"
    return f"**real: {'better' if better else 'worse'}**"


def _gap_rows(gaps: pd.DataFrame, names: Mapping[str, str]) -> Iterator[list[str]]:
    """For each pair of lines, one metric's gap at the largest budget that both have."""
    if gaps.groupby(["a", "b"]).ngroups > MOST_PAIRS:
        gaps = against_first_rivals(gaps)
    for last in longest(gaps, ["a", "b"]).to_dict("records"):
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
    last = longest(best.dropna(subset="chance"), ["line"])
    if last.empty:
        return ""
    chance = f"that of guessing, which is {last['chance'].iloc[0]:.3f}"
    above = last[last["low"] > last["chance"]]
    if above.empty:
        return f"**This task is still at chance**: no accuracy is shown to be above {chance}."
    by_metric = above.groupby("metric", sort=False)["line"].agg(list)
    parts = (f"{m} of {listed(names[line] for line in lines)}" for m, lines in by_metric.items())
    rest = (
        " The others cannot be told from chance." if set(above["line"]) < set(last["line"]) else ""
    )
    return f"These accuracies are above {chance}: {escape('; '.join(parts))}.{rest}"


def evaluations_section(tables: Tables) -> Iterator[str]:
    best, gaps, audit = (tables(f"evaluations_{name}") for name in ("best", "gaps", "audit"))
    names, shown = short_names(best), shown_metrics(best)
    yield "## Evaluations"
    yield from opening(tables)
    if len(best):
        yield (
            "The tables give the score of the best settings at their largest budget. A gap is the "
            "first side's score minus the second's, and is called real if its interval leaves out "
            "zero."
        )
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
                "comparison",
                "metric",
                "gap at the largest budget",
                "verdict",
                "budgets that show it",
            ]
            yield table(header, cells)
