"""The fit L = E + A D^-alpha of a line's loss over its tokens, with its intervals.

At a fixed alpha the model is linear, so `Fit` scans alpha and solves for E and A. Its intervals are
profile intervals: they hold the curves whose squared error is within an allowance of the best.
`HeldFit` holds E or alpha at a given value, which leaves a straight line and gives no interval.
`docs/fitting.md` gives the reasons.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from trunkline.sweep.verdicts import t_quantile

Array = NDArray[np.float64]

ALPHAS = np.geomspace(1e-3, 4.0, 600)
PARAMETERS = 3
# One or two seeds tell little of noise that grows along a trunk, so their variance counts more.
FEW_SEEDS, FEW_SEEDS_FACTOR = 2, 1.5


@dataclass(frozen=True)
class Curve:
    E: float
    A: float
    alpha: float

    def __call__(self, tokens: Array) -> Array:
        return self.E + self.A * tokens**-self.alpha


def _linear_part(x: Array, losses: Array, alphas: Array) -> tuple[Array, Array, Array]:
    """Solve for the best E >= 0 and the best A at each alpha, and give their squared error."""
    basis = x ** -alphas[:, None]
    centred = basis - basis.mean(1, keepdims=True)
    scale = centred @ losses / (centred**2).sum(1)
    floor = losses.mean() - scale * basis.mean(1)
    scale = np.where(floor < 0, basis @ losses / (basis**2).sum(1), scale)
    floor = np.maximum(floor, 0)
    return floor, scale, ((floor[:, None] + scale[:, None] * basis - losses) ** 2).sum(1)


class Fit:
    """Least squares on the mean over seeds. Alpha is scanned, so no starting point is needed."""

    def __init__(self, tokens: Array, losses: Array) -> None:
        """Fit `losses`, which are [horizons, seeds], to `tokens`, which rise."""
        self.tokens, self.losses, self.mean = tokens, losses, losses.mean(1)
        # In units of the shortest horizon, so that no power underflows.
        self._x = tokens / tokens[0]
        self._errors = _linear_part(self._x, self.mean, ALPHAS)[2]
        best = int(self._errors.argmin())
        bracket = ALPHAS[max(best - 1, 0)], ALPHAS[min(best + 1, len(ALPHAS) - 1)]
        found = optimize.minimize_scalar(self._error, bounds=bracket, options={"xatol": 1e-12})
        alpha = float(found.x)
        floor, scale, error = self._best_at(alpha)
        self.curve = Curve(floor, scale * float(tokens[0]) ** alpha, alpha)
        self.error, self._scale = error, scale
        self.at_bound = floor == 0 or best in (0, len(ALPHAS) - 1)
        self.degrees_of_freedom = len(tokens) - PARAMETERS

    def _best_at(self, alpha: float) -> tuple[float, float, float]:
        """Solve for the best E and A at one alpha, and give their squared error."""
        floors, scales, errors = _linear_part(self._x, self.mean, np.array([alpha]))
        return float(floors[0]), float(scales[0]), float(errors[0])

    def _error(self, alpha: float) -> float:
        return self._best_at(alpha)[2]

    def _jacobian(self, x: Array) -> Array:
        power = x**-self.curve.alpha
        return np.stack([np.ones_like(x), power, -self._scale * power * np.log(x)], -1)

    def _allowance(self, gradient: Array) -> float:
        """Compute how far the squared error may rise, for the quantity with this gradient.

        Residuals miss noise that a seed carries along its trunk, and seeds miss a wrong form. So
        take the larger of the two variances, with Satterthwaite's degrees of freedom.
        """
        variances = [self.error / self.degrees_of_freedom]
        degrees = [self.degrees_of_freedom]
        seeds = self.losses.shape[1]
        if seeds > 1:
            weights = gradient @ np.linalg.pinv(self._jacobian(self._x))
            between_seeds = (weights @ self.losses).var(ddof=1)
            variances.append(float(between_seeds / seeds / (weights @ weights)))
            degrees.append(seeds - 1)
        largest = max(variances)
        if not largest:
            return 0.0
        shares = np.array(variances) / largest
        pooled = shares.sum() ** 2 / (shares**2 / degrees).sum()
        factor = FEW_SEEDS_FACTOR if seeds <= FEW_SEEDS else 1
        return float(t_quantile(pooled) ** 2 * largest * factor)

    def _alphas_within(self, allowance: float) -> tuple[float, float]:
        """Find the outermost alphas that the data allow, or 0 and infinity if there is no end."""
        limit, alpha = self.error + allowance, self.curve.alpha
        inside = np.append(ALPHAS[self._errors <= limit], alpha)
        below, above = ALPHAS[inside.min() > ALPHAS], ALPHAS[inside.max() < ALPHAS]

        def excess(value: float) -> float:
            return self._error(value) - limit

        low = optimize.brentq(excess, below[-1], inside.min()) if len(below) else 0.0
        high = optimize.brentq(excess, inside.max(), above[0]) if len(above) else math.inf
        return low, high

    def alpha_interval(self) -> tuple[float, float]:
        """Compute alpha's 95% profile interval, or NaN with no point to spare."""
        if self.degrees_of_freedom < 1:
            return math.nan, math.nan
        return self._alphas_within(self._allowance(np.array([0.0, 0.0, 1.0])))

    def band(self, tokens: Array) -> Array:
        """Compute a 95% profile interval for the mean loss at each budget, as [2, tokens].

        NaN for one seed, whose luck moves every horizon alike and so leaves no trace in the fit.
        """
        if self.degrees_of_freedom < 1 or self.losses.shape[1] == 1:
            return np.full((2, len(tokens)), math.nan)
        return np.array([self._loss_interval(x) for x in tokens / self.tokens[0]]).T

    def _loss_interval(self, x: float) -> tuple[float, float]:
        allowance = self._allowance(self._jacobian(np.array(x)))
        ends = np.clip(self._alphas_within(allowance), ALPHAS[0], ALPHAS[-1])
        alphas = np.linspace(ends[0], ends[1], 101)
        floor, scale, errors = _linear_part(self._x, self.mean, alphas)
        # At a fixed alpha the model is linear, and its predictions spread by their leverage.
        basis, here = self._x ** -alphas[:, None], x**-alphas
        spread = basis.var(1) * len(self._x)
        leverage = 1 / len(self._x) + (here - basis.mean(1)) ** 2 / spread
        half = np.sqrt(np.maximum(self.error + allowance - errors, 0) * leverage)
        centre = floor + scale * here
        return float((centre - half).min()), float((centre + half).max())


def fit_if_possible(tokens: Array, losses: Array) -> Fit | None:
    """Fit the curve, or return None with under three horizons or a loss that does not fall."""
    if len(tokens) < PARAMETERS or losses[-1].mean() >= losses[0].mean():
        return None
    fit = Fit(tokens, losses)
    return fit if fit.curve.A > 0 else None


class Hold(NamedTuple):
    name: Literal["E", "alpha"]
    value: float


class HeldFit:
    """The fit with E or alpha held. It has no intervals, which would take that value as certain."""

    at_bound = False

    def __init__(self, tokens: Array, losses: Array, hold: Hold) -> None:
        if hold.name == "E":
            slope, intercept = np.polyfit(np.log(tokens), np.log(losses - hold.value), 1)
            self.curve = Curve(hold.value, math.exp(intercept), -float(slope))
        else:
            # In units of the shortest horizon, so that no power underflows.
            scale, floor = np.polyfit((tokens / tokens[0]) ** -hold.value, losses, 1)
            self.curve = Curve(float(floor), float(scale * tokens[0] ** hold.value), hold.value)
        self.degrees_of_freedom = len(tokens) - 2

    def alpha_interval(self) -> tuple[float, float]:
        return math.nan, math.nan

    def band(self, tokens: Array) -> Array:
        return np.full((2, len(tokens)), math.nan)


def held_fit_if_possible(tokens: Array, losses: Array, hold: Hold) -> HeldFit | None:
    """Fit [horizons, seeds], or return None with one horizon or a loss that does not fall."""
    mean = losses.mean(axis=1)
    return HeldFit(tokens, mean, hold) if len(tokens) > 1 and mean[-1] < mean[0] else None
