"""Ratios with 95% intervals, from rounds that are repeated until the intervals are narrow."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

# Rounds go on until both ends of every interval are within this share of its ratio.
PRECISION = 0.1
FEWEST_ROUNDS = 8
# Or until this many seconds have passed. The result then says so.
PATIENCE_SECONDS = 900

# What one round has measured, by name.
Round = Mapping[str, float]


@dataclass(frozen=True)
class Ratio:
    """`scale` times one figure of a round, over another or over 1."""

    name: str
    top: str
    bottom: str | None
    at_least: float | None = None
    at_most: float | None = None
    scale: float = 1.0

    def of(self, figures: Round) -> float:
        return self.scale * figures[self.top] / (figures[self.bottom] if self.bottom else 1)

    def meets_target(self, value: float) -> bool:
        return (self.at_least or 0) <= value <= (self.at_most or math.inf)


@dataclass(frozen=True)
class Result:
    name: str
    ratio: float
    interval: tuple[float, float]
    rounds: int
    target: float | None
    # "met" or "MISSED" where the whole interval says so, and else "unclear".
    verdict: str
    # The median of each figure that went into it.
    figures: dict[str, float]

    @property
    def is_precise(self) -> bool:
        return all(abs(end / self.ratio - 1) <= PRECISION for end in self.interval)

    def __str__(self) -> str:
        notes = [f"95%: {self.interval[0]:.3g} to {self.interval[1]:.3g}", f"{self.rounds} rounds"]
        if not self.is_precise:
            notes.append("not within 10%")
        if self.target:
            notes.append(f"target {self.target:g}")
        notes += [f"{name} {value:.4g}" for name, value in self.figures.items()]
        return f"{self.verdict:8}{self.name}: {self.ratio:.3g} ({'; '.join(notes)})"


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The narrowest two order statistics that hold the true median with a chance of 95% or more.

    That assumes no distribution, so one round that met another load cannot move it far.
    """
    count = len(values)

    def chance_to_miss(left_out: int) -> float:
        return 2 * sum(math.comb(count, below) for below in range(left_out + 1)) / 2**count

    left_out = max(number for number in range(count) if chance_to_miss(number) <= 0.05)
    ordered = sorted(values)
    return ordered[left_out], ordered[-1 - left_out]


def result_of(ratio: Ratio, rounds: Sequence[Round]) -> Result:
    values = [ratio.of(figures) for figures in rounds]
    interval = median_interval(values)
    target = ratio.at_least or ratio.at_most
    ends_that_meet = sum(map(ratio.meets_target, interval))
    verdict = ("MISSED", "unclear", "met")[ends_that_meet] if target else ""
    sides = filter(None, [ratio.top, ratio.bottom])
    medians = {side: statistics.median(figures[side] for figures in rounds) for side in sides}
    median = statistics.median(values)
    return Result(ratio.name, median, interval, len(rounds), target, verdict, medians)


def measure(
    one_round: Callable[[], Round],
    ratios: Sequence[Ratio],
    patience: float = PATIENCE_SECONDS,
    fewest_rounds: int = FEWEST_ROUNDS,
) -> list[Result]:
    give_up = time.monotonic() + patience
    rounds = [one_round() for _ in range(fewest_rounds)]
    while True:
        results = [result_of(ratio, rounds) for ratio in ratios]
        if all(result.is_precise for result in results) or time.monotonic() > give_up:
            return results
        # In twos, since contenders go in one order and then in the other.
        rounds += [one_round(), one_round()]
