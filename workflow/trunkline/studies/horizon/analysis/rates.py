"""The best learning rate between the grid's points, and its trend with the budget."""

import math
from typing import Any

import numpy as np
import pandas as pd

from trunkline.stats.intervals import t_quantile
from trunkline.studies.horizon.columns import matching

COLUMNS = ["lr_exponent", "lr_exponent_low", "lr_exponent_high", "lr_optima"]


def lr_optimum(stage: pd.DataFrame, winner: dict[str, Any]) -> float:
    """The vertex of a parabola in log lr, through the winner and the rate on each side of it.

    NaN unless those two bracket it, on the seeds that all three have.
    """
    others = {name: value for name, value in winner.items() if name != "lr"}
    runs = matching(stage, others)
    rates = sorted(set(runs["lr"]))
    at = rates.index(winner["lr"])
    if not 0 < at < len(rates) - 1:
        return math.nan
    three = runs[runs["lr"].isin(rates[at - 1 : at + 2])]
    losses = three.pivot(index="lr", columns="seed", values="loss").dropna(axis=1).mean(axis=1)
    below, here, above = losses
    if not below > here < above:
        return math.nan
    curvature, slope, _ = np.polyfit(np.log(losses.index.to_numpy(float)), losses, 2)
    return math.exp(-slope / (2 * curvature))


def lr_trend(best: pd.DataFrame) -> dict[str, float]:
    """The exponent in lr ~ D^exponent over one line's optima, with a t interval from three."""
    known = best.dropna(subset="lr_optimum")
    trend: dict[str, float] = {"lr_optima": len(known)}
    if known["tokens"].nunique() < 2:
        return trend
    x, y = (np.log(known[name].to_numpy(float)) for name in ("tokens", "lr_optimum"))
    x, y = x - x.mean(), y - y.mean()
    trend["lr_exponent"] = slope = float(x @ y / (x @ x))
    degrees = len(known) - 2
    if degrees:
        error = math.sqrt(((y - slope * x) ** 2).sum() / degrees / (x @ x))
        # Horizons share a trunk, so an optimum's error can carry on to the next. Steps see that.
        steps = np.diff(y) - slope * np.diff(x)
        carried = math.sqrt((steps @ steps) / degrees * len(steps)) / (x.max() - x.min())
        half = t_quantile(degrees) * max(error, carried)
        trend |= {"lr_exponent_low": slope - half, "lr_exponent_high": slope + half}
    return trend
