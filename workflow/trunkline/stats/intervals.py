"""Student's t, at the one level that every interval has."""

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
