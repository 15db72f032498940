"""What a search's runs cost in tokens, when each continues its trunk, and what is left to spend."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from trunkline.studies.horizon.lines import Candidate, Config
from trunkline.studies.horizon.search.state import Search

HALVINGS = 64
# What a passage must gain in nats: PRICE without a budget, and at least LEAST_PRICE with one.
PRICE, LEAST_PRICE = 0.0004, 0.00001
# With n passages left for a whole search of c configurations, it must gain SCARCITY sqrt(c) / n³.
SCARCITY, FEWEST_PASSAGES = 0.0024, 0.1


def legs(search: Search) -> list[int]:
    """For each horizon, the most that one run can cost which continues from the horizon before."""
    most = [0] * len(search.horizons)
    for config in search.configs:
        reached = 0
        for stage, horizon in enumerate(search.horizons):
            span = search.span(config, horizon)
            most[stage] = max(most[stage], span.tokens - reached)
            reached = span.fork
    return most


def reserve(search: Search, costs: Sequence[int], runs: Iterable[Candidate], first: int = 0) -> int:
    """The tokens that give a pick to each horizon, from stage `first` on, that `runs` give none.

    They carry one configuration with all seeds, at the `costs` that `legs` returned.
    """
    seeds: dict[tuple[Config, float], set[int]] = defaultdict(set)
    for config, seed, horizon in runs:
        seeds[config, horizon].add(seed)
    picked = {horizon for (_, horizon), had in seeds.items() if had.issuperset(search.seeds)}
    stages = list(zip(search.horizons, costs, strict=True))[first:]
    return len(search.seeds) * sum(cost for horizon, cost in stages if horizon not in picked)


class Purse:
    """The account of one search. It follows from what was asked for, and never from the store."""

    def __init__(self, search: Search) -> None:
        self.search, self.legs = search, legs(search)
        # What it costs to take one configuration through all horizons with one seed.
        self.passage = sum(self.legs)
        self.spent = 0
        self._span = functools.cache(search.span)
        self._forks: dict[Hashable, list[int]] = defaultdict(list)
        for config, seed, horizon in search.bought:
            self.pay(config, [seed], horizon)
        self.prepaid, self.spent = self.spent, 0

    @property
    def effort(self) -> float:
        """All that it has cost, in passages."""
        return (self.prepaid + self.spent) / self.passage

    def price(self, config: Config, seeds: Iterable[int], horizon: float) -> int:
        """The tokens that those of these runs would add which have not been asked for."""
        span, tokens = self._span(config, horizon), 0
        for seed in seeds:
            if Candidate(config, seed, horizon) not in self.search.asked:
                forks = self._forks.get((span.trunk, seed), ())
                tokens += span.tokens - max((f for f in forks if f <= span.fork), default=0)
        return tokens

    def pay(self, config: Config, seeds: Sequence[int], horizon: float) -> None:
        """Ask for these runs."""
        span = self._span(config, horizon)
        self.spent += self.price(config, seeds, horizon)
        self.search.ask([config], seeds, horizon)
        for seed in seeds:
            self._forks[span.trunk, seed].append(span.fork)

    def room(self, stage: int) -> float:
        """What can be spent now, with enough kept for a pick at each later horizon."""
        search = self.search
        if search.allowance is None:
            return math.inf
        return search.allowance - self.spent - reserve(search, self.legs, search.asked, stage + 1)


class Market:
    """What the runs of one round must gain. Under a budget, that rises as the spare tokens go."""

    def __init__(self, purse: Purse, stage: int, ahead: float) -> None:
        """`ahead` is the share of the search that comes after this round."""
        self.purse, self.stage, self.ahead = purse, stage, ahead
        # The tokens that this horizon's final needs.
        self.kept = 0

    @property
    def spare(self) -> float:
        return self.purse.room(self.stage) - self.kept

    def token_prices(self, costs: Sequence[float]) -> list[float]:
        """What each token must gain, for purchases of these sizes."""
        spare = self.spare
        return [self._token_price(spare - cost) for cost in costs]

    def _token_price(self, spare: float) -> float:
        passage = self.purse.passage
        if self.purse.search.allowance is None:
            return PRICE / passage
        left = max(FEWEST_PASSAGES, spare / passage)
        to_find = math.sqrt(len(self.purse.search.configs))
        need = self.ahead / left
        return max(LEAST_PRICE, SCARCITY * to_find * need * need * need) / passage


def least_tokens(search: Search) -> int:
    """The smallest allowance with which every horizon gets a pick."""
    return reserve(search, legs(search), search.bought)


def allowances(searches: Sequence[Search], amount: float, prices: Sequence[float]) -> list[int]:
    """Each search's tokens out of `amount`, such that all reach the same effort.

    `prices` has what a token of each costs. The amount must pay for their `least_tokens`.
    """
    purses = [Purse(replace(search, asked={})) for search in searches]
    least = list(map(least_tokens, searches))

    def at(effort: float) -> list[int]:
        wanted = (int(effort * purse.passage) - purse.prepaid for purse in purses)
        return list(map(max, least, wanted))

    low, high = 0.0, max(p.effort for p in purses) + amount / min(prices) / purses[0].passage + 1
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        if math.fsum(map(operator.mul, at(middle), prices)) <= amount:
            low = middle
        else:
            high = middle
    return at(low)
