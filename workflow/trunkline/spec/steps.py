"""A run's plan of steps: what each one reads, at which rate, and who shares the state after it.

Up to its fork, a run does not depend on its horizon or its decay. So its trunk is named by the
digest of its recipe without those, and all runs with that name share their saved states. The mix of
corpora can change once, at the fork.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trunkline.spec.base import digest
from trunkline.spec.schedule import CosineSchedule, WsdSchedule
from trunkline.spec.settings import AFTER_FORK, without

# A trunk serves every length of decay. Its name is that of the recipe with this one, the default.
NAMED_DECAY = 10


def _any_horizon(recipe: dict[str, Any]) -> dict[str, Any]:
    return {
        key: part for key, part in recipe.items() if key not in ("horizon", "evaluation_tokens")
    }


def series_of(recipe: dict[str, Any]) -> str:
    """Compute the name shared by all runs that differ from this one only in their horizon."""
    return digest(_any_horizon(recipe))


def before_the_fork(recipe: dict[str, Any]) -> dict[str, Any]:
    """Reduce a recipe's JSON to what decides its steps up to the fork."""
    trunk = without(_any_horizon(recipe), AFTER_FORK)
    trunk.pop("decay_data", None)
    trunk.pop("holds_out_shared_text", None)
    if "decay_percent" in recipe["schedule"]:
        trunk["schedule"] = trunk["schedule"] | {"decay_percent": NAMED_DECAY}
    return trunk


def trunk_of(recipe: dict[str, Any]) -> str:
    """Compute the name of the trunk that a run shares with every other horizon and decay."""
    return digest(before_the_fork(recipe))


Rates = WsdSchedule | CosineSchedule
# A whole number above zero for each corpus of a mix.
Weights = Mapping[str, int]


class Stretch(NamedTuple):
    """Steps that read one mix."""

    steps: int
    weights: Weights


def stretches_of(rates: Rates, weights: Weights, decay_weights: Weights | None) -> list[Stretch]:
    """Divide a run by its mixes. A mix changes only at the fork, so the trunk stays shared."""
    if not decay_weights:
        return [Stretch(rates.steps, weights)]
    return [Stretch(rates.fork, weights), Stretch(rates.steps - rates.fork, decay_weights)]


def most_samples(stretches: Iterable[Stretch], batch_size: int) -> dict[str, int]:
    """Bound the samples that these stretches read of each corpus: its share, rounded up."""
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
        """Name the owner of the state after this step: the trunk, or after the fork the run."""
        return self.trunk if step <= self.rates.fork else self.identity
