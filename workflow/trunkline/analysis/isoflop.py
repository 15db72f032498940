"""An IsoFLOP study: the best size at each budget of compute, and how that size grows.

At each budget the losses are interpolated over the sizes, and the lowest point is the best size. A
straight line in logs through those minima gives the power of compute as which it grows. A budget
whose lowest loss is at its smallest or largest size is left out of that line.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import Akima1DInterpolator

from trunkline.analysis.columns import Names, by_active_size, by_line, leading, line_label
from trunkline.analysis.power_law import Array
from trunkline.analysis.winners import judging_runs, winning_runs
from trunkline.sweep.verdicts import t_quantile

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
    """Interpolate losses over sizes, by Akima's method in logs. Far sizes would bias a parabola."""
    if len(params) < FEWEST_SIZES:
        return params, losses
    logs = np.log(params)
    steps = np.arange((len(logs) - 1) * POINTS_PER_SIZE + 1) / POINTS_PER_SIZE
    grid = np.interp(steps, np.arange(len(logs)), logs)
    return np.exp(grid), np.exp(Akima1DInterpolator(logs, np.log(losses))(grid))


def minimum(params: Array, losses: Array) -> Minimum:
    """Find the size with the lowest loss: interpolated, unless it is the smallest or largest."""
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
    """Estimate the variance of a line's slope from the residuals of these points."""
    squares = centred @ centred
    residuals = logs - logs.mean() - (centred @ logs) / squares * centred
    return float(residuals @ residuals / (len(logs) - 2) / squares)


def _half_width(profiles: Sequence[Profile], seeds: list[int], centred: Array) -> float:
    """Compute half the exponent's interval, from the seeds' variance and the residuals' excess.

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
    """Fit a line in logs through the minima at no edge. All profiles have the same seeds."""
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


COLUMNS = ["flops", "best_params", "best_loss", "at_edge", "sizes", "size_to_add"]
FIT_COLUMNS = list(Exponent._fields)


class IsoFlop:
    """One line's winners over sizes and budgets."""

    def __init__(self, names: Names, won: pd.DataFrame) -> None:
        """`won` has the flops, params, seed and loss of the winning runs."""
        self.names, self.label = names, line_label(names)
        by_seed = won.groupby(["flops", "params", "seed"])["loss"].mean().unstack()
        by_seed = by_seed.dropna(how="all")
        # Seeds tell of noise only if each has every point.
        losses = by_seed if by_seed.notna().all(axis=None) else by_seed.mean(axis=1).to_frame()
        self.profiles = [
            Profile(
                rows.index[0][0], rows.index.get_level_values(1).to_numpy(float), rows.to_numpy()
            )
            for _, rows in losses.groupby("flops")
        ]
        self.fit = exponent(self.profiles)

    def rows(self) -> Iterator[dict[str, Any]]:
        for flops, params, losses in self.profiles:
            best = minimum(params, losses.mean(axis=1))
            # One more step of the sizes' own spacing, beyond the edge.
            step = (params[-1] / params[0]) ** (1 / (len(params) - 1)) if len(params) > 1 else 2
            beyond = {"smallest": best.params / step, "largest": best.params * step, None: None}
            yield {
                "flops": flops,
                "best_params": best.params,
                "best_loss": best.loss,
                "at_edge": best.edge is not None,
                "sizes": len(params),
                "size_to_add": beyond[best.edge],
            }


def isoflops(runs: pd.DataFrame, best: pd.DataFrame) -> list[IsoFlop]:
    """Make an `IsoFlop` for each set of lines with FLOP budgets that differ only in their model."""
    if "flops" not in runs or "model" not in runs:
        return []
    won = (
        judging_runs(winning_runs(runs, best))
        .dropna(subset=["flops", "loss"])
        .drop(columns="model")
    )
    return [
        IsoFlop(names, rows)
        for names, rows in by_line(by_active_size(won))
        if rows["params"].nunique() > 1
    ]


def isoflop_tables(runs: pd.DataFrame, best: pd.DataFrame) -> dict[str, pd.DataFrame]:
    lines = isoflops(runs, best)
    minima = [line.names | row for line in lines for row in line.rows()]
    fits = [line.names | line.fit._asdict() for line in lines]
    return {
        "horizon_isoflop": leading(minima, ["method", *COLUMNS]),
        "horizon_isoflop_fit": leading(fits, ["method", *FIT_COLUMNS]),
    }
