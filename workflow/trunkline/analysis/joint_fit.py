"""The fit L = E + A N^-alpha + B D^-beta, over models of several sizes.

N is the parameters and D the tokens. The fit minimizes a Huber loss of the log residuals, or else
the squared error, by L-BFGS from the best few points on a grid of exponents. Intervals come from a
bootstrap over the runs, widened by the error that all runs of one size may share.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy import optimize, special

from trunkline.analysis.power_law import Array
from trunkline.sweep.verdicts import t_quantile

Objective = Literal["huber", "squares"]
HUBER_DELTA = 1e-3
START_EXPONENTS = np.geomspace(0.05, 2.0, 14)
STARTS, RESAMPLES = 6, 200
EXPONENT_BOUNDS, LOG_BOUNDS = (1e-3, 4.0), (-20.0, 10.0)
# With SciPy's defaults, each resample stops near its start, and intervals are 30 times too narrow.
TIGHT = {"ftol": 1e-15, "gtol": 1e-12, "maxiter": 2000}
FLOPS_PER_PARAMETER_AND_TOKEN = 6
SIZE_STEP = 1.25


@dataclass(frozen=True)
class Surface:
    E: float
    A: float
    alpha: float
    B: float
    beta: float

    def __call__(self, params: Array | float, tokens: Array | float) -> Array:
        by_size = self.A * np.power(params, -self.alpha)
        return np.asarray(self.E + by_size + self.B * np.power(tokens, -self.beta))

    @property
    def params_exponent(self) -> float:
        """The best size grows as compute to this power."""
        return self.beta / (self.alpha + self.beta)

    def optimal(self, flops: float) -> tuple[float, float]:
        """Find the parameters and tokens with the lowest loss for these FLOPs, taken as 6 N D."""
        product = flops / FLOPS_PER_PARAMETER_AND_TOKEN
        with np.errstate(over="ignore", divide="ignore"):
            balance = self.alpha * self.A / (self.beta * self.B)
            params = np.power(balance, 1 / (self.alpha + self.beta)) * product**self.params_exponent
            return float(params), float(product / params)


def distinct_sizes(params: Array) -> int:
    """Count the sizes that are clearly apart. Closer ones differ in design, and not in scale."""
    count, last = 0, 0.0
    for size in np.unique(params):
        if size >= SIZE_STEP * last:
            count, last = count + 1, size
    return count


def shortfall(params: Array, tokens: Array, shared: bool) -> str:
    """Say why these runs cannot determine the surface, or return "" if they can."""
    needed = 4 if shared else 5
    points = len(set(zip(params, tokens, strict=True)))
    if distinct_sizes(params) == 1 < len(set(params)):
        span = params.max() / params.min() - 1
        return f"the sizes span only {span:.1%}, which says nothing about scale"
    for count, what in ((distinct_sizes(params), "model sizes"), (len(set(tokens)), "budgets")):
        if count < needed - 2:
            return f"the fit needs {needed - 2} {what}, and there are {count}"
    if points < needed:
        return f"the fit needs {needed} runs that differ in size or budget, and there are {points}"
    logs = np.log([params, tokens])
    if abs(np.corrcoef(logs)[0, 1]) > 1 - 1e-6:
        return "size and budget grow in step in every run, so their effects cannot be told apart"
    return ""


class JointFit:
    """The surface that fits some runs best. With `shared`, alpha and beta are one exponent.

    The search moves a point (ln E, ln A, ln B, alpha[, beta]), with N and D in units of their
    geometric means.
    """

    def __init__(
        self, params: Array, tokens: Array, losses: Array, shared: bool, objective: Objective
    ) -> None:
        self.params, self.tokens, self.losses = params, tokens, losses
        self.shared, self.objective = shared, objective
        logs = np.log([params, tokens])
        self._middle = logs.mean(1)
        self._logs = logs - self._middle[:, None]
        weights = np.ones(len(losses))
        found = (self._descend(start, weights) for start in self._starts())
        self.error, self._point = min(found, key=lambda pair: pair[0])
        self.surface = self._surface(self._point)
        self.degrees_of_freedom = len(set(zip(params, tokens, strict=True))) - len(self._point)
        share = np.exp(self._point[:3]) / losses.mean()
        ends = np.isclose(self._point[3:, None], EXPONENT_BOUNDS)
        self.at_bound = bool((share < 1e-4).any() or ends.any())

    def _starts(self) -> list[Array]:
        """Pick the best starting points on a grid of exponents. At each, the rest is linear."""
        scored = []
        for alpha, beta in itertools.product(START_EXPONENTS, repeat=2):
            if self.shared and alpha != beta:
                continue
            powers = np.exp(-np.array([[alpha], [beta]]) * self._logs)
            basis = np.vstack([np.ones_like(self.losses), powers]).T / self.losses[:, None]
            scales, error = optimize.nnls(basis, np.ones_like(self.losses))
            logs = np.log(np.maximum(scales, 1e-2 * self.losses.min()))
            exponents = [alpha] if self.shared else [alpha, beta]
            scored.append((error, np.array([*logs, *exponents])))
        return [start for _, start in sorted(scored, key=lambda pair: pair[0])[:STARTS]]

    def _cost(self, point: Array, weights: Array) -> tuple[float, Array]:
        """Compute the objective at a point, and its gradient."""
        terms = np.exp(point[1:3, None] - point[[3, -1], None] * self._logs)
        floor = math.exp(point[0])
        predicted = floor + terms[0] + terms[1]
        if self.objective == "squares":
            residuals = predicted - self.losses
            costs, slopes = residuals**2, 2 * residuals * weights
        else:
            residuals = np.log(predicted / self.losses)
            costs = special.huber(HUBER_DELTA, residuals)
            slopes = residuals.clip(-HUBER_DELTA, HUBER_DELTA) * weights / predicted
        exponents = -(terms * self._logs) @ slopes
        exponents = exponents.sum(keepdims=True) if self.shared else exponents
        return float(costs @ weights), np.array([floor * slopes.sum(), *terms @ slopes, *exponents])

    def _descend(self, start: Array, weights: Array) -> tuple[float, Array]:
        bounds = [LOG_BOUNDS] * 3 + [EXPONENT_BOUNDS] * (len(start) - 3)
        found = optimize.minimize(  # type: ignore[call-overload]
            self._cost, start, (weights,), "L-BFGS-B", jac=True, bounds=bounds, options=TIGHT
        )
        return float(found.fun), found.x

    def _surface(self, point: Array) -> Surface:
        alpha, beta = exponents = point[[3, -1]]
        by_size, by_tokens = np.exp(point[1:3] + exponents * self._middle)
        return Surface(*map(float, (np.exp(point[0]), by_size, alpha, by_tokens, beta)))

    @cached_property
    def resampled(self) -> list[Surface]:
        """Fits to runs drawn with replacement. There are none if too few runs are to spare."""
        if self.degrees_of_freedom < len(self._point):
            return []
        generator, count = np.random.default_rng(0), len(self.losses)
        draws = generator.multinomial(count, np.full(count, 1 / count), RESAMPLES)
        return [self._surface(self._descend(self._point, draw)[1]) for draw in draws]

    @property
    def sizes_to_spare(self) -> int:
        """The sizes beyond those that the surface's dependence on size uses up."""
        return len(set(self.params)) - (2 if self.shared else 3)

    @cached_property
    def _shifted(self) -> list[Surface]:
        """Refit once for each size, with its runs shifted by the error that sizes seem to have."""
        masks = [self.params == size for size in np.unique(self.params)]
        predicted = self.surface(self.params, self.tokens)
        errors = np.array([np.log(self.losses / predicted)[mask].mean() for mask in masks])
        sd = math.sqrt(errors @ errors / self.sizes_to_spare)
        surfaces = []
        for mask in masks:
            other = copy.copy(self)
            other.losses, other.objective = predicted * np.exp(sd * mask), "squares"
            surfaces.append(self._surface(other._descend(self._point, np.ones(len(mask)))[1]))
        return surfaces

    def interval(
        self, quantity: Callable[[Surface], float], within_sizes: bool = False
    ) -> tuple[float, float]:
        """Compute a positive quantity's interval, or NaN if too few runs or sizes are to spare.

        Resampled runs give one part, which is wider with few runs, as Student's t is. They miss an
        error that all runs of a size share, such as a badly tuned rate, so that part is added in
        squares. A quantity that is measured `within_sizes` can do without it.
        """
        has_spare_sizes = self.sizes_to_spare > 0
        if not (self.resampled and (has_spare_sizes or within_sizes)):
            return math.nan, math.nan
        tail = special.ndtr(-t_quantile(self.degrees_of_freedom))
        values = [quantity(other) for other in self.resampled]
        ends = np.quantile(values, [tail, 1 - tail], method="weibull")
        if not has_spare_sizes:
            return float(ends[0]), float(ends[1])
        middle = np.float64(quantity(self.surface))
        with np.errstate(all="ignore"):
            moves = np.log(np.array([quantity(other) for other in self._shifted]) / middle)
            shared = t_quantile(self.sizes_to_spare) * np.sqrt(moves @ moves)
            below, above = np.exp(np.hypot(np.log(ends / middle), shared))
            return float(middle / below), float(middle * above)
