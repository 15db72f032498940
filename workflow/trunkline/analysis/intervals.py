"""The 95% confidence intervals of a mean, of a share, and of an evaluation's score.

A mean over seeds gets Student's t interval, and a share of items gets Wilson's. A score varies both
with the seed and with the items that it was taken on, so its interval has a part for each.
"""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from trunkline.sweep.verdicts import LEVEL, t_interval, t_quantile


def mean_with_interval(
    values: "pd.Series[float]", level: float = LEVEL
) -> tuple[float, float, float]:
    """Compute the mean and the ends of its t interval, which are NaN for a single value."""
    return t_interval(values.dropna().tolist(), level)


def ratio_with_interval(
    amounts: NDArray[np.float64], weights: NDArray[np.float64], level: float = LEVEL
) -> tuple[float, float, float]:
    """Compute the mean over seeds of sum(amounts) / sum(weights), with the ends of its interval.

    `amounts` is [seeds, items], and `weights` [items]. Both count as random samples. Each gives a
    t interval with its own degrees of freedom, and the two add in squares, which holds for few
    seeds too. One seed, or one item, adds nothing. With one of each, the ends are NaN.
    """
    seeds, items = amounts.shape
    mean = float(amounts.sum() / weights.sum() / seeds)
    if seeds == items == 1:
        return mean, math.nan, math.nan
    # What each cell adds to the ratio's error, to first order.
    errors = (amounts - mean * weights) / weights.mean()
    by_seed, by_item = errors.mean(axis=1), errors.mean(axis=0)
    square = 0.0
    if seeds > 1:
        square += t_quantile(seeds - 1, level) ** 2 * by_seed.var(ddof=1) / seeds
    if items > 1:
        factor, variance = t_quantile(items - 1, level) ** 2 / items, by_item.var(ddof=1)
        # The seeds' own spread already holds the noise that belongs to single cells.
        rest = errors - by_seed[:, None] - by_item
        of_cells = (rest**2).sum() / max(1, seeds - 1) / (items - 1) / seeds
        # But seeds can agree by luck, and the items alone already leave this much open.
        square = max(square + factor * max(variance - of_cells, 0.0), factor * variance)
    return mean, mean - math.sqrt(square), mean + math.sqrt(square)


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Compute Wilson's interval for a share of `count` items."""
    square = float(special.ndtri((1 + LEVEL) / 2)) ** 2 / count
    middle = (share + square / 2) / (1 + square)
    half = math.sqrt(square * share * (1 - share) + square**2 / 4) / (1 + square)
    return middle - half, middle + half
