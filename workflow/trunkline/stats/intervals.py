"""Student's t and Wilson's interval, at the one level that every interval has."""

import math

import pandas as pd
from scipy import special

LEVEL = 0.95


def t_quantile(degrees: float) -> float:
    return float(special.stdtrit(degrees, (1 + LEVEL) / 2))


def mean_with_interval(values: "pd.Series[float]") -> tuple[float, float, float]:
    """The mean, and the ends of its interval, which are NaN for a single value."""
    mean, count = float(values.mean()), len(values)
    half = t_quantile(count - 1) * values.std() / math.sqrt(count) if count > 1 else math.nan
    return mean, mean - half, mean + half


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's interval for a share of so many items."""
    square = float(special.ndtri((1 + LEVEL) / 2)) ** 2 / count
    middle = (share + square / 2) / (1 + square)
    half = math.sqrt(square * share * (1 - share) + square**2 / 4) / (1 + square)
    return middle - half, middle + half
