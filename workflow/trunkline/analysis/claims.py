"""A claim: that one thing differs from another in some quantity, by how much, and how surely.

Every kind of study states its findings as claims. A table's row holds a claim's numbers and its
verdict, which `gap_cells` works out with `verdict_of`. The summary, the LaTeX tables and the
figures read that row and work out nothing themselves, so they cannot disagree.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from trunkline.sweep.verdicts import (
    ENOUGH_SEEDS,
    LEVEL,
    Verdict,
    t_interval,
    t_quantile,
    verdict_of,
)

# Beyond this many seeds, an estimate of how many would decide a claim says nothing.
MOST_SEEDS = 100


class Quantity(NamedTuple):
    """What a claim is about, such as the validation loss in nats."""

    name: str
    unit: str = ""
    # The sign of a change for the better, or 0 if that is not known.
    better: int = -1
    # What the change is called. Any but a gap is a factor, so that 1 is no change.
    change: str = "gap"


class Claim(NamedTuple):
    """How b stands to a. A number that it lacks, as one seed lacks an interval, is NaN."""

    quantity: Quantity
    a: str
    b: str
    estimate: float
    low: float
    high: float
    verdict: Verdict
    # How many things the interval is over, and what those are.
    size: int
    over: str = "seed"
    value_a: float = math.nan
    value_b: float = math.nan
    margin: float = math.nan
    seeds_needed: float = math.nan

    @classmethod
    def of_gap(cls, quantity: Quantity, row: Mapping[Any, Any]) -> "Claim":
        """Read a row that has the cells of `gap_cells`, and the names `a` and `b`."""
        numbers = (row[name] for name in ("gap", "gap_low", "gap_high", "verdict", "seeds"))
        more = {name: row[name] for name in ("value_a", "value_b", "margin", "seeds_needed")}
        return cls(quantity, row["a"], row["b"], *numbers, **more)

    @classmethod
    def of_interval(
        cls, quantity: Quantity, a: str, b: str, row: Mapping[Any, Any], column: str, size: int
    ) -> "Claim":
        """Judge the number under `column` by the interval that stands beside it."""
        estimate, low, high = (float(row[column + end]) for end in ("", "_low", "_high"))
        none = 0 if quantity.change == "gap" else 1
        verdict = verdict_of(low - none, high - none, quantity.better)
        return cls(quantity, a, b, estimate, low, high, verdict, size)


def level_among(claims: int, level: float = LEVEL) -> float:
    """Find the level at which so many claims together err as seldom as one, after Bonferroni."""
    return 1 - (1 - level) / max(1, claims)


def seeds_needed(
    gap: float, sd: float, level: float, margin: float | None = None, rest: float = 0.0
) -> int:
    """Estimate the seeds that would decide a gap, if it and the seeds' sd stay as they are.

    `rest` is the half-width that no seed takes away. The count stops just past `MOST_SEEDS`.
    """
    room = max(abs(gap), (margin or 0) - abs(gap))
    for count in range(ENOUGH_SEEDS, MOST_SEEDS + 1):
        if math.hypot(t_quantile(count - 1, level) * sd / math.sqrt(count), rest) < room:
            return count
    return MOST_SEEDS + 1


GAP_COLUMNS = ["seeds", "gap", "gap_low", "gap_high"]
VERDICT_COLUMNS = ["verdict", "value_a", "value_b", "margin", "seeds_needed"]


def gap_cells(
    a: "pd.Series[float]", b: "pd.Series[float]", level: float = LEVEL, margin: float | None = None
) -> dict[str, Any]:
    """Set b's losses against a's, on the seeds with which both have one. Both are by seed."""
    gaps = (b - a).dropna()
    gap, low, high = t_interval(gaps.tolist(), level)
    verdict = verdict_of(low, high, margin=margin)
    cells: dict[str, Any] = {"seeds": len(gaps), "gap": gap, "gap_low": low, "gap_high": high}
    cells |= {"value_a": a[gaps.index].mean(), "value_b": b[gaps.index].mean()}
    is_open = verdict == "undecided" and low < high
    needed = seeds_needed(gap, gaps.std(), level, margin) if is_open else math.nan
    return cells | {"verdict": verdict, "margin": margin or math.nan, "seeds_needed": needed}
