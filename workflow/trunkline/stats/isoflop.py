"""The best model size at each budget of compute, and the power of compute as which it grows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.interpolate import Akima1DInterpolator

from trunkline.stats.fit import Array
from trunkline.stats.intervals import t_quantile

POINTS_PER_SIZE = 50
FEWEST_SIZES = 3


class Profile(NamedTuple):
    """One budget's losses, [sizes, seeds], over sizes that rise."""

    flops: float
    params: Array
    losses: Array


class Minimum(NamedTuple):
    params: float
    loss: float
    # "smallest" or "largest" if it lies at that size, so that the true one may lie beyond.
    edge: str | None


def curve(params: Array, losses: Array) -> tuple[Array, Array]:
    """Sizes and losses along Akima's interpolation in logs. A parabola would feel far sizes."""
    if len(params) < FEWEST_SIZES:
        return params, losses
    logs = np.log(params)
    steps = np.arange((len(logs) - 1) * POINTS_PER_SIZE + 1) / POINTS_PER_SIZE
    grid = np.interp(steps, np.arange(len(logs)), logs)
    return np.exp(grid), np.exp(Akima1DInterpolator(logs, np.log(losses))(grid))


def minimum(params: Array, losses: Array) -> Minimum:
    measured = int(losses.argmin())
    if measured in (0, len(params) - 1):
        edge = "largest" if measured else "smallest"
        return Minimum(float(params[measured]), float(losses[measured]), edge)
    sizes, values = curve(params, losses)
    return Minimum(float(sizes[values.argmin()]), float(values.min()), None)


class Exponent(NamedTuple):
    """best_params = scale * flops^exponent, from so many budgets."""

    exponent: float = math.nan
    exponent_low: float = math.nan
    exponent_high: float = math.nan
    scale: float = math.nan
    budgets: int = 0


def _best_logs(profiles: Sequence[Profile], seeds: Sequence[int]) -> Array:
    found = (minimum(each.params, each.losses[:, seeds].mean(axis=1)) for each in profiles)
    return np.log([best.params for best in found])


def _scatter(centred: Array, logs: Array) -> float:
    """The variance of a line's slope that the residuals of these points imply."""
    squares = centred @ centred
    residuals = logs - logs.mean() - (centred @ logs) / squares * centred
    return float(residuals @ residuals / (len(logs) - 2) / squares)


def _half_width(profiles: Sequence[Profile], seeds: list[int], centred: Array) -> float:
    """Of the exponent's interval: the seeds' variance, and what the residuals show beyond it.

    The residuals alone misjudge what the runs of a trunk share, and the seeds alone miss the
    interpolation's own error. The degrees of freedom are Satterthwaite's.
    """
    scatter = _scatter(centred, _best_logs(profiles, seeds))
    if len(seeds) == 1:
        return t_quantile(len(profiles) - 2) * math.sqrt(scatter)
    # The jackknife, since one seed alone often has its minimum at another size.
    without = np.array([_best_logs(profiles, seeds[:n] + seeds[n + 1 :]) for n in seeds])
    luck = (without - without.mean(axis=0)) * math.sqrt(len(seeds) - 1)
    of_seeds = np.mean((luck @ centred / (centred @ centred)) ** 2)
    of_curve = max(0.0, scatter - np.mean([_scatter(centred, each) for each in luck]))
    variance = float(of_seeds + of_curve)
    if not variance:
        return 0.0
    shares = np.array([of_seeds, of_curve]) / variance
    degrees = 1 / (shares**2 / [len(seeds) - 1, len(profiles) - 2]).sum()
    return t_quantile(degrees) * math.sqrt(variance)


def exponent(profiles: Sequence[Profile]) -> Exponent:
    """A line in logs through the minima that lie at no edge. All profiles have the same seeds."""
    inner = [each for each in profiles if not minimum(each.params, each.losses.mean(axis=1)).edge]
    if len(inner) < 2:
        return Exponent(budgets=len(inner))
    seeds = list(range(inner[0].losses.shape[1]))
    x, y = np.log([each.flops for each in inner]), _best_logs(inner, seeds)
    centred = x - x.mean()
    slope = float(centred @ y / (centred @ centred))
    scale = math.exp(y.mean() - slope * x.mean())
    half = _half_width(inner, seeds, centred) if len(inner) > 2 else math.nan
    return Exponent(slope, slope - half, slope + half, scale, len(inner))
