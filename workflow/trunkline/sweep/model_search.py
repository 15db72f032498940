"""The policy `model`: Bayesian optimization that counts what each run costs.

It fits a Gaussian process (`surface.py`) to the losses so far, over settings and tokens. Then it
goes through the horizons, shortest first, with a few rounds on the first seed and a final on all
seeds at each. A `Round` buys the expected best configuration, and then other runs by their
knowledge gradient: the fall that a run should bring in the loss of the configurations that are
picked in the end, at its own horizon and the longer ones. It stops when the best gain per token is
under a threshold (`spending.py`). Without a budget, a descent over the best run's neighbours comes
before each final.

A `LineSearch` takes one line through those rounds. Lines that are compared take them together,
and each is brought up to the effort of the one that has spent the most.

The order of all operations here is pinned by a test. Any change would send users' unfinished sweeps
down another path, where their stored runs are of no use. So new rules get a new `SEARCH_RULES`.
"""

import math
import random
from collections.abc import Collection, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from trunkline.sweep.lines import Config, config_order
from trunkline.sweep.search import (
    Additions,
    Observation,
    PendingRuns,
    Search,
    UndecidedError,
    extend,
    outward,
)
from trunkline.sweep.spending import Account, Threshold
from trunkline.sweep.surface import MISFIT, MOST_EXCESS, Array, Surface, axes_of, rounded, total

MOST_PURCHASES = 24
# How many outcomes of its purchases a round imagines: normal quantiles, in a shuffled order.
DRAWS = 32
QUANTILES = [round(NormalDist().inv_cdf((n + 0.5) / DRAWS), 4) for n in range(DRAWS)]


class Shortlist(NamedTuple):
    """The configurations that a round considers for one horizon."""

    horizon: float
    tokens: float
    configs: list[Config]


def _purchase(
    account: Account, config: Config, seeds: Sequence[int], horizon: float, reason: str
) -> bool:
    """Ask for a configuration's missing runs, note why, and say whether there were any."""
    cost, search = account.price(config, seeds, horizon), account.search
    if cost:
        account.pay(config, seeds, horizon)
        decision = "gets all seeds" if len(seeds) > 1 else "bought"
        search.decide(horizon, config, decision, f"{reason}, for {cost:,}{search.cost_unit}")
    return bool(cost)


class Round:
    """Chooses runs at the first horizon of `shortlists`: on one seed, or in a final on all."""

    def __init__(
        self,
        threshold: Threshold,
        surface: Surface,
        shortlists: Sequence[Shortlist],
        is_final: bool,
        shuffler: random.Random,
    ) -> None:
        self.threshold, self.account = threshold, threshold.account
        self.surface, self.is_final, self.shuffler = surface, is_final, shuffler
        self.horizon, _, self.configs = shortlists[0]
        search = self.account.search
        self.seeds = search.seeds if is_final else search.seeds[:1]
        # The search minimizes the mean loss of the picks, over all its horizons.
        self._horizons = len(search.horizons)
        self.purchases = 0
        points = surface.points(
            [config for shortlist in shortlists for config in shortlist.configs],
            [shortlist.tokens for shortlist in shortlists for _ in shortlist.configs],
        )
        mean, self._covariance = surface.mean(points), surface.covariance(points)
        self._starts = np.cumsum([0, *(len(shortlist.configs) for shortlist in shortlists[:-1])])
        own = mean[: len(self.configs)]
        self.behind = own - own.min()
        if not is_final:
            # Whatever wins has to be run with the other seeds too.
            own += self._as_loss(self._costs(search.seeds[1:]))
        self._futures = np.tile(mean, (DRAWS, 1))
        misfit = MISFIT * np.minimum(self.behind, MOST_EXCESS)
        luck = 1 / len(self.seeds) - 1 / surface.seeds
        self._noise = surface.noise * surface.noise * luck + misfit * misfit + 1e-12

    def _costs(self, seeds: Sequence[int]) -> Array:
        return np.array([self.account.price(c, seeds, self.horizon) for c in self.configs], float)

    def _as_loss(self, costs: Array) -> Array:
        """Convert tokens into the loss at this horizon that they are worth."""
        return costs * self.threshold.token_prices([0]) * self._horizons

    def leader(self, room: float, among: Collection[Config] = ()) -> Config | None:
        """Pick the best configuration for its cost, of those whose seeds all fit into `room`."""
        costs = self._costs(self.account.search.seeds)
        values = self.behind + self._as_loss(costs)
        possible = [
            at
            for at, config in enumerate(self.configs)
            if costs[at] <= max(0, room) and (config in among or not among)
        ]
        return self.configs[min(possible, key=values.__getitem__)] if possible else None

    def can_afford_the_best(self) -> bool:
        best = self.configs[int(self.behind.argmin())]
        return (
            self.account.price(best, self.account.search.seeds, self.horizon)
            <= self.threshold.spare
        )

    def _draws(self) -> Array:
        return np.array(sorted(QUANTILES, key=lambda _: self.shuffler.random()))

    def _shifts(self, at: int) -> Array:
        """Compute how far each mean moves if this run turns out one sd worse than expected."""
        return self._covariance[at] / np.sqrt(max(self._covariance[at, at], 0) + self._noise[at])

    def buy(self, config: Config, reason: str) -> None:
        """Ask for a configuration's runs, unless it has them."""
        if not _purchase(self.account, config, self.seeds, self.horizon, reason):
            return
        shifts = self._shifts(self.configs.index(config))
        self._futures += self._draws()[:, None] * shifts
        self._covariance -= shifts[:, None] * shifts
        self.purchases += 1

    def _expected_loss(self, futures: Array) -> Array:
        """Average the loss of the best picks, from an array of offers by draws by points."""
        lowest = np.minimum.reduceat(futures, self._starts, axis=-1).T
        return total(total(lowest)) / (DRAWS * self._horizons)

    def _gains(self, offered: Sequence[int], unbought: Sequence[int]) -> Array:
        barred = np.zeros((len(offered) + 1, 1, len(self._covariance)))
        if self.is_final:
            # No round follows, so only what has all seeds can win this horizon.
            barred[:, 0, unbought] = 1 / MOST_EXCESS
            barred[range(len(offered)), 0, offered] = 0
        futures = self._futures + barred
        # Each result is taken both ways, so that the draws' own luck cancels.
        shifts = np.array([self._shifts(at) for at in offered])[:, None]
        moves = self._draws()[:, None] * shifts
        after = self._expected_loss(futures[:-1] + moves) + self._expected_loss(
            futures[:-1] - moves
        )
        return self._expected_loss(futures[-1:]) - after / 2

    def _best_offer(self, most: float) -> tuple[int, float, float] | None:
        """Find the run of up to `most` tokens with the best gain for its price, and give both."""
        costs = self._costs(self.seeds)
        offered = np.flatnonzero((costs > 0) & (costs <= min(most, self.threshold.spare))).tolist()
        if not offered or self.purchases >= MOST_PURCHASES:
            return None
        gains = self._gains(offered, np.flatnonzero(costs).tolist())
        prices = costs[offered] * self.threshold.token_prices(costs[offered].tolist())
        best = int((gains / prices).argmax())
        return offered[best], float(gains[best]), float(prices[best])

    def buy_what_pays(self) -> None:
        while True:
            offer = self._best_offer(math.inf)
            if not offer:
                return
            at, gain, price = offer
            if gain < price:
                return
            spread, unit = self.surface.spread, self.account.search.unit
            reason = (
                f"it is expected {self.behind[at] * spread:.2g} {unit} behind the best, and to "
                f"improve the picks by {gain * spread:.2g}"
            )
            self.buy(self.configs[at], reason)

    def catch_up(self, effort: float) -> None:
        """Buy the best that is left, while that brings the search nearer to this effort."""
        while True:
            offer = self._best_offer(2 * (effort - self.account.effort) * self.account.full_run)
            if not offer:
                return
            self.buy(
                self.configs[offer[0]], "it matches the effort of a line that this is compared with"
            )


# The rounds on the first seed, at the first horizon and at each later one.
FIRST_ROUNDS, LATER_ROUNDS = 3, 2
# How many of the best configurations a round considers at its own horizon, and at each longer one.
FIELD, LATER_FIELD = 48, 24
# To those of its own it adds so many of the best that have run, and of the cheapest to finish.
EXTRAS = 8
# The first version of the rules that has the descent.
DESCENT_SINCE = 2


class LineSearch:
    """The state of one line's search. `rung` is the index of the horizon that it is at."""

    def __init__(self, search: Search) -> None:
        self.search, self.account = search, Account(search)
        self.shuffler = random.Random(search.search_seed)
        self.tokens = {h: search.span(search.configs[0], h).tokens for h in search.horizons}
        self.rung, self.all_seeds = 0, len(search.seeds)
        # The leader of the last round.
        self.last_leader: Config | None = None
        # The runs of this horizon whose neighbours have been tried.
        self._descended: set[Config] = set()
        self.runs: list[Observation] = []
        self.surface = self._fitted()

    def _fitted(self) -> Surface:
        search = self.search
        axes = axes_of(search.axes, [*search.configs, *(run.config for run in search.earlier)])
        first = self.tokens[search.horizons[0]]
        return Surface(axes, first, self.all_seeds, self.runs, search.earlier)

    @property
    def horizon(self) -> float:
        return self.search.horizons[self.rung]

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
        """List the configurations with a finished run at this horizon that has a loss, or none."""
        here = (run for run in self.runs if run.tokens == self.tokens[self.horizon])
        return [run.config for run in here if math.isfinite(run.loss) == has_loss]

    def _contenders(self, horizon: float) -> list[Config]:
        """List the configurations that could still win a horizon."""
        lost = [run for run in self.runs if not math.isfinite(run.loss)]
        here = {run.config for run in lost if run.tokens == self.tokens[horizon]}
        left = [config for config in self.search.configs if config not in here]
        # What diverged in a shorter run does so in a longer one, so it is the last resort.
        before = {run.config for run in lost if run.tokens < self.tokens[horizon]}
        return [config for config in left if config not in before] or left

    def _means(self, configs: Sequence[Config], horizon: float) -> list[float]:
        points = self.surface.points(configs, [self.tokens[horizon]] * len(configs))
        return list(self.surface.mean(points))

    def _shortlist(self, rung: int) -> Shortlist:
        """Choose whom to consider at a horizon: the best, some of the rest, and the cheapest."""
        horizon = self.search.horizons[rung]
        configs = sorted(self._contenders(horizon), key=config_order)
        places = FIELD if rung == self.rung else LATER_FIELD
        if len(configs) > places:
            ranked = [
                configs[at] for at in np.argsort(self._means(configs, horizon), kind="stable")
            ]
            # Half go to the best. The others thin out down the ranks, so that all regions are seen.
            half, rest = places // 2, len(ranked) - places // 2
            spaced = (half + max(n, rest * n * n // (half * half)) for n in range(half))
            configs = [*ranked[:half], *(ranked[at] for at in spaced)]
            if rung == self.rung:
                known = set(self._known())
                best = [config for config in ranked if config in known]
                cheapest = sorted(ranked, key=self._to_finish)
                configs = list(dict.fromkeys([*configs, *best[:EXTRAS], *cheapest[:EXTRAS]]))
        return Shortlist(horizon, self.tokens[horizon], configs)

    def _round(self, left: int) -> Round | None:
        shortlists = [self._shortlist(rung) for rung in range(self.rung, len(self.search.horizons))]
        if not shortlists[0].configs:
            return None
        shortlists = [shortlist for shortlist in shortlists if shortlist.configs]
        horizons = len(self.search.horizons)
        ahead = (horizons - self.rung - 1 + left / (LATER_ROUNDS + 1)) / horizons
        threshold = Threshold(self.account, self.rung, ahead)
        return Round(threshold, self.surface, shortlists, not left, self.shuffler)

    def _to_finish(self, config: Config) -> int:
        return self.account.price(config, self.search.seeds, self.horizon)

    def _give_up_seeds(self) -> None:
        """Go on with as many seeds as leave enough to replace a leader that has failed."""
        search = self.search
        while len(search.seeds) > 1:
            opened = self._round(left=1)
            if not opened or opened.can_afford_the_best():
                return
            search.seeds = search.seeds[:-1]

    def open_round(self, left: int) -> Round | None:
        """Start a round with the most promising configuration that the budget allows.

        `left` more rounds follow at this horizon. The last one, the final, picks only among
        configurations that have given a loss here.
        """
        if left and self.last_leader in self._seen(has_loss=False):
            self._give_up_seeds()
        opened, account, known = self._round(left), self.account, self._known()
        if not opened:
            return None
        # A new configuration may give no loss, so enough is kept to finish one that has given one.
        room, fallback = account.room(self.rung), min(map(self._to_finish, known), default=0)
        leader = opened.leader(room - fallback) if left else None
        leader = leader or opened.leader(room, among=known)
        if not leader:
            return None
        self.last_leader = leader
        opened.buy(leader, "it is the best pick at its price")
        opened.threshold.kept = max(self._to_finish(leader), fallback) if left else 0
        return opened

    def _known(self) -> list[Config]:
        """List the configurations whose runs at this horizon have all given a loss."""
        lost = set(self._seen(has_loss=False))
        return [config for config in dict.fromkeys(self._seen(has_loss=True)) if config not in lost]

    def _leader(self) -> Config | None:
        known = self._known()
        return known[int(np.argmin(self._means(known, self.horizon)))] if known else None

    def _go_outward(
        self, leader: Config | None, seeds: Sequence[int], tried: Sequence[Config]
    ) -> None:
        """Buy the next step beyond each edge of `tried` that the leader lies at."""
        search, account = self.search, self.account
        additions: Additions = {}
        for config, reason in outward(search, leader, tried).items():
            kept = self._to_finish(leader) if leader else 0
            if self._to_finish(config) + kept <= account.room(self.rung):
                account.pay(config, seeds, self.horizon)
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
            self._go_outward(leader, self.search.seeds[:1], self.search.tried())
        return len(self.search.asked) > asked

    def may_descend(self) -> bool:
        """Say whether it has no budget, which it would spend anyway, and began with these rules."""
        search = self.search
        return search.allowance is None and all(
            search.rules(run) >= DESCENT_SINCE for run in search.asked
        )

    def _measured(self) -> dict[Config, float]:
        """Give the first seed's losses at this horizon, the lowest first."""
        known, first = set(self._known()), (self.search.seeds[0], self.tokens[self.horizon])
        runs = [r for r in self.runs if (r.seed, r.tokens) == first and r.config in known]
        return {r.config: r.loss for r in sorted(rounded(runs), key=lambda run: run.loss)}

    def descend(self) -> bool:
        """Buy the likeliest of the best run's untried neighbours, and say whether there were any.

        Across a narrow valley the losses spread so far that the surface cannot see the slope of
        its floor. So this goes by the measured losses, until a step brings no better one. A step
        has up to one run for each setting, of those that would be better if one sd luckier.
        """
        search, surface = self.search, self.surface
        best = next(iter(self._measured()), None)
        if best is None or best in self._descended:
            return False
        self._descended.add(best)
        tried = set(search.tried(self.horizon))
        others = [c for c in self._contenders(self.horizon) if c not in tried]
        near = sorted((c for c in others if surface.are_neighbours(best, c)), key=config_order)
        points = surface.points([best, *near], [self.tokens[self.horizon]] * (len(near) + 1))
        mean, covariance = surface.mean(points), surface.covariance(points)
        variance = np.diag(covariance) + covariance[0, 0] - 2 * covariance[0]
        hopes = (mean - mean[0] - np.sqrt(np.maximum(variance, 0)))[1:]
        order = np.argsort(hopes, kind="stable")[: len(surface.axes)]
        for config in (near[at] for at in order if hopes[at] < 0):
            reason = "it is a neighbour of the best run"
            _purchase(self.account, config, search.seeds[:1], self.horizon, reason)
        return len(search.tried(self.horizon)) > len(tried)

    def keep_the_best_run(self) -> None:
        """Put the best run of a descent into the final, whatever the surface expects of it."""
        for best in list(self._measured())[:1] if self._descended else ():
            _purchase(self.account, best, self.search.seeds, self.horizon, "it has the lowest loss")
        self._descended = set()

    def _finalists(self) -> dict[Config, list[float]]:
        search, horizon = self.search, self.horizon
        seeds = list(dict.fromkeys(run.seed for run in search.asked if run.horizon == horizon))
        tried = [c for c in search.tried(horizon) if not self.account.price(c, seeds, horizon)]
        return search.losses(tried, seeds, horizon)

    def repeat_final(self, rung: int) -> bool:
        """Hold another final if all finalists failed or the winner is at an edge, and say so."""
        self.rung, asked = rung, len(self.search.asked)
        winner = next(iter(self._finalists()), None)
        if winner:
            # What another horizon has tried says too little of this one to end the search.
            self._go_outward(winner, self.search.seeds, self.search.tried(self.horizon))
        else:
            self.open_round(left=0)
        return len(self.search.asked) > asked

    def record_winner(self, rung: int) -> None:
        self.rung = rung
        self.search.record_winner(self._finalists(), self.horizon)
        for config in dict.fromkeys(self._seen(has_loss=False)):
            self.search.decide(self.horizon, config, "dropped", "a run of it gave no loss")

    def pending(self) -> list[PendingRuns]:
        """Bound what it may still ask for: the rest of the grid, or of its allowance."""
        search, found = self.search, []
        befores = dict(search.after(self.horizon))
        whole = len(search.configs) * len(search.seeds)
        for horizon in search.horizons[self.rung :]:
            runs = whole - sum(run.horizon == horizon for run in search.asked)
            found.append(PendingRuns(horizon, runs, befores.get(horizon)))
        if search.allowance is None:
            return found
        part = max(0, search.allowance - self.account.spent) / max(
            1, sum(p.runs > 0 for p in found)
        )
        return [pending._replace(tokens=part) for pending in found]


def _hold_round(lines: Sequence[LineSearch], left: int) -> None:
    rounds = [opened for opened in (line.open_round(left) for line in lines) if opened]
    for opened in rounds:
        opened.buy_what_pays()
    most = max(line.account.effort for line in lines)
    for opened in rounds:
        # A budget gives lines equal parts, and none should spend its part early to keep in step.
        if opened.account.search.allowance is None or not opened.threshold.ahead:
            opened.catch_up(most)


def _wait(lines: Sequence[LineSearch]) -> None:
    for line in lines:
        line.wait()


def _search(lines: Sequence[LineSearch]) -> None:
    _wait(lines)
    first, descends = lines[0].search, True
    for rung in range(len(first.horizons)):
        for line in lines:
            line.rung = rung
        rounds = LATER_ROUNDS if rung or first.earlier else FIRST_ROUNDS
        for left in range(rounds, 0, -1):
            _hold_round(lines, left)
            _wait(lines)
        if rung == 0:
            # All lines or none, since they are compared.
            descends = all(line.may_descend() for line in lines)
        while sum(line.follow_up() or (descends and line.descend()) for line in lines):
            _wait(lines)
        for line in lines:
            line.keep_the_best_run()
        # The final runs beside the next horizon's first round, and so costs no wait of its own.
        _hold_round(lines, left=0)
    _wait(lines)
    for rung in range(len(first.horizons)):
        while sum(line.repeat_final(rung) for line in lines):
            _wait(lines)
        for line in lines:
            line.record_winner(rung)


def search_with_model(searches: Sequence[Search]) -> None:
    """Search lines that have the same horizons, as far as their results allow."""
    lines = [LineSearch(search) for search in searches]
    try:
        _search(lines)
    except UndecidedError:
        for line in lines:
            line.search.pending = line.pending()
            line.search.decided = False
