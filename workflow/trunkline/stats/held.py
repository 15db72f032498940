"""The fit L = E + A D^-alpha with E or alpha held at a value, which leaves a straight line."""

import math
from typing import Literal, NamedTuple

import numpy as np

from trunkline.stats.fit import Array, Curve


class Hold(NamedTuple):
    name: Literal["E", "alpha"]
    value: float


class HeldFit:
    """It gives no intervals, since those would take the held value for certain."""

    at_bound = False

    def __init__(self, tokens: Array, losses: Array, hold: Hold) -> None:
        if hold.name == "E":
            slope, intercept = np.polyfit(np.log(tokens), np.log(losses - hold.value), 1)
            self.curve = Curve(hold.value, math.exp(intercept), -float(slope))
        else:
            # In units of the shortest horizon, so that no power underflows.
            scale, floor = np.polyfit((tokens / tokens[0]) ** -hold.value, losses, 1)
            self.curve = Curve(float(floor), float(scale * tokens[0] ** hold.value), hold.value)
        self.degrees_of_freedom = len(tokens) - 2

    def alpha_interval(self) -> tuple[float, float]:
        return math.nan, math.nan

    def band(self, tokens: Array) -> Array:
        return np.full((2, len(tokens)), math.nan)


def held_fit_if_possible(tokens: Array, losses: Array, hold: Hold) -> HeldFit | None:
    """The fit to [horizons, seeds], or None with one horizon or a loss that does not fall."""
    mean = losses.mean(axis=1)
    return HeldFit(tokens, mean, hold) if len(tokens) > 1 and mean[-1] < mean[0] else None
