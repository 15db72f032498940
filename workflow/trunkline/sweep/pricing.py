"""What each run that a budget could buy is worth, and what it costs.

A run's worth is the product of three weights. That of the seed is 1, then 1/4, 1/9 and so on. That
of the place in the grid is 1 at the centre and at the best result so far, and halves with each step
away. That of the horizon is the square root of its ratio to the longest. A scaling law needs
several horizons, so a line also earns a bonus for each at which it has any run. These are our guess
at what matters.

A cost is in parts, so that a stretch of trunk which several runs share is paid for once, and what
the store has is free. Under a pruning policy the budget cannot buy single runs. It is then offered
quotas: so many configurations, seeds and horizons to start with.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.plan.cost import estimate, scoring_estimate
from trunkline.plan.section import Section
from trunkline.spec.base import digest
from trunkline.spec.options import Budget
from trunkline.spec.recipes import Recipe
from trunkline.sweep.knapsack import (
    FEWEST_HORIZONS,
    KeptHorizon,
    Offer,
    Question,
    QuotaOffers,
    RunOffers,
)
from trunkline.sweep.lines import Candidate, Config, Line
from trunkline.sweep.policies import FINALISTS, next_quota
from trunkline.sweep.search import PendingRuns
from trunkline.sweep.sweep import Sweep

# A line's share for keeping a horizon at all, in first-seed runs at the centre.
KEPT_HORIZON = 2.0


def horizon_worth(horizon: float, longest: float) -> float:
    return math.sqrt(horizon / longest)


def seed_worth(rank: int) -> float:
    """Weigh a configuration's seed by its rank: 1, then 1/4, 1/9, and so on."""
    return 1 / (rank + 1) ** 2


def config_worths(configs: Sequence[Config], best: Config | None) -> list[float]:
    """Weigh each configuration: 1 at the grid's centre and at the best one so far.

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


MOST_RUNS = 20_000
# Imports, and building the model.
START_SECONDS = 5
# A quota is offered for at most about this many sizes of the field.
FIELD_SIZES = 40
MANY_TOKENS = 10**9


class Price(NamedTuple):
    """What a run costs in the budget's unit: so much for each token, and so much on top."""

    per_token: float
    per_run: float


def question_of(sweep: Sweep, budget: Budget) -> Question:
    """Gather all that a budget has to know of a sweep."""
    grids = [line.candidates(sweep.keys.all_seeds) for line in sweep.lines]
    count = sum(map(len, grids))
    if count > MOST_RUNS:
        place = f"{sweep.trainable.place}.budget"
        raise InputError(f"{place}: it can choose among {MOST_RUNS:,} runs, not {count:,}")
    return Question(
        fingerprint=_fingerprint(sweep, budget),
        names=[line.names for line in sweep.lines],
        grids=grids,
        price=Pricing(sweep, in_hours=not budget.tokens).offers,
    )


def _fingerprint(sweep: Sweep, budget: Budget) -> str:
    """Make a digest that another grid or budget changes. Saved choices are found by it."""
    keys, series_of = sweep.keys, sweep.trainable.series
    series = [[line.horizons, [series_of(line, c) for c in line.configs]] for line in sweep.lines]
    return digest([series, [keys.all_seeds, keys.fresh_seeds], keys.prune, budget.plain()])[:16]


def _field_sizes(count: int) -> list[int]:
    """List the numbers of configurations for which a quota is offered."""
    if count <= FIELD_SIZES:
        return list(range(1, count + 1))
    return sorted({round(count ** (n / FIELD_SIZES)) for n in range(FIELD_SIZES + 1)})


class Pricing:
    """The prices of a sweep's runs, in tokens or in hours, given what the store already has."""

    def __init__(self, sweep: Sweep, in_hours: bool) -> None:
        self.sweep, self.in_hours, self.store = sweep, in_hours, sweep.context.store
        self.seeds = sweep.keys.all_seeds
        self._prices: dict[Hashable, Price] = {}
        self._needs: dict[Hashable, dict[Hashable, float]] = {}
        self._pending: dict[Hashable, float] = {}

    def offers(self) -> RunOffers | QuotaOffers:
        lines = list(enumerate(self.sweep.lines))
        if self.sweep.keys.prune != "none":
            return QuotaOffers([offer for n, line in lines for offer in self._quotas(n, line)])
        runs = [offer for n, line in lines for offer in self._runs(n, line)]
        return RunOffers(runs, self.seeds, self._kept_horizons())

    def price(self, line: Line, config: Config) -> Price:
        if not self.in_hours:
            return Price(per_token=1.0, per_run=0.0)
        key = (id(line), config)
        if key not in self._prices:
            self._prices[key] = self._price_in_hours(line, config)
        return self._prices[key]

    def _price_in_hours(self, line: Line, config: Config) -> Price:
        run = self.sweep.stand_in(line, Candidate(config, 0, line.horizons[0]))
        job, section = run.job, Section([], self.sweep.trainable.data, [])

        def seconds(tokens: int) -> float:
            return estimate(self.store, replace(run, tokens_to_train=tokens), section).seconds

        scoring = (scoring_estimate(self.store, j).seconds * j.devices for j in run.scoring.jobs)
        hours, overhead = job.devices / 3600, seconds(0)
        per_token = hours * (seconds(MANY_TOKENS) - overhead) / MANY_TOKENS
        return Price(per_token, hours * (overhead + START_SECONDS) + sum(scoring) / 3600)

    def needs(self, line: Line, candidate: Candidate) -> dict[Hashable, float]:
        """Price each part of a run that the store lacks."""
        key = (id(line), candidate)
        if key not in self._needs:
            recipe = self.sweep.trainable.recipe(line, candidate)
            cached = self.store.has(recipe.identity)
            self._needs[key] = {} if cached else self._parts(line, candidate, recipe)
        return self._needs[key]

    @functools.cached_property
    def _forks(self) -> dict[str, set[int]]:
        """The steps at which any line may leave each trunk, by that trunk's name without a seed."""
        forks: dict[str, set[int]] = {}
        for line in self.sweep.lines:
            for config in line.configs:
                of_config = (self.sweep.steps(line, config, h).fork for h in line.horizons)
                forks.setdefault(self.sweep.trunk(line, config), set()).update(of_config)
        return forks

    def _parts(self, line: Line, candidate: Candidate, recipe: Recipe) -> dict[Hashable, float]:
        """Price a run's steps after its fork, and each unsaved stretch of its trunk."""
        (config, seed, horizon), identity = candidate, recipe.identity
        trunk, steps = self.sweep.trunk(line, config, seed), self.sweep.steps(line, config, horizon)
        price = self.price(line, config)
        per_step = price.per_token * steps.step_tokens
        reached = self.sweep.own_step(identity, steps.fork)
        own_steps = steps.last - max(reached, steps.fork)
        parts: dict[Hashable, float] = {identity: price.per_run + per_step * own_steps}
        if reached:
            return parts
        saved = (state.step for state in self.sweep.trunks.states(recipe))
        start = max((step for step in saved if step <= steps.fork), default=0)
        forks = self._forks[self.sweep.trunk(line, config)]
        marks = sorted({start, *(fork for fork in forks if start < fork <= steps.fork)})
        for first, last in itertools.pairwise(marks):
            parts[trunk, first, last] = per_step * (last - first)
        return parts

    def _pending_price(self, line: Line, pending: PendingRuns) -> float:
        """Bound the cost of runs that are yet to be chosen."""
        key = (id(line), pending.horizon, pending.continuing)
        if key not in self._pending:
            tokens = self.sweep.estimate_pending(line, pending).run.tokens_to_train
            prices = (self.price(line, config) for config in line.configs)
            self._pending[key] = max(price.per_token * tokens + price.per_run for price in prices)
        return self._pending[key] * pending.runs

    def _best_so_far(self, line: Line) -> Config | None:
        """Find the leader on the first seed, at the longest horizon where two have a loss."""
        for horizon in reversed(line.horizons):
            losses = {}
            for config in line.configs:
                loss = self.sweep.outcome(line, Candidate(config, self.seeds[0], horizon))
                if loss is not None and math.isfinite(loss):
                    losses[config] = loss
            if len(losses) > 1:
                return min(losses, key=losses.__getitem__)
        return None

    def _config_worths(self, line: Line) -> dict[Config, float]:
        worths = config_worths(line.configs, self._best_so_far(line))
        return dict(zip(line.configs, worths, strict=True))

    def _runs(self, number: int, line: Line) -> Iterator[Offer]:
        for config, of_config in self._config_worths(line).items():
            for (rank, seed), horizon in itertools.product(enumerate(self.seeds), line.horizons):
                run = Candidate(config, seed, horizon)
                of_length = horizon_worth(horizon, line.horizons[-1])
                value = of_config * seed_worth(rank) * of_length
                yield Offer(number, line.group, (run,), value, self.needs(line, run))

    def _kept_horizons(self) -> dict[tuple[str, float], KeptHorizon]:
        kept: dict[tuple[str, float], KeptHorizon] = {}
        winner_seeds = len(self.sweep.keys.fresh_seeds)
        for line in self.sweep.lines:
            for horizon in line.horizons:
                value = KEPT_HORIZON * horizon_worth(horizon, line.horizons[-1])
                price = 0.0
                if winner_seeds and horizon not in line.stops:
                    # Whoever wins gets the winners' seeds, perhaps from scratch.
                    price = self._pending_price(line, PendingRuns(horizon, winner_seeds, None))
                before = kept.get((line.group, horizon), KeptHorizon(0))
                kept[line.group, horizon] = KeptHorizon(before.worth + value, before.cost + price)
        return kept

    def _quota_worth(
        self, line: Line, worths: list[float], seeds: int, horizons: list[float]
    ) -> float:
        """Weigh a quota as if its most central configurations, which come first, went on."""
        total, places, races = 0.0, len(worths), self.sweep.keys.prune == "race"
        for horizon in horizons:
            repeated = sum(worths[: min(places, FINALISTS)] if races else worths)
            runs = sum(worths[:places]) + repeated * sum(map(seed_worth, range(1, seeds)))
            total += (runs + KEPT_HORIZON) * horizon_worth(horizon, line.horizons[-1])
            if races:
                places = next_quota(places)
        return total

    def _quota_price(self, line: Line, candidates: tuple[Candidate, ...]) -> float:
        """Price all that the policy could ask for among these candidates."""
        search = self.sweep.opening(line, candidates)
        self.sweep.prune(line, [search])
        needs: dict[Hashable, float] = {}
        for candidate in search.asked:
            needs |= self.needs(line, candidate)
        pending = sum(self._pending_price(line, runs) for runs in search.pending)
        return sum(needs.values()) + pending

    def _quotas(self, number: int, line: Line) -> Iterator[Offer]:
        """Offers of the most central configurations, with the first seeds and horizons."""
        worths = self._config_worths(line)
        ranked = sorted(worths, key=lambda config: -worths[config])
        seed_counts = range(1, len(self.seeds) + 1)
        lengths = range(min(FEWEST_HORIZONS, len(line.horizons)), len(line.horizons) + 1)
        for size, seeds, length in itertools.product(
            _field_sizes(len(ranked)), seed_counts, lengths
        ):
            configs, horizons = ranked[:size], line.horizons[:length]
            grid = itertools.product(configs, self.seeds[:seeds], horizons)
            candidates = tuple(itertools.starmap(Candidate, grid))
            value = self._quota_worth(line, [worths[c] for c in configs], seeds, horizons)
            # No two quotas share a cost, since a line takes only one.
            needs: dict[Hashable, float] = {object(): self._quota_price(line, candidates)}
            yield Offer(number, line.group, candidates, value, needs)
