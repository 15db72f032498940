"""A Gaussian process for the loss over settings and tokens: a bowl that drifts, with bumps on it.

Its constants are in nats, for a sweep whose losses spread as those of large models do. A sweep that
spreads more is divided by its `spread` first. Distances are in doublings, or in steps of the grid
for a setting with negative values, and any two choices that are no numbers are one unit apart.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.sweep.lines import Config
from trunkline.sweep.scales import Scale, log2, positions, scale_of
from trunkline.sweep.search import Observation

# This file has its own linear algebra, which gives the same bits on every machine.
# IEEE 754 fixes the results of +, -, *, / and the square root. It does not fix those of `log`, nor
# the order in which a library sums or multiplies matrices. A search whose choice hung on those
# could take another path when it is resumed on another processor.

Array = NDArray[np.float64]


def total(rows: Array) -> Array:
    """Sum over the first axis, in order."""
    return np.add.accumulate(rows)[-1] if len(rows) else np.zeros(rows.shape[1:])


def products(a: Array, b: Array) -> Array:
    """Multiply the transpose of `a` by `b`."""
    result = np.zeros((a.shape[1], b.shape[1]))
    for of_a, of_b in zip(a, b, strict=True):
        result += of_a[:, None] * of_b
    return result


def cholesky(matrix: Array) -> Array:
    """Compute the lower triangular factor of a covariance."""
    rest, factor = matrix.copy(), np.zeros(matrix.shape)
    for at in range(len(matrix)):
        column = rest[at:, at] / np.sqrt(rest[at, at])
        factor[at:, at] = column
        rest[at:, at:] -= column[:, None] * column
    return factor


def whitened(factor: Array, columns: Array) -> Array:
    """Solve `factor @ solution = columns`."""
    solution = columns.copy()
    for at in range(len(factor)):
        solution[at] /= factor[at, at]
        solution[at + 1 :] -= factor[at + 1 :, at, None] * solution[at]
    return solution


# What a setting loses one unit from its best, and the sd of that and of the bowl's slopes. Tuned
# language models are that flat.
CURVATURE, CURVATURE_SD, SLOPE_SD = 0.005, 0.003, 0.015
# The sd of the change in a slope with each doubling of the tokens. That moves a best value by half
# a doubling, as the best batch size does move.
DRIFT_SD = 0.005
# The bumps: their sd, and their widths in units of a setting and in doublings of the tokens.
BUMP_SD, BUMP_WIDTH, BUMP_DURATION = 0.012, 2.5, 4.0
# A larger model is taken to differ from a smaller one as much as this many doublings of tokens do.
SIZE_DOUBLINGS = 2.0
# The sd of a horizon's level, which is all but unknown, and of what one seed adds to it.
LEVEL_SD, SEED_SD = 0.3, 0.01
# The data pick one of these sds for a run's noise, and one of these factors on the whole bowl.
NOISES, HEIGHTS = (0.002, 0.001, 0.004, 0.008), (1.0, 0.4, 0.16)
# Far from the best, a loss is no bowl: its excess is cut off, and a share of that counts as noise.
MOST_EXCESS, MISFIT = 0.15, 0.1
# The median excess at the first horizon of a sweep with a `spread` of 1.
USUAL_EXCESS = 0.025
# A run without a loss counts as this many sd worse than was expected, and never as the best.
FAILURE_SDS, FAILURE_NOISE = 0.5, 0.004
# The last digits of a loss differ between processors, and have no say.
LOSS_DIGITS = 7


class Axis(NamedTuple):
    """A setting that takes several values, and where each lies."""

    name: str
    index_in_config: int
    scale: Scale
    # One coordinate for a number. A choice has one for each value, and any two are a unit apart.
    places: dict[Any, list[float]]


def axes_of(names: Sequence[str], configs: Iterable[Config]) -> list[Axis]:
    axes = []
    for at, (name, column) in enumerate(zip(names, zip(*configs, strict=True), strict=True)):
        values = list(dict.fromkeys(column))
        scale = scale_of(name, values)
        if len(values) < 2:
            continue
        if scale == "choice":
            values.sort(key=str)
            rows = (np.eye(len(values)) - 1 / len(values)) * math.sqrt(0.5)
        else:
            values.sort()
            rows = np.array(positions(scale, values))[:, None]
        axes.append(Axis(name, at, scale, dict(zip(values, rows.tolist(), strict=True))))
    return axes


class Points(NamedTuple):
    """Configurations at horizons. Each array has a column for each point."""

    # A row for each coordinate.
    x: Array
    # The doublings since the first horizon, and those that a smaller model stands for.
    t: Array
    size: Array
    # Equal for points of one configuration and size, and -1 for a point between configurations.
    config: NDArray[np.int64]


def _same(a: NDArray[Any], b: NDArray[Any]) -> Array:
    return (a[:, None] == b).astype(float)


def _same_stage(a: Points, b: Points) -> Array:
    return _same(a.t, b.t) * _same(a.size, b.size)


def _same_config(a: Points, b: Points) -> Array:
    return _same(a.config, b.config) * (a.config >= 0)[:, None]


def _bowl(a: Points, b: Points) -> Array:
    """Compute the prior covariance of the smooth part of the loss."""
    dot, squares = products(a.x, b.x), products(a.x * a.x, b.x * b.x)
    lengths = total(a.x * a.x)[:, None] + total(b.x * b.x)
    apart, resized = a.t[:, None] - b.t, a.size[:, None] - b.size
    distance = (lengths - 2 * dot) / (BUMP_WIDTH * BUMP_WIDTH)
    distance += (apart * apart + resized * resized) / (BUMP_DURATION * BUMP_DURATION)
    # A rational quadratic kernel. It lies within 0.03 of Matern's 5/2, and needs no `exp`.
    near = BUMP_SD / (1 + distance * 5 / 12)
    drift = a.t[:, None] * b.t + a.size[:, None] * b.size
    covariance = SLOPE_SD * SLOPE_SD * dot + near * near
    covariance += CURVATURE_SD * CURVATURE_SD * (squares + dot * dot) / 2
    return covariance + DRIFT_SD * DRIFT_SD * drift * (dot + squares / 36)


def _seed_noise(a: Points, b: Points) -> Array:
    """The correlation of the noise of two runs on one seed. Half of it stays with the trunk."""
    return _same_config(a, b) * (1 + _same(a.t, b.t)) / 2


def _prior(points: Points) -> Array:
    return CURVATURE * total(points.x * points.x)


def rounded(runs: Sequence[Observation]) -> list[Observation]:
    return [run._replace(loss=float(f"{run.loss:.{LOSS_DIGITS}g}")) for run in runs]


def _excesses(runs: Sequence[Observation]) -> list[float]:
    """Subtract from each loss the lowest at its horizon. A run without a loss keeps its NaN."""
    lowest: dict[float, float] = {}
    for run in runs:
        if math.isfinite(run.loss):
            lowest[run.tokens] = min(run.loss, lowest.get(run.tokens, math.inf))
    return [run.loss - lowest.get(run.tokens, 0) for run in runs]


def _spread(runs: Sequence[Observation]) -> float:
    """Measure how many times as far as usual the losses of the first horizon and seed lie apart."""
    finite = [run for run in runs if math.isfinite(run.loss)]
    opening = min(((run.tokens, run.seed) for run in finite), default=None)
    first = [run for run in finite if (run.tokens, run.seed) == opening]
    return max(1.0, statistics.median(_excesses(first)) / USUAL_EXCESS) if len(first) > 2 else 1.0


class Surface:
    """What some runs say of each configuration's mean loss over a study's seeds.

    Losses are over the lowest that each horizon has seen, in units of `spread` nats.
    """

    def __init__(
        self,
        axes: Sequence[Axis],
        first_tokens: float,
        seeds: int,
        runs: Sequence[Observation],
        earlier: Sequence[Observation] = (),
    ) -> None:
        """`earlier` has the runs of a smaller model."""
        self.axes, self.first_tokens, self.seeds = axes, first_tokens, seeds
        self._numbers: dict[tuple[Config, float], int] = {}
        runs, earlier = rounded(runs), rounded(earlier)
        self.spread = _spread(earlier or runs)
        excess = np.array([*_excesses(earlier), *_excesses(runs)]) / self.spread
        sizes = np.array([SIZE_DOUBLINGS] * len(earlier) + [0.0] * len(runs))
        # Those without a loss come last, since their values follow from the others.
        order = np.argsort(np.isnan(excess), kind="stable")
        seen = [[*earlier, *runs][at] for at in order]
        self._seen = self._points([r.config for r in seen], [r.tokens for r in seen], sizes[order])
        self._fit(np.array([run.seed for run in seen]), np.minimum(excess[order], MOST_EXCESS))

    def _points(self, configs: Sequence[Config], tokens: Sequence[float], sizes: Array) -> Points:
        rows = [[v for a in self.axes for v in a.places[c[a.index_in_config]]] for c in configs]
        width = sum(len(next(iter(axis.places.values()))) for axis in self.axes)
        keys = zip(configs, sizes.tolist(), strict=True)
        return Points(
            x=np.array(rows).reshape(len(configs), width).T,
            t=np.array([log2(each / self.first_tokens) for each in tokens]),
            size=sizes,
            config=np.array([self._numbers.setdefault(k, len(self._numbers)) for k in keys], int),
        )

    def points(self, configs: Sequence[Config], tokens: Sequence[float]) -> Points:
        return self._points(configs, tokens, np.zeros(len(configs)))

    def are_neighbours(self, a: Config, b: Config) -> bool:
        """Say whether two configurations are at most a step of the grid apart in every setting."""
        for axis in (axis for axis in self.axes if axis.scale != "choice"):
            values, at = list(axis.places), axis.index_in_config
            if abs(values.index(a[at]) - values.index(b[at])) > 1:
                return False
        return True

    def _fit(self, seeds: NDArray[np.int64], excess: Array) -> None:
        """Take the noise and the height under which the losses are likeliest."""
        seen, finite = self._seen, int(np.isfinite(excess).sum())
        same_seed = _same(seeds, seeds)
        bowl, noise = _bowl(seen, seen), _seed_noise(seen, seen) * same_seed
        misfit = np.where(np.isnan(excess), FAILURE_NOISE, MISFIT * excess)
        rest = _same_stage(seen, seen) * (LEVEL_SD * LEVEL_SD + SEED_SD * SEED_SD * same_seed)
        rest += np.diag(misfit * misfit)
        best = math.inf
        for height in HEIGHTS:
            for sd in NOISES:
                factor = cholesky(height * height * bowl + sd * sd * noise + rest)
                residuals = (excess - height * _prior(seen))[:finite, None]
                weights = whitened(factor[:finite, :finite], residuals)[:, 0]
                surprise = _surprise(factor, weights, sd / NOISES[0], height)
                if surprise < best:
                    best, self.noise, self.height = surprise, sd, height
                    self._factor, self._weights = factor, weights
        for at in range(finite, len(excess)):
            self._weights = np.append(self._weights, self._failure_weight(at))

    def _failure_weight(self, at: int) -> float:
        row = self._factor[at]
        expected = self.height * _prior(self._seen)[at] + total(row[:at] * self._weights)
        return max(FAILURE_SDS, float((FAILURE_NOISE - expected) / row[at]))

    def _covariance(self, a: Points, b: Points) -> Array:
        """The prior covariance of two means over the seeds, or of one such mean and one run."""
        noise = self.noise * self.noise / self.seeds * _seed_noise(a, b)
        level = LEVEL_SD * LEVEL_SD * _same_stage(a, b)
        return self.height * self.height * _bowl(a, b) + noise + level

    def _explained(self, points: Points) -> Array:
        return whitened(self._factor, self._covariance(self._seen, points))

    def mean(self, points: Points) -> Array:
        # Solving for the weights once is far cheaper than whitening each point.
        upper = self._factor.T[::-1, ::-1]
        weights = whitened(upper, self._weights[::-1, None])[::-1]
        return self.height * _prior(points) + total(self._covariance(self._seen, points) * weights)

    def covariance(self, points: Points) -> Array:
        explained = self._explained(points)
        return self._covariance(points, points) - products(explained, explained)


def _surprise(factor: Array, weights: Array, noise_ratio: float, height: float) -> float:
    """Twice the negative log posterior of a noise and a height. Their prior sd is one doubling."""
    fraction, doublings = 1.0, 0
    for diagonal in np.diag(factor)[: len(weights)].tolist():
        fraction, more = math.frexp(fraction * diagonal)
        doublings += more
    log_determinant = 2 * (log2(fraction) + doublings) / log2(math.e)
    unusual = log2(noise_ratio) * log2(noise_ratio) + log2(height) * log2(height)
    return float(total(weights * weights)) + log_determinant + unusual
