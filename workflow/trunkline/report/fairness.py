"""Whether the things that a sweep compares met on equal terms, and what to do where they did not.

A comparison is fair if both sides have equal budgets, one measure, as much tuning, and no winner at
the edge of the values that they tried. The sides are the lines whose gaps the study asks about, and
also the methods within one line's grid, such as LoRA and none. Tuning is counted in the study's own
grids, since what a search leaves out or adds is our choice. Each `Fault` comes with its remedy.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from trunkline.analysis.columns import (
    by_line,
    horizon_words,
    is_forecast,
    is_modelled,
    lacks_a_shared_measure,
    line_label,
    matching,
)
from trunkline.analysis.winners import edge_settings, edges_of, methods, winning_config
from trunkline.report.prose import code, escape, listed
from trunkline.spec.functions import OPTION
from trunkline.sweep.scales import lattice
from trunkline.sweep.verdicts import are_equal_budgets

# A first search for the lr goes in steps of this factor.
LR_STEP = 3
FAIR = (
    "The comparison was fair: each side had an equal budget, the same measure and as much tuning, "
    "and no best setting lies at the edge of its grid."
)


class Fault(NamedTuple):
    """Something that weakens an answer. Both sentences are in Markdown."""

    complaint: str
    remedy: str
    # Whether it favours one side of a comparison.
    tilts: bool = True


class Edge(NamedTuple):
    """A best value that is the lowest or highest tried, and the next values beyond it."""

    setting: str
    whose: str
    horizon: float
    beyond: list[float]
    # Whether the search had those values to choose from, and left them out.
    is_skipped: bool
    is_compared: bool


def _numbers(cells: "pd.Series[Any]") -> list[float]:
    """List the distinct numbers among some cells, in order. If all are whole, they are integers."""
    values = sorted(set(pd.to_numeric(cells, errors="coerce").dropna().tolist()))
    return list(map(int, values)) if all(value % 1 == 0 for value in values) else values


def _beyond(name: str, own: float, tried: Sequence[float], grid: Sequence[float]) -> list[float]:
    """Suggest the neighbours of a best value that were not `tried`, spaced like its `grid`."""
    if len(grid) < 2:
        return [float(f"{rate:.3g}") for rate in (own / LR_STEP, own * LR_STEP)]
    values = lattice(name, grid)
    lower = [value for value in values if value < own] if own <= tried[0] else []
    higher = [value for value in values if value > own] if own >= tried[-1] else []
    return [*lower[-1:], *higher[:1]]


@dataclass(frozen=True)
class Fairness:
    runs: pd.DataFrame
    best: pd.DataFrame
    # The rows of the comparison that the study asks about.
    gaps: pd.DataFrame
    tuned: list[str]
    # How to get equal budgets, and the key that a grid has for a column.
    equal_budgets: str = "Give the `horizons` in tokens or FLOPs."
    key_of: Callable[[str], str] = lambda column: column.removeprefix(OPTION)
    # The columns that say how much a run trains, and on what. To vary those is not to tune.
    amounts: Collection[str] = ()

    def faults(self) -> list[Fault]:
        found = [*self._tuning(), *self._budgets(), *self._twins(), *self._edge_faults()]
        if lacks_a_shared_measure(self.runs):
            complaint = "Runs that validate on different data or tokens cannot be ranked."
            remedy = (
                "Score all runs on the same text: add `evaluations: {shared: {files: "
                "held_out.txt}}` if the study has none, and rank by it with `choose_by: shared`."
            )
            found.insert(0, Fault(complaint, remedy))
        return found

    def _methods(self, line: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Divide a line's runs by their method, each under the words that set it apart."""
        settings = [name for name in self.tuned if name not in self.amounts]
        apart = [name for name in settings if methods(line, [name]).nunique() > 1]
        groups = [rows for _, rows in line.groupby(methods(line, apart), sort=False)]

        def words(cells: "pd.Series[Any]") -> str:
            key = self.key_of(str(cells.name))
            if pd.isna(cells.iloc[0]) or cells.iloc[0] == "":
                return f"no {key}"
            return (
                f"a {key}" if _numbers(cells) or cells.nunique() > 1 else f"{key} {cells.iloc[0]}"
            )

        return {listed(words(rows[name]) for name in apart): rows for rows in groups}

    def _grid_size(self, runs: pd.DataFrame) -> int:
        """Count the configurations that the study gave one method, or else those that it tried."""
        if "grid_configs" in runs:
            return int(runs["grid_configs"].max())
        return len(runs[self.tuned].drop_duplicates()) if self.tuned else 1

    def _tuning(self) -> Iterator[Fault]:
        # A search with a model gives every line an equal effort, whatever its grid.
        if is_modelled(self.runs):
            return
        of_lines, unequal = {}, []
        for names, line in by_line(self.runs):
            sizes = {name: self._grid_size(rows) for name, rows in self._methods(line).items()}
            of_lines[line_label(names)] = sum(sizes.values())
            whose = f" of {line_label(names)}" if line_label(names) else ""
            unequal.append({f"the runs{whose} with {name}": n for name, n in sizes.items()})
        pairs = self.gaps[["a", "b"]].drop_duplicates().to_numpy()
        apart = (pair for pair in pairs if of_lines[pair[0]] != of_lines[pair[1]])
        unequal.append({name: of_lines[name] for pair in apart for name in pair})
        for sizes in unequal:
            if len(set(sizes.values())) > 1:
                each = listed(f"{number} for {escape(name)}" for name, number in sizes.items())
                yield Fault(
                    f"The tuning was unequal, which favours whichever tried more configurations: "
                    f"{each}.",
                    f"Give each side a `grid` of {max(sizes.values())} configurations.",
                )

    def _budgets(self) -> Iterator[Fault]:
        if "flops" in self.runs:
            return
        found, tilts = [], False
        for names, line in by_line(self.runs):
            tokens = line.loc[line["horizon"] == line["horizon"].max(), "tokens"].dropna()
            if len(tokens) and not are_equal_budgets(tokens.min(), tokens.max()):
                whose = f" of {escape(line_label(names))}" if line_label(names) else ""
                span = f"{tokens.min():,.0f} to {tokens.max():,.0f}"
                found.append(f"the configurations{whose} train on {span} tokens")
                tilts = tilts or all(line[name].nunique(dropna=False) == 1 for name in self.amounts)
        for row in self.gaps.groupby(["a", "b"], sort=False).tail(1).to_dict("records"):
            if pd.isna(row["tokens_a"]) or pd.isna(row["tokens_b"]):
                continue
            if not are_equal_budgets(row["tokens_a"], row["tokens_b"]):
                a, b = (f"{escape(row[end])} on {row[f'tokens_{end}']:,.0f}" for end in "ab")
                found.append(f"it trains {b} tokens and {a}")
                tilts = True
        if found:
            yield Fault(
                f"The budgets are unequal: {listed(found, most=2)}.", self.equal_budgets, tilts
            )

    def _twins(self) -> Iterator[Fault]:
        seen: dict[frozenset[str], str] = {}
        for names, line in by_line(self.runs):
            identities, label = frozenset(line.get("identity", ())) - {""}, line_label(names)
            if identities and seen.setdefault(identities, label) != label:
                both = f"{escape(seen[identities])} and {escape(label)}"
                remedy = f"Check that the entries of {both} change what you meant."
                yield Fault(f"{both} are the same runs under two names.", remedy)

    def _edges(self) -> Iterator[Edge]:
        """Find the edges of each winner, and at the last horizon those of each method's best."""
        compared = {*self.gaps["a"], *self.gaps["b"]}
        for names, winners in by_line(self.best):
            label, line = line_label(names), matching(self.runs, names)
            if is_forecast(line):
                continue
            sides = self._methods(line)
            bests = [(row, edges_of(row), line) for row in winners.to_dict("records")]
            if len(sides) > 1:
                bests, last = [], winners["horizon"].max()
                for own in sides.values():
                    rung = own[own["horizon"] == last]
                    config = winning_config(rung, self.tuned) if len(rung) else None
                    if config:
                        edges = edge_settings(own, rung, config)
                        bests.append((config | {"horizon": last}, edges, own))
            for row, edges, own in bests:
                method = next((name for name, rows in sides.items() if rows is own), "")
                whose = " with ".join(filter(None, [label or (method and "the runs"), method]))
                if "lr" not in edges and own["lr"].nunique() == 1:
                    edges = [*edges, "lr"]
                for name in (name for name in edges if name not in self.amounts):
                    near = own[own["horizon"] == row["horizon"]] if name == "lr" else own
                    grid = _numbers(own[name])
                    values = _beyond(name, float(row[name]), _numbers(near[name]), grid)
                    is_skipped = set(values) <= set(grid)
                    is_compared = bool(method) or label in compared
                    # At the end of a setting's range there is nothing more to try.
                    if values:
                        yield Edge(name, whose, row["horizon"], values, is_skipped, is_compared)

    def _edge_faults(self) -> Iterator[Fault]:
        groups: dict[tuple[str, bool], list[Edge]] = {}
        for edge in self._edges():
            groups.setdefault((edge.setting, edge.is_skipped), []).append(edge)
        for (setting, is_skipped), edges in groups.items():
            key = self.key_of(setting)
            whose = listed(map(escape, dict.fromkeys(edge.whose for edge in edges if edge.whose)))
            subject = f"The best {escape(key)}{whose and ' of '}{whose}"
            horizons = sorted({edge.horizon for edge in edges})
            if len(horizons) < self.best["horizon"].nunique():
                subject += f", at horizon {listed(map(horizon_words, horizons))},"
            beyond = sorted({value for edge in edges for value in edge.beyond})
            values = listed((code(f"{value:.10g}") for value in beyond), most=len(beyond))
            if is_skipped:
                complaint = f"{subject} has a neighbour that the search left out there."
                remedy = f"`prune: none` with no `budget` also tries {code(key)} at {values}."
            elif all(line[setting].nunique() == 1 for _, line in by_line(self.runs)):
                complaint = f"The {escape(key)} was not tuned, and a better one may exist."
                remedy = f"Tune {code(key)}: add {values} to its values in the `grid`."
            else:
                complaint = f"{subject} is at an edge of the values tried."
                remedy = (
                    f"Widen the search for {code(key)}: add {values} to its values in the `grid`."
                )
            yield Fault(complaint, remedy, not is_skipped and any(e.is_compared for e in edges))
