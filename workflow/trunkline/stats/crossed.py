"""An interval for a measure that varies with the seed and with the items that it was taken on."""

import math

import numpy as np
from numpy.typing import NDArray

from trunkline.stats.intervals import t_quantile


def ratio_with_interval(
    amounts: NDArray[np.float64], weights: NDArray[np.float64]
) -> tuple[float, float, float]:
    """The mean over seeds of sum(amounts) / sum(weights), with the ends of its interval.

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
        square += t_quantile(seeds - 1) ** 2 * by_seed.var(ddof=1) / seeds
    if items > 1:
        variance = by_item.var(ddof=1)
        if seeds > 1:
            # The seeds' own spread already holds the noise that belongs to single cells.
            rest = errors - by_seed[:, None] - by_item
            variance -= (rest**2).sum() / (seeds - 1) / (items - 1) / seeds
        square += t_quantile(items - 1) ** 2 * max(variance, 0.0) / items
    return mean, mean - math.sqrt(square), mean + math.sqrt(square)
