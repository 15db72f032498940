"""Step counts and learning-rate schedules. Steps count from 1.

A schedule's `factor` is the share of the peak rate at a step. Its `fork` is the last step that does
not depend on the run's length, so that a longer run can continue from there.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

# Samples are shuffled within groups of this many.
GROUP_SAMPLES = 65_536

DecayShape = Literal["sqrt", "linear", "cosine", "square"]
# The share of the peak rate, as a decay goes from 0 to 1. See arXiv:2405.18392.
DECAYS: dict[DecayShape, Callable[[float], float]] = {
    "sqrt": lambda x: 1.0 - math.sqrt(x),
    "linear": lambda x: 1.0 - x,
    "cosine": lambda x: (1.0 + math.cos(math.pi * x)) / 2,
    "square": lambda x: 1.0 - x * x,
}


@functools.cache
def steps_for(horizon: float, unit: Fraction | int, batch_tokens: int) -> int:
    """Compute the whole number of steps nearest to `horizon` times `unit` tokens."""
    return (2 * Fraction(str(horizon)) * unit + batch_tokens) // (2 * batch_tokens)


@dataclass(frozen=True)
class WsdSchedule:
    """Linear warm-up, a stable rate, then a decay that reaches zero at the last step."""

    steps: int
    warmup_steps: int
    decay_percent: int
    decay_shape: DecayShape = "sqrt"

    @property
    def undecayed_steps(self) -> int:
        # Integers, because a product such as 0.7 * 90 lands just below the whole number.
        return self.steps * (100 - self.decay_percent) // 100

    @property
    def fork(self) -> int:
        """The last step that every longer horizon shares with this one."""
        return max(self.warmup_steps, self.undecayed_steps)

    def factor(self, step: int) -> float:
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        if step <= self.fork:
            return 1.0
        # In hundredths of a step, since the decay may begin between two updates.
        start = max(100 * self.warmup_steps, self.steps * (100 - self.decay_percent))
        return DECAYS[self.decay_shape]((100 * step - start) / (100 * self.steps - start))


@dataclass(frozen=True)
class CosineSchedule:
    """Linear warm-up, then half a cosine down to a share of the peak."""

    steps: int
    warmup_steps: int
    final_percent: int
    # It shares no trunk: every state is the run's own.
    fork = 0

    def factor(self, step: int) -> float:
        if step <= self.warmup_steps:
            return step / self.warmup_steps
        angle = math.pi * (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        final = self.final_percent / 100
        return final + (1 - final) * (1 + math.cos(angle)) / 2


def linear_factor(step: int, steps: int) -> float:
    """Give the share of the rate: 1 at the first step, falling evenly to 0 after the last."""
    return (steps - step + 1) / steps
