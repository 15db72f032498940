"""How many times fewer tokens one line needs for another's loss, seed by seed."""

import math

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from trunkline.stats.fit import Array
from trunkline.stats.intervals import mean_with_interval


def tokens_for(loss: float, tokens: Array, losses: Array) -> float:
    """Where a line's losses reach this one, by a monotone cubic in log tokens.

    NaN unless they fall at every horizon and bracket it, since nothing is extrapolated.
    """
    if len(tokens) < 2 or not (np.diff(losses) < 0).all() or not losses[-1] <= loss <= losses[0]:
        return math.nan
    return math.exp(PchipInterpolator(-losses, np.log(tokens))(-loss))


def ratio_from_logs(logs: "pd.Series[float]") -> tuple[float, float, float]:
    """The geometric mean of some ratios with the ends of its t interval, from their logarithms."""
    mean, low, high = np.exp(mean_with_interval(logs))
    return float(mean), float(low), float(high)
