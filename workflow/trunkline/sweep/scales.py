"""The scale on which a setting is tuned, and the values that continue a grid along it.

Most settings are tuned in ratios, a decay such as beta2 in ratios of 1 - beta2, and a word on no
scale at all. `extend` and the model of the loss both take their steps from here. The arithmetic is
decimal, so that every machine comes to the same values.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from decimal import Context, Decimal
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from trunkline.spec.settings import BY_NAME

Scale = Literal["log", "complement", "linear", "choice"]
# Decays of a moving average. What counts is the length of their memory, 1 / (1 - value).
DECAYS = ("beta1", "beta2", "beta3", "momentum")
# Beyond this many units, a gap between two values says no more about their losses.
WIDEST_GAP = 3.0
# How far a setting may go beyond each end of its grid.
MOST_STEPS = 10
DIGITS, THREE_DIGITS = Context(prec=20), Context(prec=3)


@functools.lru_cache(maxsize=4096)
def log2(value: float) -> float:
    """The logarithm to base two, with the same bits on every machine."""
    return float(DIGITS.divide(DIGITS.ln(Decimal(value)), DIGITS.ln(Decimal(2))))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def scale_of(name: str, values: Sequence[Any]) -> Scale:
    if not all(map(is_number, values)):
        return "choice"
    if min(values) < 0:
        return "linear"
    return "complement" if name in DECAYS and max(values) < 1 else "log"


def _gaps(scale: Scale, values: Sequence[float]) -> list[float]:
    """Measure the gaps between sorted values: in doublings, or on a linear scale in usual steps."""
    if scale == "linear":
        gaps = [b - a for a, b in itertools.pairwise(values)]
        usual = statistics.median(gaps)
        return [gap / usual for gap in gaps]
    if scale == "complement":
        return [log2((1 - a) / (1 - b)) for a, b in itertools.pairwise(values)]
    gaps = [log2(b / a) for a, b in itertools.pairwise(values) if a]
    if values[0] == 0:
        # Zero has no logarithm, and stands one usual step below the rest.
        gaps.insert(0, statistics.median(gaps or [1.0]))
    return gaps


def positions(scale: Scale, values: Sequence[float]) -> list[float]:
    """Place two or more sorted values around the middle of their range.

    A unit is a doubling, unless the grid says otherwise. Whoever takes wider steps expects less of
    each, and whoever tunes within a narrow range expects that range to matter.
    """
    gaps = _gaps(scale, values)
    unit = min(max(1.0, statistics.median_low(gaps)), math.fsum(gaps) / min(len(gaps), 2))
    places = [0.0, *itertools.accumulate(min(gap / unit, WIDEST_GAP) for gap in gaps)]
    return [place - places[-1] / 2 for place in places]


def _next(scale: Scale, inner: Decimal, edge: Decimal, steps: int) -> Decimal:
    if scale == "linear":
        return edge + steps * (edge - inner)
    if scale == "complement":
        return 1 - THREE_DIGITS.plus(_next("log", 1 - inner, 1 - edge, steps))
    return edge * (edge / inner) ** steps


def onward(scale: Scale, inner: float, edge: float) -> list[float]:
    """List the values that follow a grid's last two at their spacing, to three digits."""
    is_whole = isinstance(inner, int) and isinstance(edge, int)
    if scale == "log" and not edge:
        return []
    if scale == "log" and not inner:
        # A step up from zero is followed by doublings.
        inner = edge / 2
    ends = Decimal(str(inner)), Decimal(str(edge))
    exact = (_next(scale, *ends, steps) for steps in range(1, MOST_STEPS + 1))
    if is_whole:
        return [round(value) for value in exact if scale != "log" or round(value)]
    return [float(THREE_DIGITS.plus(value) if scale == "log" else value) for value in exact]


def lattice(name: str, values: Sequence[float]) -> list[float]:
    """List a grid's sorted values, with those beyond both ends that the setting can take."""
    scale = scale_of(name, values)
    found = {*values, *onward(scale, values[1], values[0]), *onward(scale, values[-2], values[-1])}
    return sorted(value for value in found if name not in BY_NAME or _can_take(name, value))


@functools.cache
def _checker(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(BY_NAME[name].type)


def _can_take(name: str, value: float) -> bool:
    try:
        _checker(name).validate_python(value)
    except ValidationError:
        return False
    return True
