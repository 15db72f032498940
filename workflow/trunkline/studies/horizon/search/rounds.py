"""One round of the model's search: buy runs, best value first, by their knowledge gradient.

A run's gain is the fall that it should bring in the expected loss of the picks, at its own horizon
and at the longer ones.
"""

import math
import random
from collections.abc import Collection, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from trunkline.studies.horizon.lines import Config
from trunkline.studies.horizon.search.exact import Array, total
from trunkline.studies.horizon.search.purse import Market
from trunkline.studies.horizon.search.surface import MISFIT, MOST_EXCESS, Surface

MOST_PURCHASES = 24
# The futures that a round keeps. They are a normal distribution's quantiles, in a shuffled order.
DRAWS = 32
QUANTILES = [round(NormalDist().inv_cdf((n + 0.5) / DRAWS), 4) for n in range(DRAWS)]


class Outlook(NamedTuple):
    """One horizon, as a round sees it."""

    horizon: float
    tokens: float
    # Those that could win it.
    configs: list[Config]


class Round:
    """Runs at the first of `outlooks`, on the first seed, or in a final on all seeds."""

    def __init__(
        self,
        market: Market,
        surface: Surface,
        outlooks: Sequence[Outlook],
        is_final: bool,
        shuffler: random.Random,
    ) -> None:
        self.market, self.purse = market, market.purse
        self.surface, self.is_final, self.shuffler = surface, is_final, shuffler
        self.horizon, _, self.configs = outlooks[0]
        search = self.purse.search
        self.seeds = search.seeds if is_final else search.seeds[:1]
        # The search minimizes the mean loss of the picks, over all its horizons.
        self._horizons = len(search.horizons)
        self.purchases = 0
        points = surface.points(
            [config for outlook in outlooks for config in outlook.configs],
            [outlook.tokens for outlook in outlooks for _ in outlook.configs],
        )
        mean, self._covariance = surface.mean(points), surface.covariance(points)
        self._starts = np.cumsum([0, *(len(outlook.configs) for outlook in outlooks[:-1])])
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
        return np.array([self.purse.price(c, seeds, self.horizon) for c in self.configs], float)

    def _as_loss(self, costs: Array) -> Array:
        """The loss at this horizon that these tokens are worth."""
        return costs * self.market.token_prices([0]) * self._horizons

    def leader(self, room: float, among: Collection[Config] = ()) -> Config | None:
        """The best pick at its price, of those that `room` can take through all seeds."""
        costs = self._costs(self.purse.search.seeds)
        values = self.behind + self._as_loss(costs)
        possible = [
            at
            for at, config in enumerate(self.configs)
            if costs[at] <= max(0, room) and (config in among or not among)
        ]
        return self.configs[min(possible, key=values.__getitem__)] if possible else None

    def can_afford_the_best(self) -> bool:
        best = self.configs[int(self.behind.argmin())]
        return self.purse.price(best, self.purse.search.seeds, self.horizon) <= self.market.spare

    def _draws(self) -> Array:
        return np.array(sorted(QUANTILES, key=lambda _: self.shuffler.random()))

    def _shifts(self, at: int) -> Array:
        """How far each mean moves if this purchase turns out one sd worse than expected."""
        return self._covariance[at] / np.sqrt(max(self._covariance[at, at], 0) + self._noise[at])

    def buy(self, config: Config, reason: str) -> None:
        """Ask for a configuration's runs, unless it has them."""
        cost = self.purse.price(config, self.seeds, self.horizon)
        if not cost:
            return
        shifts = self._shifts(self.configs.index(config))
        self._futures += self._draws()[:, None] * shifts
        self._covariance -= shifts[:, None] * shifts
        self.purchases += 1
        self.purse.pay(config, self.seeds, self.horizon)
        decision = "gets all seeds" if self.is_final and len(self.seeds) > 1 else "bought"
        search = self.purse.search
        search.decide(self.horizon, config, decision, f"{reason}, for {cost:,}{search.cost_unit}")

    def _expected_loss(self, futures: Array) -> Array:
        """The mean loss of the best picks, from an array of offers by draws by points."""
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
        """The place, gain and price of the best value, among runs of up to `most` tokens."""
        costs = self._costs(self.seeds)
        offered = np.flatnonzero((costs > 0) & (costs <= min(most, self.market.spare))).tolist()
        if not offered or self.purchases >= MOST_PURCHASES:
            return None
        gains = self._gains(offered, np.flatnonzero(costs).tolist())
        prices = costs[offered] * self.market.token_prices(costs[offered].tolist())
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
            spread, unit = self.surface.spread, self.purse.search.unit
            reason = (
                f"it is expected {self.behind[at] * spread:.2g} {unit} behind the best, and to "
                f"improve the picks by {gain * spread:.2g}"
            )
            self.buy(self.configs[at], reason)

    def catch_up(self, effort: float) -> None:
        """Buy the best that is left, while that brings the search nearer to this effort."""
        while True:
            offer = self._best_offer(2 * (effort - self.purse.effort) * self.purse.passage)
            if not offer:
                return
            self.buy(
                self.configs[offer[0]], "it matches the effort of a line that this is compared with"
            )
