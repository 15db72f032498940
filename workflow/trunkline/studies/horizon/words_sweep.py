"""A sweep's tables as the summary reads them: with short names, and with the pairs that matter."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from trunkline.report.blocks import Side, side
from trunkline.report.prose import Tables, escape, listed
from trunkline.studies.horizon.analysis.comparison import against_the_baseline
from trunkline.studies.horizon.analysis.edges import tuned_edges
from trunkline.studies.horizon.analysis.fairness import unfairness
from trunkline.studies.horizon.columns import (
    Names,
    are_equal_budgets,
    by_line,
    compared_columns,
    differing,
    horizon_words,
    line_label,
    matching,
    measure_in,
    ranked,
)
from trunkline.studies.horizon.lines import ENTRIES

Row = dict[Any, Any]
# The name of a line that needs none, since there is no other.
ALONE = "this sweep"
# A token costs more FLOPs than this, and a model has more parameters.
UNITS_APART = 10


def horizon_unit(horizon: float, tokens: float) -> str:
    """What a horizon counts, as told by the tokens that it stands for."""
    if horizon > UNITS_APART * tokens:
        return "FLOPs"
    return "tokens per parameter" if tokens > UNITS_APART * horizon else "tokens"


def budget_words(horizon: float, tokens: float, other_tokens: float | None = None) -> str:
    """A budget with its unit. `other_tokens` are those of the other side of a comparison."""
    unit = horizon_unit(horizon, tokens)
    is_shared = other_tokens is None or are_equal_budgets(tokens, other_tokens)
    if unit == "tokens per parameter" and is_shared:
        return f"{tokens:,.0f} tokens"
    if unit == "tokens":
        return f"{horizon:,.0f} tokens"
    return f"{horizon_words(horizon)} {unit}"


def gap_side(row: Row) -> Side:
    """Whether b's loss is shown to be below a's or above it."""
    return side(row["gap_low"], row["gap_high"])


@dataclass(frozen=True)
class SweepResults:
    """The tables of a sweep, without the names that all its lines share."""

    tables: Tables

    @cached_property
    def varied(self) -> list[str]:
        """The kinds of name in which lines differ, such as "optimizer"."""
        runs = self.tables("horizon_runs")
        return [part for part in compared_columns(runs) if runs[part].nunique() > 1]

    @cached_property
    def _short_labels(self) -> dict[str, str]:
        lines = (names for names, _ in by_line(self.tables("horizon_runs")))
        return {line_label(each): ", ".join(each[part] for part in self.varied) for each in lines}

    def table(self, name: str) -> pd.DataFrame:
        table = self.tables(name)
        if "a" in table:
            return table.assign(**{end: table[end].map(self._short_labels) for end in "ab"})
        shared = [part for part in compared_columns(table) if part not in self.varied]
        table = table.drop(columns=shared)
        return table if compared_columns(table) else table.assign(method=ALONE)

    @cached_property
    def runs(self) -> pd.DataFrame:
        return ranked(self.table("horizon_runs"))

    @cached_property
    def best(self) -> pd.DataFrame:
        return self.table("horizon_best")

    @cached_property
    def lines(self) -> dict[str, Names]:
        return {line_label(names): names for names, _ in by_line(self.runs)}

    @property
    def subject(self) -> str:
        """What is compared, as in "optimizers and models"."""
        return listed(ENTRIES[part] for part in self.varied)

    @property
    def measure(self) -> str:
        """What the runs are ranked by, in Markdown."""
        chosen = measure_in(self.runs)
        if chosen:
            return f'loss on the evaluation "{escape(chosen.evaluation)}"'
        return "validation loss"

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """The table of gaps, with the `part` in which each pair differs and both names for it."""
        rows = self.table("horizon_comparison")
        added = []
        for a, b in zip(rows["a"], rows["b"], strict=True):
            (part,) = differing(self.lines[a], self.lines[b])
            added.append([part, self.lines[a][part], self.lines[b][part]])
        return rows.join(pd.DataFrame(added, rows.index, ["part", "name_a", "name_b"]))

    @cached_property
    def asked(self) -> pd.DataFrame:
        """The gaps that answer the study's question.

        Models are sizes to try something at, unless nothing else is compared.
        """
        rows = against_the_baseline(self.runs, self.comparison)
        is_size = rows["part"] == "model"
        if len(self.table("horizon_isoflop")) or not is_size.all():
            rows = rows[~is_size]
        return rows.dropna(subset="gap")

    @cached_property
    def edges(self) -> dict[str, list[str]]:
        """For each tuned setting, the lines that have a winner at its edge."""
        found: dict[str, list[str]] = {}
        for names, winners in by_line(self.best):
            for setting in tuned_edges(matching(self.runs, names), winners):
                found.setdefault(setting, []).append(line_label(names))
        return found

    @cached_property
    def contests(self) -> pd.DataFrame:
        """The gaps that have to be fair. Sizes that are not asked about may differ in tokens."""
        rows = self.comparison.dropna(subset="tokens_b")
        if "flops" in self.runs or (self.asked["part"] == "model").any():
            return rows
        is_equal = list(map(are_equal_budgets, rows["tokens_a"], rows["tokens_b"]))
        return rows[(rows["part"] != "model") | pd.Series(is_equal, rows.index, bool)]

    @cached_property
    def faults(self) -> list[str]:
        """What tilts the contest, in Markdown. Edges are told in few sentences."""
        others = unfairness(self.runs, self.best.assign(edge_settings=""), self.contests)
        found = list(map(escape, others))
        if self.varied:
            found += self._edge_sentences()
        return found

    def _edge_sentences(self) -> Iterator[str]:
        settings: dict[tuple[str, ...], list[str]] = {}
        for setting, labels in self.edges.items():
            settings.setdefault(tuple(labels), []).append(escape(setting))
        for lines, names in settings.items():
            whose = listed(map(escape, lines))
            if len(self.varied) > 1:
                whose = f"{len(lines)} of {len(self.lines)} combinations of {listed(self.varied)}"
            yield (
                f"For {whose}, the best value of {listed(names)} is at some "
                "budget the lowest or highest that was tried, so more tuning could change the "
                "result."
            )
