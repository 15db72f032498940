"""What the runs of `prune: model` cost, and what they must gain to be bought.

Costs are in tokens, and a run pays only for what its trunk has not been trained to. To set lines of
different sizes side by side, effort is counted in full runs: the tokens that take one configuration
through all horizons with one seed. An `Account` keeps one search within its share of a budget, and
a `Threshold` asks more of each token as that share runs down.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from trunkline.sweep.lines import Candidate, Config
from trunkline.sweep.search import Search

HALVINGS = 64
# What a full run must gain in nats: PRICE without a budget, and at least LEAST_PRICE with one.
PRICE, LEAST_PRICE = 0.0004, 0.00001
# With n full runs left for a whole search of c configurations, it must gain SCARCITY sqrt(c) / n³.
SCARCITY, FEWEST_FULL_RUNS = 0.0024, 0.1


def increments(search: Search) -> list[int]:
    """Find for each horizon the most that a run costs if it continues from the horizon before."""
    most = [0] * len(search.horizons)
    for config in search.configs:
        reached = 0
        for rung, horizon in enumerate(search.horizons):
            span = search.span(config, horizon)
            most[rung] = max(most[rung], span.tokens - reached)
            reached = span.fork
    return most


def reserve(search: Search, costs: Sequence[int], runs: Iterable[Candidate], first: int = 0) -> int:
    """Count the tokens to give a winner to each horizon from index `first` on that lacks one.

    They carry one configuration with all seeds, at the `costs` that `increments` returned.
    """
    seeds: dict[tuple[Config, float], set[int]] = defaultdict(set)
    for config, seed, horizon in runs:
        seeds[config, horizon].add(seed)
    picked = {horizon for (_, horizon), had in seeds.items() if had.issuperset(search.seeds)}
    rungs = list(zip(search.horizons, costs, strict=True))[first:]
    return len(search.seeds) * sum(cost for horizon, cost in rungs if horizon not in picked)


class Account:
    """What one search has spent. It follows from what was asked for, and never from the store."""

    def __init__(self, search: Search) -> None:
        self.search, self.increments = search, increments(search)
        # What it costs to take one configuration through all horizons with one seed.
        self.full_run = sum(self.increments)
        self.spent = 0
        self._span = functools.cache(search.span)
        self._forks: dict[Hashable, list[int]] = defaultdict(list)
        for config, seed, horizon in search.bought:
            self.pay(config, [seed], horizon)
        self.prepaid, self.spent = self.spent, 0

    @property
    def effort(self) -> float:
        """All that it has cost, in full runs."""
        return (self.prepaid + self.spent) / self.full_run

    def price(self, config: Config, seeds: Iterable[int], horizon: float) -> int:
        """Count the tokens that these runs would add to what has been asked for."""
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

    def room(self, rung: int) -> float:
        """Count what can be spent now, with enough kept for a winner at each later horizon."""
        search = self.search
        if search.allowance is None:
            return math.inf
        return (
            search.allowance - self.spent - reserve(search, self.increments, search.asked, rung + 1)
        )


class Threshold:
    """What the runs of one round must gain. Under a budget, that rises as the spare tokens go."""

    def __init__(self, account: Account, rung: int, ahead: float) -> None:
        """`ahead` is the share of the search that comes after this round."""
        self.account, self.rung, self.ahead = account, rung, ahead
        # The tokens that this horizon's final needs.
        self.kept = 0

    @property
    def spare(self) -> float:
        return self.account.room(self.rung) - self.kept

    def token_prices(self, costs: Sequence[float]) -> list[float]:
        """Compute what each token must gain, for purchases of these sizes."""
        spare = self.spare
        return [self._token_price(spare - cost) for cost in costs]

    def _token_price(self, spare: float) -> float:
        full_run = self.account.full_run
        if self.account.search.allowance is None:
            return PRICE / full_run
        left = max(FEWEST_FULL_RUNS, spare / full_run)
        to_find = math.sqrt(len(self.account.search.configs))
        need = self.ahead / left
        return max(LEAST_PRICE, SCARCITY * to_find * need * need * need) / full_run


def least_tokens(search: Search) -> int:
    """Find the smallest allowance with which every horizon gets a pick."""
    return reserve(search, increments(search), search.bought)


def allowances(searches: Sequence[Search], amount: float, prices: Sequence[float]) -> list[int]:
    """Divide `amount` into tokens for each search, such that all reach the same effort.

    `prices` has what a token of each costs. The amount must pay for their `least_tokens`.
    """
    accounts = [Account(replace(search, asked={})) for search in searches]
    least = list(map(least_tokens, searches))

    def at(effort: float) -> list[int]:
        wanted = (int(effort * account.full_run) - account.prepaid for account in accounts)
        return list(map(max, least, wanted))

    low, high = (
        0.0,
        max(p.effort for p in accounts) + amount / min(prices) / accounts[0].full_run + 1,
    )
    for _ in range(HALVINGS):
        middle = (low + high) / 2
        if math.fsum(map(operator.mul, at(middle), prices)) <= amount:
            low = middle
        else:
            high = middle
    return at(low)
