"""What a budget chooses from, as plain data: offers of runs, each with its worth and its price."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from trunkline.studies.horizon.lines import Candidate


@dataclass(frozen=True)
class Offer:
    """Something to choose: one run, or under pruning a line's whole quota of runs."""

    # The line's place among the sweep's lines.
    line: int
    # Lines of one group are compared, and get the same seeds and horizons.
    group: str
    candidates: tuple[Candidate, ...]
    worth: float
    # What it needs, each paid for once however many need it, with its price.
    needs: dict[Hashable, float] = field(hash=False)


@dataclass(frozen=True)
class KeptHorizon:
    """What keeping a horizon is worth to a group, and costs it, whichever runs it has."""

    worth: float
    cost: float = 0.0


@dataclass(frozen=True)
class RunOffers:
    """Single runs, of which a budget may take any number."""

    offers: list[Offer]
    # A configuration gets its seeds in this order.
    seeds: list[int]
    # By group and horizon.
    horizons: dict[tuple[str, float], KeptHorizon]


@dataclass(frozen=True)
class QuotaOffers:
    """Quotas for a pruning policy, of which a budget takes one for each line."""

    offers: list[Offer]


@dataclass(frozen=True)
class Question:
    """All that a budget knows of its sweep."""

    # A saved choice answers only the question with this fingerprint.
    fingerprint: str
    # For each line, its names and all its candidates.
    names: list[dict[str, str]]
    grids: list[list[Candidate]]
    # Pricing takes long, and a saved choice needs none. So it is asked for when it is needed.
    price: Callable[[], RunOffers | QuotaOffers]
