"""What a sweep offers to a budget: each run or quota, with its worth and its price."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from trunkline.plan.cost import estimate
from trunkline.plan.section import Run, Section
from trunkline.store.states import saved_states
from trunkline.studies.horizon.budget import worth
from trunkline.studies.horizon.budget.knapsack import (
    Horizon,
    Item,
    Program,
    quota_program,
    run_program,
)
from trunkline.studies.horizon.lines import Line
from trunkline.studies.horizon.search.race import FINALISTS, next_quota
from trunkline.studies.horizon.search.state import Ahead, Candidate, Config

if TYPE_CHECKING:
    from trunkline.studies.horizon.plan import Sweep

# Imports, and building the model.
START_SECONDS = 5
# A quota is offered for at most about this many sizes of the field.
FIELD_SIZES = 40


class Offers:
    def __init__(self, sweep: "Sweep", in_hours: bool) -> None:
        self.sweep, self.in_hours, self.store = sweep, in_hours, sweep.context.store
        self.seeds = sorted(sweep.study.seeds)
        self._rates: dict[Hashable, tuple[float, float]] = {}
        self._needs: dict[Hashable, dict[Hashable, float]] = {}
        self._ahead: dict[Hashable, float] = {}

    def _rate(self, line: Line, config: Config) -> tuple[float, float]:
        """The price of a token, and of a run apart from its tokens."""
        if not self.in_hours:
            return 1.0, 0.0
        if (key := (id(line), config)) not in self._rates:
            job, data = (
                self.sweep.job(line, Candidate(config, 0, line.horizons[0])),
                self.sweep.data,
            )
            section = Section([], {data.identity: data}, [])
            runs = (Run("", job, False, (data.identity,), None, 0, tokens) for tokens in (0, 10**9))
            none, many = (estimate(self.store, run, section).seconds for run in runs)
            hours = job.devices / 3600
            self._rates[key] = hours * (many - none) / 10**9, hours * (none + START_SECONDS)
        return self._rates[key]

    def needs(self, line: Line, candidate: Candidate) -> dict[Hashable, float]:
        """Its decay, and each stretch of its trunk since the last saved state."""
        if (key := (id(line), candidate)) in self._needs:
            return self._needs[key]
        recipe, found = self.sweep.recipe(line, candidate), dict[Hashable, float]()
        if not self.store.has(identity := recipe.identity):
            (per_token, per_run), rates = self._rate(line, candidate.config), recipe.rates
            price, trunk = per_token * recipe.batch_tokens, recipe.trunk
            own = max((state.step for state in saved_states(self.store, identity)), default=0)
            found[identity] = per_run + price * (rates.steps - max(own, rates.fork))
            saved = (state.step for state in saved_states(self.store, trunk))
            start = rates.fork if own else max([0, *(s for s in saved if s <= rates.fork)])
            forks = (recipe.model_copy(update={"horizon": h}).rates.fork for h in line.horizons)
            marks = sorted({start, *(fork for fork in forks if start < fork <= rates.fork)})
            found |= {(trunk, a, b): price * (b - a) for a, b in itertools.pairwise(marks)}
        return self._needs.setdefault(key, found)

    def _ahead_price(self, line: Line, ahead: Ahead) -> float:
        if (key := (id(line), ahead.horizon, ahead.continuing)) not in self._ahead:
            tokens = self.sweep.ahead(line, ahead)[0].tokens_to_train
            rates = (self._rate(line, config) for config in line.configs)
            self._ahead[key] = max(per_token * tokens + per_run for per_token, per_run in rates)
        return self._ahead[key] * ahead.runs

    def _closeness(self, line: Line) -> dict[Config, float]:
        """The best so far is that of the longest horizon at which two have a loss."""
        best = None
        for horizon in line.horizons:
            losses = {
                c: self.sweep.outcome(line, Candidate(c, self.seeds[0], horizon))
                for c in line.configs
            }
            known = {
                c: loss for c, loss in losses.items() if loss is not None and math.isfinite(loss)
            }
            best = min(known, key=known.__getitem__) if len(known) > 1 else best
        return dict(zip(line.configs, worth.of_configs(line.configs, best), strict=True))

    def _runs(self, number: int, line: Line) -> Iterator[Item]:
        for config, near in self._closeness(line).items():
            for (rank, seed), horizon in itertools.product(enumerate(self.seeds), line.horizons):
                candidate = Candidate(config, seed, horizon)
                own = near * worth.of_seed(rank) * worth.of_horizon(horizon, line.horizons[-1])
                yield Item(
                    number,
                    line.names.get("model", ""),
                    (candidate,),
                    own,
                    self.needs(line, candidate),
                )

    def _quota_worth(
        self, line: Line, near: list[float], seeds: int, horizons: list[float]
    ) -> float:
        """As if the most central configurations went on."""
        total, places, races = 0.0, len(near), self.sweep.study.prune == "race"
        for horizon in horizons:
            repeated = sum(near[: min(places, FINALISTS)] if races else near)
            runs = sum(near[:places]) + repeated * sum(map(worth.of_seed, range(1, seeds)))
            total += (runs + worth.KEPT_HORIZON) * worth.of_horizon(horizon, line.horizons[-1])
            places = next_quota(places) if races else places
        return total

    def _quotas(self, number: int, line: Line) -> Iterator[Item]:
        """For the most central configurations, the first seeds and the first horizons."""
        closeness = self._closeness(line)
        ranked, count = sorted(closeness, key=lambda c: -closeness[c]), len(closeness)
        sizes = sorted({round(count ** (n / FIELD_SIZES)) for n in range(FIELD_SIZES + 1)})
        sizes = sizes if count > FIELD_SIZES else list(range(1, count + 1))
        lengths = range(min(worth.FEWEST_HORIZONS, len(line.horizons)), len(line.horizons) + 1)
        for size, seeds, length in itertools.product(sizes, range(1, len(self.seeds) + 1), lengths):
            horizons = line.horizons[:length]
            grid = itertools.product(ranked[:size], self.seeds[:seeds], horizons)
            candidates = tuple(itertools.starmap(Candidate, grid))
            search = self.sweep.search(line, True, candidates)
            needs = {
                k: v for candidate in search.asked for k, v in self.needs(line, candidate).items()
            }
            price = sum(needs.values()) + sum(self._ahead_price(line, own) for own in search.ahead)
            own = self._quota_worth(line, [closeness[c] for c in ranked[:size]], seeds, horizons)
            yield Item(number, line.names.get("model", ""), candidates, own, {object(): price})

    def program(self) -> Program:
        lines, study = self.sweep.lines, self.sweep.study
        if study.prune != "none":
            return quota_program([item for own in enumerate(lines) for item in self._quotas(*own)])
        horizons: dict[tuple[str, float], Horizon] = {}
        for line, horizon in ((own, h) for own in lines for h in own.horizons):
            old = horizons.get(key := (line.names.get("model", ""), horizon), Horizon(0))
            more = worth.KEPT_HORIZON * worth.of_horizon(horizon, line.horizons[-1])
            # Whoever wins gets the winners' seeds, perhaps from scratch.
            extra = Ahead(horizon, len(study.winner_seeds or ()), None)
            price = self._ahead_price(line, extra) if extra.runs else 0.0
            horizons[key] = Horizon(old.worth + more, old.cost + price)
        items = [item for own in enumerate(lines) for item in self._runs(*own)]
        return run_program(items, self.seeds, horizons)
