"""Pricing what a sweep offers to its budget: each run, or under pruning each quota of runs."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from trunkline.base.errors import InputError
from trunkline.plan.cost import estimate, scoring_estimate
from trunkline.plan.section import Section
from trunkline.spec.base import digest
from trunkline.spec.options import Budget
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.trunks import series_of
from trunkline.store.states import saved_states
from trunkline.studies.horizon.budget import worth
from trunkline.studies.horizon.budget.offers import (
    KeptHorizon,
    Offer,
    Question,
    QuotaOffers,
    RunOffers,
)
from trunkline.studies.horizon.lines import Candidate, Config, Line
from trunkline.studies.horizon.search.race import FINALISTS, next_quota
from trunkline.studies.horizon.search.state import PendingRuns
from trunkline.studies.horizon.sweep import Sweep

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
    """What a sweep asks its budget."""
    grids = [line.candidates(sweep.study.seeds) for line in sweep.lines]
    count = sum(map(len, grids))
    if count > MOST_RUNS:
        place = sweep.context.place("horizon.budget")
        raise InputError(f"{place}: it can choose among {MOST_RUNS:,} runs, not {count:,}")
    return Question(
        fingerprint=_fingerprint(sweep, budget),
        names=[line.names for line in sweep.lines],
        grids=grids,
        price=Pricing(sweep, in_hours=not budget.tokens).offers,
    )


def _fingerprint(sweep: Sweep, budget: Budget) -> str:
    """A digest that another grid or budget changes. Saved choices are found by it."""
    study = sweep.study
    series = [
        [line.horizons, [series_of(sweep.trunk_recipe(line, c).plain()) for c in line.configs]]
        for line in sweep.lines
    ]
    seeds = [sorted(study.seeds), sorted(study.winner_seeds or ())]
    return digest([series, seeds, study.prune, budget.plain()])[:16]


def _group(line: Line) -> str:
    """The lines of one model are compared with each other."""
    return line.names.get("model", "")


def _field_sizes(count: int) -> list[int]:
    """The numbers of configurations for which a quota is offered."""
    if count <= FIELD_SIZES:
        return list(range(1, count + 1))
    return sorted({round(count ** (n / FIELD_SIZES)) for n in range(FIELD_SIZES + 1)})


class Pricing:
    """The prices of a sweep's runs, in tokens or in hours, given what the store already has."""

    def __init__(self, sweep: Sweep, in_hours: bool) -> None:
        self.sweep, self.in_hours, self.store = sweep, in_hours, sweep.context.store
        self.seeds = sorted(sweep.study.seeds)
        self._prices: dict[Hashable, Price] = {}
        self._needs: dict[Hashable, dict[Hashable, float]] = {}
        self._pending: dict[Hashable, float] = {}

    def offers(self) -> RunOffers | QuotaOffers:
        lines = list(enumerate(self.sweep.lines))
        if self.sweep.study.prune != "none":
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
        job, section = run.job, Section([], self.sweep.corpora.jobs, [])

        def seconds(tokens: int) -> float:
            return estimate(self.store, replace(run, tokens_to_train=tokens), section).seconds

        scoring = (scoring_estimate(self.store, j).seconds * j.devices for j in run.scoring.jobs)
        hours, overhead = job.devices / 3600, seconds(0)
        per_token = hours * (seconds(MANY_TOKENS) - overhead) / MANY_TOKENS
        return Price(per_token, hours * (overhead + START_SECONDS) + sum(scoring) / 3600)

    def needs(self, line: Line, candidate: Candidate) -> dict[Hashable, float]:
        """The price of each part of a run that the store lacks."""
        key = (id(line), candidate)
        if key not in self._needs:
            recipe = self.sweep.recipe(line, candidate)
            cached = self.store.has(recipe.identity)
            self._needs[key] = {} if cached else self._parts(line, candidate.config, recipe)
        return self._needs[key]

    @functools.cached_property
    def _forks(self) -> dict[str, set[int]]:
        """The steps at which any line may leave each trunk, by that trunk's name without a seed."""
        forks: dict[str, set[int]] = {}
        for line in self.sweep.lines:
            for config in line.configs:
                recipes = (self.sweep.recipe(line, Candidate(config, 0, h)) for h in line.horizons)
                trunk = self.sweep.trunk_recipe(line, config).trunk
                forks.setdefault(trunk, set()).update(recipe.rates.fork for recipe in recipes)
        return forks

    def _parts(self, line: Line, config: Config, recipe: PretrainRecipe) -> dict[Hashable, float]:
        """The prices of a run's decay, and of each stretch of its trunk since the last state."""
        identity, trunk, rates = recipe.identity, recipe.trunk, recipe.rates
        price = self.price(line, config)
        per_step = price.per_token * recipe.batch_tokens
        decayed_to = max((state.step for state in saved_states(self.store, identity)), default=0)
        decay_steps = rates.steps - max(decayed_to, rates.fork)
        parts: dict[Hashable, float] = {identity: price.per_run + per_step * decay_steps}
        if decayed_to:
            return parts
        saved = (state.step for state in self.sweep.trunks.states(recipe))
        start = max((step for step in saved if step <= rates.fork), default=0)
        forks = self._forks[self.sweep.trunk_recipe(line, config).trunk]
        marks = sorted({start, *(fork for fork in forks if start < fork <= rates.fork)})
        for first, last in itertools.pairwise(marks):
            parts[trunk, first, last] = per_step * (last - first)
        return parts

    def _pending_price(self, line: Line, pending: PendingRuns) -> float:
        """The most that runs can cost which are yet to be chosen."""
        key = (id(line), pending.horizon, pending.continuing)
        if key not in self._pending:
            tokens = self.sweep.estimate_pending(line, pending).run.tokens_to_train
            prices = (self.price(line, config) for config in line.configs)
            self._pending[key] = max(price.per_token * tokens + price.per_run for price in prices)
        return self._pending[key] * pending.runs

    def _best_so_far(self, line: Line) -> Config | None:
        """The leader on the first seed, at the longest horizon where two have a loss."""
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
        worths = worth.of_configs(line.configs, self._best_so_far(line))
        return dict(zip(line.configs, worths, strict=True))

    def _runs(self, number: int, line: Line) -> Iterator[Offer]:
        for config, of_config in self._config_worths(line).items():
            for (rank, seed), horizon in itertools.product(enumerate(self.seeds), line.horizons):
                run = Candidate(config, seed, horizon)
                of_horizon = worth.of_horizon(horizon, line.horizons[-1])
                value = of_config * worth.of_seed(rank) * of_horizon
                yield Offer(number, _group(line), (run,), value, self.needs(line, run))

    def _kept_horizons(self) -> dict[tuple[str, float], KeptHorizon]:
        kept: dict[tuple[str, float], KeptHorizon] = {}
        winner_seeds = len(self.sweep.study.winner_seeds or ())
        for line in self.sweep.lines:
            for horizon in line.horizons:
                value = worth.KEPT_HORIZON * worth.of_horizon(horizon, line.horizons[-1])
                price = 0.0
                if winner_seeds:
                    # Whoever wins gets the winners' seeds, perhaps from scratch.
                    price = self._pending_price(line, PendingRuns(horizon, winner_seeds, None))
                before = kept.get((_group(line), horizon), KeptHorizon(0))
                kept[_group(line), horizon] = KeptHorizon(before.worth + value, before.cost + price)
        return kept

    def _quota_worth(
        self, line: Line, worths: list[float], seeds: int, horizons: list[float]
    ) -> float:
        """A quota's worth if its most central configurations, which come first, were to go on."""
        total, places, races = 0.0, len(worths), self.sweep.study.prune == "race"
        for horizon in horizons:
            repeated = sum(worths[: min(places, FINALISTS)] if races else worths)
            runs = sum(worths[:places]) + repeated * sum(map(worth.of_seed, range(1, seeds)))
            total += (runs + worth.KEPT_HORIZON) * worth.of_horizon(horizon, line.horizons[-1])
            if races:
                places = next_quota(places)
        return total

    def _quota_price(self, line: Line, candidates: tuple[Candidate, ...]) -> float:
        """The price of all that the policy could ask for among these candidates."""
        search = self.sweep.opening(line, candidates)
        self.sweep.prune(line.names.get("model"), [search])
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
        lengths = range(min(worth.FEWEST_HORIZONS, len(line.horizons)), len(line.horizons) + 1)
        for size, seeds, length in itertools.product(
            _field_sizes(len(ranked)), seed_counts, lengths
        ):
            configs, horizons = ranked[:size], line.horizons[:length]
            grid = itertools.product(configs, self.seeds[:seeds], horizons)
            candidates = tuple(itertools.starmap(Candidate, grid))
            value = self._quota_worth(line, [worths[c] for c in configs], seeds, horizons)
            # No two quotas share a cost, since a line takes only one.
            needs: dict[Hashable, float] = {object(): self._quota_price(line, candidates)}
            yield Offer(number, _group(line), candidates, value, needs)
