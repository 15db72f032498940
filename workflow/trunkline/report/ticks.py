"""Ticks at round values, as many as an axis has room for, and their labels.

`RoundTicks` tries sets of round values from dense to sparse, measures their labels, and takes the
first set whose labels do not touch. `GivenTicks` thins out the values that a study chose. A
labeller formats all of an axis's ticks at once, so that they have one form.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, Locator, MaxNLocator, NullLocator

from trunkline.report.lettering import LINE_INCHES, text_width
from trunkline.report.venue import USUAL
from trunkline.spec.figures import POINTS_PER_INCH

UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"), (1, ""))
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
MINUS, TIMES = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"
MOST_TICKS = 7
# The ticks within each power of ten, with the greatest ratio of an axis's ends that they suit.
FACTORS = {(1, 2, 3, 5): 15, (1, 2, 5): 1000, (1, 3): 1000, (1,): math.inf}
# The least space between two labels, in inches at the usual font size.
GAP_INCHES = 0.09

# Gives the labels of all of an axis's ticks.
Labeller = Callable[[Sequence[float]], list[str]]


def power_words(value: float) -> str:
    """Write a number as a multiple of a power of ten, with the exponent raised."""
    if not value:
        return "0"
    digits, exponent = f"{value:.6e}".split("e")
    power = "10" + str(int(exponent)).translate(SUPERSCRIPTS)
    factor = f"{float(digits):g}"
    return (power if factor == "1" else f"{factor}{TIMES}{power}").replace("-", MINUS)


def count_words(value: float) -> str:
    """Write a count in the form 500M or 1.5B."""
    if value >= 1e15:
        return power_words(value)
    scale, unit = next((pair for pair in UNITS if value >= pair[0]), UNITS[-1])
    return f"{value / scale:g}{unit}"


def counts(values: Sequence[float]) -> list[str]:
    return list(map(count_words, values))


def numbers(values: Sequence[float]) -> list[str]:
    """Label ticks as plain numbers, or as powers of ten if any would have a long row of zeros."""
    if any(value and not 0.99e-4 <= abs(value) < 1e6 for value in values):
        return list(map(power_words, values))
    return [f"{value + 0.0:,.10g}".replace("-", MINUS) for value in values]


def decimals(values: Sequence[float]) -> list[str]:
    """Label evenly spaced ticks, all with the same decimal places."""
    largest = max(map(abs, values), default=0)
    if largest and not 0.99e-4 <= largest < 1e6:
        return [power_words(value if abs(value) > 1e-9 * largest else 0) for value in values]
    places = max((len(f"{v:.10f}".rstrip("0").partition(".")[2]) for v in values), default=0)
    return [f"{round(value, places) + 0.0:,.{places}f}".replace("-", MINUS) for value in values]


def _even_choices(low: float, high: float, whole: bool) -> Iterator[list[float]]:
    for bins in (12, 8, 6, 4, 3, 2, 1):
        locator = MaxNLocator(bins, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1)
        yield list(locator.tick_values(low, high))


def _logarithmic_choices(low: float, high: float) -> Iterator[list[float]]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors, widest in FACTORS.items():
        if high / low < widest:
            yield [float(f"{factor}e{power}") for power in powers for factor in factors]
    for every in range(2, len(powers)):
        yield [float(f"1e{power}") for power in powers if power % every == 0]


class RoundTicks(Locator):
    """The most ticks at round values whose labels do not touch."""

    def __init__(
        self, labeller: Labeller, whole: bool = False, tried: Sequence[float] = ()
    ) -> None:
        """`tried` has round values that runs stand at. They make the best ticks if they fit."""
        self.labeller, self.whole, self.tried = labeller, whole, list(tried)
        self._found: dict[tuple[float, ...], list[float]] = {}

    def __call__(self) -> list[float]:
        axis = self.axis
        assert isinstance(axis, Axis)
        low, high = sorted(axis.get_view_interval())
        # One drawing asks dozens of times.
        key = (low, high, *axis.axes.bbox.size)
        if key not in self._found:
            self._found[key] = self._choose(axis, low, high)
        return self._found[key]

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        if isinstance(self.axis, Axis) and self.axis.get_scale() == "log":
            if not 0 < min(v0, v1) <= max(v0, v1) < math.inf:
                return 1, 10
            return (v0 / 1.2, v1 * 1.2) if v0 == v1 else (v0, v1)
        return super().nonsingular(v0, v1)

    def _choose(self, axis: Axis, low: float, high: float) -> list[float]:
        def within(choices: Iterable[list[float]]) -> list[list[float]]:
            slack = 1e-9 * (high - low) if axis.get_scale() != "log" else 0
            return [[t for t in ticks if low - slack <= t <= high + slack] for ticks in choices]

        choices = within(_even_choices(low, high, self.whole))
        if axis.get_scale() == "log":
            spread = within(_logarithmic_choices(low, high))
            # Within one power of ten, evenly spaced values may be the only round ones.
            choices = spread + choices if high < 10 * low else spread
        ends = [[ticks[0], ticks[-1]] for ticks in choices if len(ticks) > 2]
        single = [ticks[len(ticks) // 2 :][:1] for ticks in reversed(choices)]
        # In the order of preference: each group with the least and the most ticks that it may have.
        groups = [
            (within([self.tried]), 1, MOST_TICKS),
            (choices, 3, MOST_TICKS),
            (choices[::-1], 3, 2 * MOST_TICKS),
            ([*choices, *ends], 2, 2),
            (single, 1, 1),
        ]
        for group, least, most in groups:
            for ticks in group:
                if least <= len(ticks) <= most and have_room(axis, ticks, self.labeller(ticks)):
                    return ticks
        return []


def have_room(axis: Axis, ticks: Sequence[float], labels: Sequence[str]) -> bool:
    """Say whether these labels stay apart at these ticks."""
    is_across = axis is axis.axes.xaxis
    ends = axis.get_transform().transform(np.array(axis.get_view_interval()))
    shares = (axis.get_transform().transform(np.array(ticks)) - ends[0]) / (ends[1] - ends[0])
    # In units of the usual font size, like the labels' widths.
    points = axis.axes.bbox.size[0 if is_across else 1] / axis.axes.figure.dpi * POINTS_PER_INCH
    size = float(axis.get_major_ticks(1)[0].label1.get_fontsize())
    places = shares * points / size * USUAL.font_size / POINTS_PER_INCH
    lengths = [text_width(label) if is_across else LINE_INCHES for label in labels]
    return all(
        abs(b - a) >= (length_a + length_b) / 2 + GAP_INCHES
        for (a, length_a), (b, length_b) in itertools.pairwise(zip(places, lengths, strict=True))
    )


class GivenTicks(Locator):
    """Ticks at the values that a study chose, or at every second or third if those would touch."""

    def __init__(self, labels: dict[float, str]) -> None:
        self.labels = dict(sorted(labels.items()))

    def __call__(self) -> list[float]:
        assert isinstance(self.axis, Axis)
        places, labels = list(self.labels), list(self.labels.values())
        for every in range(1, len(places)):
            if have_room(self.axis, places[::every], labels[::every]):
                return places[::every]
        return places[:1]

    def labeller(self, values: Sequence[float]) -> list[str]:
        return [self.labels.get(value, "") for value in values]


class Labels(Formatter):
    def __init__(self, labeller: Labeller) -> None:
        self.labeller = labeller

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.labeller([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        return self.labeller(values)


def _set_ticks(axis: Axis, locator: RoundTicks | GivenTicks) -> None:
    axis.set_major_locator(locator)
    axis.set_major_formatter(Labels(locator.labeller))
    axis.set_minor_locator(NullLocator())


def round_ticks(axis: Axis, labeller: Labeller = decimals, whole: bool = False) -> None:
    _set_ticks(axis, RoundTicks(labeller, whole))


def given_ticks(axis: Axis, labels: dict[float, str]) -> None:
    _set_ticks(axis, GivenTicks(labels))


def log_axis(panel: Axes, values: Iterable[float], labeller: Labeller = numbers) -> None:
    """Make the horizontal axis logarithmic, with room for these values."""
    known = [value for value in values if value > 0] or [1]
    least, most = min(known), max(known)
    margin = max(1.2, (most / least) ** 0.06)
    panel.set_xscale("log")
    panel.set_xlim(least / margin, most * margin)
    # A run's tokens are its budget rounded to whole batches, so they are round only nearly.
    rounded = {value: float(f"{value:.0e}") for value in known}
    are_round = all(math.isclose(*pair, rel_tol=0.02) for pair in rounded.items())
    tried = sorted(set(rounded.values())) if are_round else []
    _set_ticks(panel.xaxis, RoundTicks(labeller, tried=tried))


def token_axis(panel: Axes, tokens: Iterable[float]) -> None:
    log_axis(panel, tokens, counts)
    panel.set_xlabel("Training tokens")


def step_axis(panel: Axes) -> None:
    """Give the horizontal axis whole numbers, such as steps."""
    round_ticks(panel.xaxis, counts, whole=True)
