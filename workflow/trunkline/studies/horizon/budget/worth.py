"""What a run is worth to a study with a budget. `docs/budget.md` states these weights."""

import math
from collections.abc import Sequence
from typing import Any

from trunkline.studies.horizon.lines import Config

# A line's share for keeping a horizon at all, in first-seed runs at the centre.
KEPT_HORIZON = 2.0
FEWEST_HORIZONS = 3


def of_horizon(horizon: float, longest: float) -> float:
    return math.sqrt(horizon / longest)


def of_seed(rank: int) -> float:
    """The worth of a configuration's seed by its rank: 1, then 1/4, 1/9, and so on."""
    return 1 / (rank + 1) ** 2


def of_configs(configs: Sequence[Config], best: Config | None) -> list[float]:
    """The worth of each configuration: 1 at the grid's centre and at the best one so far.

    It halves with each step of the grid from the nearer of those. Words, and the absence of a
    setting, have no order: all are central, and any two are a step apart.
    """
    axes = [
        sorted(set(values), key=lambda v: (v is None, isinstance(v, str), v or 0))
        for values in zip(*configs, strict=True)
    ]

    def steps(values: list[Any], value: Any, target: Any) -> float:
        if any(other is None or isinstance(other, str) for other in values):
            return float(target not in (None, value))
        middle = (len(values) - 1) / 2 if target is None else values.index(target)
        return abs(values.index(value) - middle)

    def distance(config: Config, targets: Sequence[Any]) -> float:
        return sum(steps(*axis) for axis in zip(axes, config, targets, strict=True))

    from_centre = [distance(config, [None] * len(axes)) for config in configs]
    # An axis with an even number of values has no value at its centre.
    nearest = min(from_centre)
    from_best = [distance(config, best) if best else math.inf for config in configs]
    return [2 ** -min(a - nearest, b) for a, b in zip(from_centre, from_best, strict=True)]
