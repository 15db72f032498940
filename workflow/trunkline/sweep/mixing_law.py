"""A law for a loss over the shares of a mix, the mixes to fit it on, and the best mix by it.

The law is a - b log(t . w), where w has the shares. Each corpus counts for an evaluation as some
amount t of that evaluation's own text, and the loss falls with the logarithm of their sum. Each
evaluation has a law of its own, so their mean is convex in the shares and has one minimum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from trunkline.sweep.ladder import Array

# What a factor of e in an amount costs, in standard deviations of the losses. It lets fewer runs
# fit more corpora.
RIDGE = 0.03
# The logarithm of the amount with which the most telling corpus starts.
HEAD_START = 3.0
# Mixes are chosen among so many random ones.
POOL = 2000


class MixingLaw(NamedTuple):
    a: float
    b: float
    # They add up to one.
    amounts: Array

    def __call__(self, shares: Array) -> Array:
        return np.asarray(self.a - self.b * np.log(shares @ self.amounts))


def fit_law(shares: Array, losses: Array) -> MixingLaw:
    """Fit the law to `losses`, given `shares` as [runs, corpora] with rows that add up to one."""
    count, mean, sd = shares.shape[1], losses.mean(), losses.std() or 1.0
    values = (losses - mean) / sd

    def residuals(point: Array) -> Array:
        law = MixingLaw(point[0], point[1], np.exp(point[2:]))
        return np.concatenate([law(shares) - values, RIDGE * point[2:]])

    def jacobian(point: Array) -> Array:
        parts = shares * np.exp(point[2:])
        totals = parts.sum(1, keepdims=True)
        of_runs = np.hstack([np.ones_like(totals), -np.log(totals), -point[1] * parts / totals])
        return np.vstack([of_runs, RIDGE * np.eye(count, count + 2, 2)])

    centred = shares - shares.mean(0)
    start = np.r_[0.0, 1.0, np.zeros(count)]
    start[2 + (values @ centred / (np.linalg.norm(centred, axis=0) + 1e-12)).argmin()] = HEAD_START
    start[0] = np.log(shares @ np.exp(start[2:])).mean()
    least = np.r_[-np.inf, 0, np.full(count, -np.inf)]
    a, b, *logs = optimize.least_squares(residuals, start, jacobian, (least, np.inf)).x
    total = np.exp(logs).sum()
    return MixingLaw(mean + sd * (a - b * np.log(total)), sd * b, np.exp(logs) / total)


def mean_loss(laws: Sequence[MixingLaw], shares: Array) -> Array:
    return np.asarray(np.mean([law(shares) for law in laws], axis=0))


def held_out_losses(shares: Array, losses: Array, folds: int = 8) -> Array:
    """Predict the mean of each run's `losses`, [runs, evaluations], by laws fitted without it."""
    fold, found = np.arange(len(shares)) % folds, np.empty(len(shares))
    for number in set(fold):
        laws = [fit_law(shares[fold != number], column) for column in losses[fold != number].T]
        found[fold == number] = mean_loss(laws, shares[fold == number])
    return found


def within(shares: Array, most: Array) -> Array:
    """Scale shares to add up to one. What any has beyond its `most` goes to the others."""
    is_full = np.zeros(len(shares), bool)
    while not is_full.all():
        scaled = shares * (1 - most[is_full].sum()) / shares[~is_full].sum()
        if not (scaled > most)[~is_full].any():
            return np.where(is_full, most, scaled)
        is_full |= scaled > most
    return most


def best_shares(laws: Sequence[MixingLaw], most: Array) -> Array:
    """Find the shares with the lowest mean loss, each of which is at most that in `most`."""
    scale = sum(law.b for law in laws) or 1.0

    def cost(shares: Array) -> tuple[float, Array]:
        totals = [max(float(shares @ law.amounts), 1e-300) for law in laws]
        pairs = list(zip(laws, totals, strict=True))
        slope = sum(-law.b * law.amounts / total for law, total in pairs)
        loss = sum(-law.b * np.log(total) for law, total in pairs)
        return loss / scale, np.asarray(slope / scale)

    found = optimize.minimize(
        cost,
        within(np.ones(len(most)), most),
        jac=True,
        method="SLSQP",
        bounds=[(0.0, float(each)) for each in most],
        constraints=optimize.LinearConstraint(np.ones(len(most)), 1, 1),
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    shares = np.clip(found.x, 0, most)
    return np.asarray(shares / shares.sum())


def designed_shares(count: int, most: Array) -> Array:
    """Choose mixes that lie far apart, as [count, corpora], with equal shares as the first.

    Each is the furthest from those before it, so a larger count keeps the mixes of a smaller one.
    Distance is between the shares' square roots, since a loss moves most where a share is small.
    """
    # NumPy promises that this generator's stream never changes.
    draws = np.random.RandomState(0).dirichlet(np.ones(len(most)), POOL)
    pool = np.array([within(shares, most) for shares in (np.ones(len(most)), *draws)])
    chosen, nearest = [0], np.full(len(pool), np.inf)
    while len(chosen) < count:
        apart = np.linalg.norm(np.sqrt(pool) - np.sqrt(pool[chosen[-1]]), axis=1)
        nearest = np.minimum(nearest, apart)
        chosen.append(int(nearest.argmax()))
    return pool[chosen]


def effects(law: MixingLaw, step: float = 0.1) -> Array:
    """Compute what a loss changes by if `step` of an equal mix is given to each corpus in turn."""
    equal = np.full(len(law.amounts), 1 / len(law.amounts))
    return law((1 - step) * equal + step * np.eye(len(equal))) - law(equal)
