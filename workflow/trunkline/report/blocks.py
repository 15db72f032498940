"""The blocks that a summary opens with, and the rule by which they may claim a difference.

A kind's `words` yields these among its other blocks. The summary gathers them at its top.
"""

from collections.abc import Iterable
from typing import Literal

import pandas as pd

from trunkline.report.prose import code

# Where an interval lies against a value. Without an interval, the matter is untested.
Side = Literal["below", "above", "tie", "untested"]
# With two seeds, a t interval is over three times as wide as with three.
ENOUGH_SEEDS = 3
REAL = (
    "A difference counts only if its 95% interval leaves out zero. Where two things are truly "
    "equal, one interval in twenty still does that."
)
TIE = "A tie means that the data cannot tell the two apart, and not that they are equal."


class Answer(str):
    """A paragraph or a list that answers the study's question."""


class Doubt(str):
    """One item under "How sure it is"."""


class NextStep(str):
    """One item under "What to run next"."""


def side(low: float, high: float, of: float = 0.0) -> Side:
    """Whether an interval lies below a value, above it, or holds it."""
    if pd.isna(low) or pd.isna(high):
        return "untested"
    if high < of:
        return "below"
    return "above" if low > of else "tie"


def seeds_key(key: str, kept: Iterable[int], taken: Iterable[int], total: int) -> str:
    """A key such as `seeds: [1, 2, 3]`: the kept seeds, and new ones up to `total`."""
    seeds = sorted({int(seed) for seed in kept})
    first = int(max(taken)) + 1
    seeds += range(first, first + total - len(seeds))
    return code(f"{key}: {seeds}")
