"""The winners' scores with their intervals, and the gaps between lines. A gap is b minus a."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline.stats.crossed import ratio_with_interval
from trunkline.stats.intervals import share_interval
from trunkline.studies.evaluations.scored_runs import Point, ScoredRuns
from trunkline.studies.horizon.columns import are_equal_budgets, differing, line_label

ACCURACIES = ("acc", "acc_norm")
# The rule of three: what none of n items shows can still hold for 3 / n of all.
UNSEEN_ITEMS = 3
Row = dict[str, Any]


@dataclass(frozen=True)
class Measured:
    """One metric of one evaluation at one point."""

    point: Point
    # By seed, each item's amount. The weights are the same for every seed.
    amounts: dict[int, NDArray[np.float64]]
    weights: NDArray[np.float64]
    chance: float

    @property
    def values(self) -> dict[int, float]:
        return {seed: float(row.sum() / self.weights.sum()) for seed, row in self.amounts.items()}

    def without_items(self) -> "Measured":
        """The same as one item, for a function whose items differ from run to run."""
        amounts = {seed: np.array([value]) for seed, value in self.values.items()}
        return Measured(self.point, amounts, np.ones(1), self.chance)


def measured(point: Point, scored: ScoredRuns, evaluation: str, metric: str) -> Measured | None:
    """None if no seed of the point has a finite value."""
    runs = {seed: scored[run].get(evaluation) for seed, run in point.runs.items()}
    finite = {
        seed: run
        for seed, run in runs.items()
        if run and run.result["metrics"].get(metric) is not None
    }
    if not finite:
        return None
    items = {seed: run.items(metric) for seed, run in finite.items()}
    weights = next(iter(items.values()))[1]
    if not all(np.array_equal(each[1], weights) for each in items.values()):
        items = {
            seed: np.array([[each[0].sum() / each[1].sum()], [1]]) for seed, each in items.items()
        }
        weights = np.ones(1)
    chance = next(iter(finite.values())).result.get("chance") if metric in ACCURACIES else None
    amounts = {seed: each[0] for seed, each in items.items()}
    return Measured(point, amounts, weights, chance or math.nan)


def level_row(each: Measured) -> Row:
    """A point's mean, whose interval with one seed is that of its items alone."""
    mean, low, high = ratio_with_interval(np.stack(list(each.amounts.values())), each.weights)
    if not math.isnan(each.chance):
        # A few items that are all right have no spread, and still prove little.
        least, most = share_interval(mean, len(each.weights))
        low, high = np.clip([np.fmin(low, least), np.fmax(high, most)], 0, 1)
    sizes = {"seeds": len(each.amounts), "items": len(each.weights)}
    return sizes | {"mean": mean, "low": low, "high": high, "chance": each.chance}


def _are_compared(a: Point, b: Point, metric: str) -> bool:
    """Whether two points differ in one name only, at equal tokens, and in the same unit.

    A fine-tune is compared with its base.
    """
    if b.base == a:
        return True
    if a.horizon is None or a.horizon != b.horizon:
        return False
    apart = differing(a.names, b.names)
    is_per_token = apart == ["tokenizer"] and metric == "loss"
    is_equal = a.in_flops or are_equal_budgets(a.tokens, b.tokens)
    return len(apart) == 1 and is_equal and not is_per_token


def gap_rows(points: Sequence[Measured], metric: str) -> Iterator[Row]:
    for a, b in itertools.combinations(points, 2):
        if b.point.base == a.point:
            # The base is the same for every seed.
            a = replace(a, amounts=dict.fromkeys(b.amounts, a.amounts[0]))
        seeds = sorted(a.amounts.keys() & b.amounts.keys())
        if not (seeds and _are_compared(a.point, b.point, metric)):
            continue
        if not np.array_equal(a.weights, b.weights):
            a, b = a.without_items(), b.without_items()
        gaps = np.stack([b.amounts[seed] - a.amounts[seed] for seed in seeds])
        gap, low, high = ratio_with_interval(gaps, a.weights)
        if not math.isnan(a.chance):
            half = max(high - gap, UNSEEN_ITEMS / len(a.weights))
            low, high = gap - half, gap + half
        if len(seeds) == 1:
            # Items alone would call the luck of one seed a difference.
            low = high = math.nan
        row: Row = {"a": line_label(a.point.names), "b": line_label(b.point.names)}
        row |= {"horizon": b.point.horizon, "tokens": b.point.tokens}
        row |= {"seeds": len(seeds), "items": len(a.weights)}
        yield row | {"gap": gap, "gap_low": low, "gap_high": high}
