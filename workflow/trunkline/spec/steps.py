"""A run's plan of steps: what each one reads, at which rate, and who shares the state after it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.spec.schedule import CosineSchedule, WsdSchedule

Rates = WsdSchedule | CosineSchedule
# A whole number above zero for each corpus of a mix.
Weights = Mapping[str, int]


class Stretch(NamedTuple):
    """Steps that read one mix."""

    steps: int
    weights: Weights


def stretches_of(rates: Rates, weights: Weights, decay_weights: Weights | None) -> list[Stretch]:
    """A run's stretches. A mix can change only at the fork, so that the trunk stays shared."""
    if not decay_weights:
        return [Stretch(rates.steps, weights)]
    return [Stretch(rates.fork, weights), Stretch(rates.steps - rates.fork, decay_weights)]


def most_samples(stretches: Iterable[Stretch], batch_size: int) -> dict[str, int]:
    """The most samples that these stretches read of each corpus: its share, rounded up."""
    samples: Counter[str] = Counter()
    for steps, weights in stretches:
        period = sum(weights.values())
        for corpus, weight in weights.items():
            samples[corpus] += -(-steps * batch_size * weight // period)
    return dict(samples)


@dataclass(frozen=True)
class StepPlan:
    """The steps of one run. Its stretches name each corpus by the identity of its data."""

    rates: Rates
    stretches: list[Stretch]
    # The digest of all that decides the steps up to the fork, and that of the whole run.
    trunk: str
    identity: str

    def state_key(self, step: int) -> str:
        """The name under which all runs with the same past keep their state after this step."""
        return self.trunk if step <= self.rates.fork else self.identity
