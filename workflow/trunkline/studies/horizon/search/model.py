"""The policy `model`: fit a surface to the runs so far, and buy those that are worth their tokens.

Lines that are compared go through their rounds together, and each is brought up to the effort of
the one that has spent the most.
"""

import math
import random
from collections.abc import Sequence

import numpy as np

from trunkline.studies.horizon.lines import Config, config_order
from trunkline.studies.horizon.search.extension import Additions, extend, outward
from trunkline.studies.horizon.search.purse import Market, Purse
from trunkline.studies.horizon.search.rounds import Outlook, Round
from trunkline.studies.horizon.search.state import Observation, PendingRuns, Search, UndecidedError
from trunkline.studies.horizon.search.surface import Surface, axes_of

# The rounds on the first seed, at the first horizon and at each later one.
FIRST_ROUNDS, LATER_ROUNDS = 3, 2
# How many of the best configurations a round considers at its own horizon, and at each longer one.
FIELD, LATER_FIELD = 48, 24
# To those of its own it adds so many of the best that have run, and of the cheapest to finish.
EXTRAS = 8


class Seeker:
    """The search of one line."""

    def __init__(self, search: Search) -> None:
        self.search, self.purse = search, Purse(search)
        self.shuffler = random.Random(search.search_seed)
        self.tokens = {h: search.span(search.configs[0], h).tokens for h in search.horizons}
        self.stage, self.all_seeds = 0, len(search.seeds)
        # The leader of the last round.
        self.favourite: Config | None = None
        self.runs: list[Observation] = []
        self.surface = self._fitted()

    def _fitted(self) -> Surface:
        search = self.search
        axes = axes_of(search.axes, [*search.configs, *(run.config for run in search.earlier)])
        first = self.tokens[search.horizons[0]]
        return Surface(axes, first, self.all_seeds, self.runs, search.earlier)

    @property
    def horizon(self) -> float:
        return self.search.horizons[self.stage]

    def wait(self) -> None:
        """Stop until all that was asked for is in, and then fit the surface to it."""
        search = self.search
        search.wait()
        if len(self.runs) < len(search.asked):
            self.runs = [
                Observation(run.config, run.seed, self.tokens[run.horizon], search.loss(run))
                for run in search.asked
            ]
            self.surface = self._fitted()

    def _seen(self, has_loss: bool) -> list[Config]:
        """The configurations with a finished run at this horizon that has a loss, or has none."""
        here = (run for run in self.runs if run.tokens == self.tokens[self.horizon])
        return [run.config for run in here if math.isfinite(run.loss) == has_loss]

    def _hopefuls(self, horizon: float) -> list[Config]:
        """The configurations that could still win a horizon."""
        lost = [run for run in self.runs if not math.isfinite(run.loss)]
        here = {run.config for run in lost if run.tokens == self.tokens[horizon]}
        left = [config for config in self.search.configs if config not in here]
        # What diverged in a shorter run does so in a longer one, so it is the last resort.
        before = {run.config for run in lost if run.tokens < self.tokens[horizon]}
        return [config for config in left if config not in before] or left

    def _means(self, configs: Sequence[Config], horizon: float) -> list[float]:
        points = self.surface.points(configs, [self.tokens[horizon]] * len(configs))
        return list(self.surface.mean(points))

    def _outlook(self, stage: int) -> Outlook:
        """A horizon with its field: the best, some of the rest, and what is cheap to go on with."""
        horizon = self.search.horizons[stage]
        configs = sorted(self._hopefuls(horizon), key=config_order)
        places = FIELD if stage == self.stage else LATER_FIELD
        if len(configs) > places:
            ranked = [
                configs[at] for at in np.argsort(self._means(configs, horizon), kind="stable")
            ]
            # Half go to the best. The others thin out down the ranks, so that all regions are seen.
            half, rest = places // 2, len(ranked) - places // 2
            spaced = (half + max(n, rest * n * n // (half * half)) for n in range(half))
            configs = [*ranked[:half], *(ranked[at] for at in spaced)]
            if stage == self.stage:
                known = set(self._known())
                best = [config for config in ranked if config in known]
                cheapest = sorted(ranked, key=self._to_finish)
                configs = list(dict.fromkeys([*configs, *best[:EXTRAS], *cheapest[:EXTRAS]]))
        return Outlook(horizon, self.tokens[horizon], configs)

    def _round(self, left: int) -> Round | None:
        outlooks = [self._outlook(stage) for stage in range(self.stage, len(self.search.horizons))]
        if not outlooks[0].configs:
            return None
        outlooks = [outlook for outlook in outlooks if outlook.configs]
        horizons = len(self.search.horizons)
        ahead = (horizons - self.stage - 1 + left / (LATER_ROUNDS + 1)) / horizons
        market = Market(self.purse, self.stage, ahead)
        return Round(market, self.surface, outlooks, not left, self.shuffler)

    def _to_finish(self, config: Config) -> int:
        return self.purse.price(config, self.search.seeds, self.horizon)

    def _give_up_seeds(self) -> None:
        """Go on with as many seeds as leave enough to replace a favourite that has failed."""
        search = self.search
        while len(search.seeds) > 1:
            opened = self._round(left=1)
            if not opened or opened.can_afford_the_best():
                return
            search.seeds = search.seeds[:-1]

    def open_round(self, left: int) -> Round | None:
        """A round that has bought its leader. `left` rounds follow it here, and none a final."""
        if left and self.favourite in self._seen(has_loss=False):
            self._give_up_seeds()
        opened, purse, known = self._round(left), self.purse, self._known()
        if not opened:
            return None
        # A new configuration may give no loss, so enough is kept to finish one that has given one.
        room, fallback = purse.room(self.stage), min(map(self._to_finish, known), default=0)
        leader = (left and opened.leader(room - fallback)) or opened.leader(room, known)
        if not leader:
            return None
        self.favourite = leader
        opened.buy(leader, "it is the best pick at its price")
        opened.market.kept = max(self._to_finish(leader), fallback) if left else 0
        return opened

    def _known(self) -> list[Config]:
        """The configurations whose runs at this horizon have all given a loss."""
        lost = set(self._seen(has_loss=False))
        return [config for config in dict.fromkeys(self._seen(has_loss=True)) if config not in lost]

    def _leader(self) -> Config | None:
        known = self._known()
        return known[int(np.argmin(self._means(known, self.horizon)))] if known else None

    def _go_outward(self, leader: Config | None, seeds: Sequence[int]) -> None:
        """Buy the next step beyond each edge that the leader lies at."""
        search, purse = self.search, self.purse
        additions: Additions = {}
        for config, reason in outward(search, leader, search.tried()).items():
            kept = self._to_finish(leader) if leader else 0
            if self._to_finish(config) + kept <= purse.room(self.stage):
                purse.pay(config, seeds, self.horizon)
                additions[config] = reason
        if additions:
            # The rest of that edge joins the grid too, for later rounds to choose from.
            edge = outward(search, leader, search.configs, whole_edge=True)
            search.configs = [*search.configs, *edge]
            extend(search, additions, self.horizon)
            self.surface = self._fitted()

    def follow_up(self) -> bool:
        """Buy more if no run has given a loss or the leader is at an edge, and say so."""
        leader, asked = self._leader(), len(self.search.asked)
        opened = None if leader else self.open_round(left=1)
        if opened:
            opened.buy_what_pays()
        else:
            self._go_outward(leader, self.search.seeds[:1])
        return len(self.search.asked) > asked

    def _finalists(self) -> dict[Config, list[float]]:
        search, horizon = self.search, self.horizon
        seeds = list(dict.fromkeys(run.seed for run in search.asked if run.horizon == horizon))
        tried = [c for c in search.tried(horizon) if not self.purse.price(c, seeds, horizon)]
        return search.losses(tried, seeds, horizon)

    def mend(self, stage: int) -> bool:
        """Hold another final if all finalists failed or the winner is at an edge, and say so."""
        self.stage, asked = stage, len(self.search.asked)
        winner = next(iter(self._finalists()), None)
        if winner:
            self._go_outward(winner, self.search.seeds)
        else:
            self.open_round(left=0)
        return len(self.search.asked) > asked

    def crown(self, stage: int) -> None:
        self.stage = stage
        self.search.crown(self._finalists(), self.horizon)
        for config in dict.fromkeys(self._seen(has_loss=False)):
            self.search.decide(self.horizon, config, "dropped", "a run of it gave no loss")

    def pending(self) -> list[PendingRuns]:
        """A bound on what it may still ask for: the rest of the grid, or of its allowance."""
        search, found = self.search, []
        befores = dict(search.after(self.horizon))
        whole = len(search.configs) * len(search.seeds)
        for horizon in search.horizons[self.stage :]:
            runs = whole - sum(run.horizon == horizon for run in search.asked)
            found.append(PendingRuns(horizon, runs, befores.get(horizon)))
        if search.allowance is None:
            return found
        part = max(0, search.allowance - self.purse.spent) / max(1, sum(p.runs > 0 for p in found))
        return [pending._replace(tokens=part) for pending in found]


def _hold_round(seekers: Sequence[Seeker], left: int) -> None:
    rounds = [opened for opened in (seeker.open_round(left) for seeker in seekers) if opened]
    for opened in rounds:
        opened.buy_what_pays()
    most = max(seeker.purse.effort for seeker in seekers)
    for opened in rounds:
        # A budget gives lines equal parts, and none should spend its part early to keep in step.
        if opened.purse.search.allowance is None or not opened.market.ahead:
            opened.catch_up(most)


def _wait(seekers: Sequence[Seeker]) -> None:
    for seeker in seekers:
        seeker.wait()


def _search(seekers: Sequence[Seeker]) -> None:
    _wait(seekers)
    first = seekers[0].search
    for stage in range(len(first.horizons)):
        for seeker in seekers:
            seeker.stage = stage
        rounds = LATER_ROUNDS if stage or first.earlier else FIRST_ROUNDS
        for left in range(rounds, 0, -1):
            _hold_round(seekers, left)
            _wait(seekers)
        while sum(seeker.follow_up() for seeker in seekers):
            _wait(seekers)
        # The final runs beside the next horizon's first round, and so costs no wait of its own.
        _hold_round(seekers, left=0)
    _wait(seekers)
    for stage in range(len(first.horizons)):
        while sum(seeker.mend(stage) for seeker in seekers):
            _wait(seekers)
        for seeker in seekers:
            seeker.crown(stage)


def search_with_model(searches: Sequence[Search]) -> None:
    """Search lines that have the same horizons, as far as their results allow."""
    seekers = [Seeker(search) for search in searches]
    try:
        _search(seekers)
    except UndecidedError:
        for seeker in seekers:
            seeker.search.pending = seeker.pending()
            seeker.search.decided = False
