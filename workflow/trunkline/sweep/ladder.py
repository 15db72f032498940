"""Forecasts from a ladder of small runs: a larger run's loss, its best settings, and its gaps.

No law of the loss is right on every ladder, and resampling its runs measures only their noise. So
the error of a forecast is measured directly, by back-tests: the upper rungs are left out and
predicted from the rest. Several laws are averaged, each weighted by how it did in those tests. The
interval is their error, scaled by how much further the target lies. `docs/fitting.md` has the
reasons.

A run's place is the logarithms of its parameters and tokens. Its reach is its distance from the
nearest run of the ladder, as the logarithm of the factors in size and in tokens together.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from trunkline.sweep.lines import Config
from trunkline.sweep.scales import scale_of
from trunkline.sweep.verdicts import t_quantile, verdict_of

Array = NDArray[np.float64]
# Takes the places and values of some runs, and a target's place. Gives a function of places.
Form = Callable[[Array, Array, Array], Callable[[Array], Array]]

# Size, tokens and compute, as directions among places.
DIRECTIONS = np.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
# Sizes or budgets that lie closer than this are one rung.
STEP = math.log(1.25)
# A back-test leaves out all that lies within one of these factors of the ladder's top. It predicts
# so many of those runs, the nearest to the target.
CUTS, TESTED = (1.25, 2.5, 6.0), 3
# What a forecast errs by at no reach at all, as a reach: the noise of a run.
NEAR = 0.5
# Exponents are drawn towards a usual one, so that few runs can be fitted too. This pull is what a
# factor of e in an exponent costs, as a relative error of one loss.
USUAL_EXPONENT, PULL = 0.3, 0.003
# Beyond this relative error a run counts less, as by Huber's loss.
OUTLIER = 0.01
# A law is fitted to all runs, and to those near the target: within about a factor of e in tokens
# per parameter, with this much more weight for each factor of e in compute.
NEARER = 0.5
# A configuration that is this share of the loss behind the best counts 1/e as much.
SOFTNESS = 0.002


class BackTest(NamedTuple):
    """A run of the ladder, as it was predicted by a fit without it and its neighbours."""

    params: float
    tokens: float
    # As a factor.
    reach: float
    predicted: float
    measured: float


class Forecast(NamedTuple):
    """A value with its 95% interval, whose ends are NaN if no back-test was possible."""

    value: float
    low: float
    high: float
    reach: float
    back_tests: list[BackTest]


def places_of(params: Sequence[float] | Array, tokens: Sequence[float] | Array) -> Array:
    return np.log(np.column_stack([params, tokens]).astype(float))


def rungs(values: Array) -> int:
    """Count the logarithms that lie clearly apart."""
    count, last = 0, -math.inf
    for value in np.sort(values):
        if value >= last + STEP - 1e-9:
            count, last = count + 1, value
    return count


def _reach(places: Array, target: Array) -> float:
    return float(np.abs(places - target).sum(1).min())


def can_reach(places: Array, target: Array) -> bool:
    """Say whether the runs vary in each way in which the target differs from them.

    A ladder of one size says nothing of another size, nor one with a single number of tokens per
    parameter of another number.
    """
    for direction in np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 1.0]]):
        along = places @ direction
        if rungs(along) < 2 and not (np.abs(along - target @ direction) < STEP).any():
            return False
    return True


def _law(shape: str, is_local: bool) -> Form:
    """Make the form that fits a law to the logarithms of losses."""

    def loss(point: Array, places: Array) -> Array:
        alpha, beta = np.exp(point[[3, 3 if shape == "shared" else 4]])
        by_size, by_tokens = point[1] - alpha * places[:, 0], point[2] - beta * places[:, 1]
        if shape == "coupled":
            rest = beta * np.logaddexp(by_size / beta, by_tokens / beta)
        else:
            rest = np.logaddexp(by_size, by_tokens)
        return np.asarray(np.logaddexp(point[0], rest))

    def fit(places: Array, values: Array, target: Array) -> Callable[[Array], Array]:
        middle, level, weights = places.mean(0), values.min(), np.ones(len(values))
        if is_local:
            apart = (places - target) @ [-1, 1]
            weights = np.exp(NEARER * places.sum(1) / 2) / (1 + apart**2)
            weights /= weights.max()
        usual = math.log(USUAL_EXPONENT)

        def residuals(point: Array) -> Array:
            errors = loss(point, places - middle) + level - values
            return np.concatenate([weights * errors, PULL * (point[3:] - usual)])

        start = np.array([math.log(0.6), math.log(0.3), math.log(0.3), usual, usual])
        bounds = [-8, -12, -12, -4, -4], [0, 6, 6, 1.5, 1.5]
        found = optimize.least_squares(
            residuals, start, bounds=bounds, loss="soft_l1", f_scale=OUTLIER
        )
        return lambda others: loss(found.x, others - middle) + level

    return fit


LAWS = [_law(shape, local) for shape in ("added", "shared", "coupled") for local in (False, True)]


def _nearest(places: Array, others: Array) -> NDArray[np.intp]:
    """Find the run nearest to each of `others`, and above all in tokens per parameter."""
    apart = others[:, None] - places
    return np.asarray((np.abs(apart[..., 0]) + 2 * np.abs(apart @ [-1, 1])).argmin(1))


def _carried_over(places: Array, values: Array, target: Array) -> Callable[[Array], Array]:
    return lambda others: values[_nearest(places, others)]


def _splits(places: Array, target: Array, fewest: int) -> list[tuple[list[int], list[int]]]:
    """List each back-test's runs to fit and to predict, in the ways that the target lies beyond.

    There are none if one of those ways cannot be tested: longer runs say nothing of larger models.
    """
    found: dict[tuple[int, ...], list[int]] = {}
    beyond = [way for way in DIRECTIONS if target @ way > (places @ way).max() + STEP / 2]
    for way in beyond or DIRECTIONS:
        along, is_tested = places @ way, False
        for cut in CUTS:
            is_kept = along < along.max() - math.log(cut) + 1e-9
            kept, left = np.flatnonzero(is_kept).tolist(), np.flatnonzero(~is_kept).tolist()
            left = [run for run in left if fewest == 1 or can_reach(places[kept], places[run])]
            if left and rungs(along[kept]) >= fewest:
                left.sort(key=lambda run: _reach(places[[run]], target))
                found[tuple(kept)], is_tested = left[:TESTED], True
        if beyond and not is_tested:
            return []
    return [(list(kept), tested) for kept, tested in found.items()]


def _forecast(
    places: Array, values: Array, target: Array, forms: Sequence[Form], fewest: int
) -> Forecast:
    """Average the forms by their back-tests, each of which is fitted to `fewest` rungs or more."""
    reach = _reach(places, target)
    guesses = np.array([form(places, values, target)(target[None])[0] for form in forms])
    runs, reaches, columns = [], [], []
    for kept, tested in _splits(places, target, fewest):
        columns.append([form(places[kept], values[kept], target)(places[tested]) for form in forms])
        runs += tested
        reaches += [_reach(places[kept], places[run]) for run in tested]
    if not runs:
        return Forecast(float(guesses.mean()), math.nan, math.nan, math.exp(reach), [])
    predicted = np.concatenate(columns, axis=1)
    scaled = (predicted - values[runs]) * (reach + NEAR) / (np.array(reaches) + NEAR)
    squares = (scaled**2).mean(1) + 1e-18
    weights = 1 / squares / (1 / squares).sum()
    value = float(weights @ guesses)
    # The average's own errors would flatter it, since its weights were chosen by them.
    sd = math.sqrt(max(weights @ squares, weights @ (guesses - value) ** 2))
    half = t_quantile(len(set(runs))) * sd
    cells = [np.exp(places[runs]).round(), np.exp(reaches), weights @ predicted, values[runs]]
    found = [BackTest(*test) for test in np.column_stack(cells).tolist()]
    return Forecast(value, value - half, value + half, math.exp(reach), found)


def loss_forecast(places: Array, losses: Array, target: Array) -> Forecast | None:
    """Forecast the loss at `target` from the best loss at each place, unless those cannot tell."""
    if len(places) < 3 or not can_reach(places, target):
        return None
    found = _forecast(places, np.log(losses), target, LAWS, fewest=2)
    tests = [
        test._replace(predicted=math.exp(test.predicted), measured=math.exp(test.measured))
        for test in found.back_tests
    ]
    value, low, high = map(math.exp, found[:3])
    return Forecast(value, low, high, found.reach, tests)


def gap_forecast(places: Array, gaps: Array, target: Array) -> Forecast:
    """Forecast the gap between two lines, from their gaps at the places that both have.

    Leads shrink with scale, but not by any law that a few rungs could fix. So the nearest gap is
    carried over, and the interval says how far it has moved from one rung to the next.
    """
    found = _forecast(places, gaps, target, [_carried_over], fewest=1)
    return found if can_reach(places, target) else found._replace(low=math.nan, high=math.nan)


def _rung_to_add(places: Array, target: Array) -> dict[str, float]:
    """Name the parameters and tokens of a run half way to the target, to two digits."""
    middle = (places[np.abs(places - target).sum(1).argmin()] + target) / 2
    if target[0] > places[:, 0].max() + STEP / 2:
        # A new size, with the target's tokens per parameter.
        size = (places[:, 0].max() + target[0]) / 2
        middle = np.array([size, size + target[1] - target[0]])
    params, tokens = (float(f"{value:.2g}") for value in np.exp(middle))
    return {"params": params, "tokens": tokens}


def interval_around(
    value: float, params: Array, tokens: Array, losses: Array, at: tuple[float, float]
) -> tuple[float, float]:
    """Give one law's prediction the forecast's interval, if it has one, widened to hold it."""
    is_a_loss = (losses > 0).all()
    found = loss_forecast(places_of(params, tokens), losses, np.log(at)) if is_a_loss else None
    if not (found and found.back_tests):
        return math.nan, math.nan
    return min(found.low, value), max(found.high, value)


# For one place, the loss of each configuration that gave one.
Losses = Mapping[Config, float]


def _power_law(places: Array, values: Array, target: Array) -> Callable[[Array], Array]:
    middle = places.mean(0)
    slopes = np.linalg.lstsq(places - middle, values - values.mean(), rcond=0.05)[0]
    return lambda others: values.mean() + (others - middle) @ slopes


def _best_number(places: Array, cells: Sequence[Losses], axis: int, target: Array) -> float:
    """Forecast a setting from its best value at each place.

    A power law in size and tokens is averaged with the nearest place's value, by their back-tests.
    Where the best values jump about, a law alone would carry a jump on.
    """
    optima = []
    for cell in cells:
        # The best of each value, so that a value does not count more for being tried more often.
        best: dict[float, float] = {}
        for config, loss in cell.items():
            best[config[axis]] = min(loss, best.get(config[axis], math.inf))
        losses = np.array(list(best.values()))
        weights = np.exp((losses.min() - losses) / (SOFTNESS * losses.min()))
        optima.append(weights @ np.log(list(best)) / weights.sum())
    logs = np.array(optima)
    found = _forecast(places, logs, target, [_power_law, _carried_over], fewest=2)
    if not found.back_tests:
        return math.exp(_power_law(places, logs, target)(target[None])[0])
    return math.exp(found.value)


def settings_forecast(
    places: Array, cells: Sequence[Losses], names: Sequence[str], target: Array
) -> dict[str, Any]:
    """Forecast the best settings. The lr and the batch size follow trends, to two digits.

    Any other setting is that of the nearest place's winner, and so is a word, such as an optimizer.
    Only the configurations with those same words then count.
    """
    nearest = cells[_nearest(places, target[None])[0]]
    winner = min(nearest, key=nearest.__getitem__)
    settings = dict(zip(names, winner, strict=True))
    words = [at for at, value in enumerate(winner) if isinstance(value, str)]
    alike = [
        {c: loss for c, loss in cell.items() if all(c[at] == winner[at] for at in words)}
        for cell in cells
    ]
    for axis, name in enumerate(names):
        tuned = [at for at, cell in enumerate(alike) if len({c[axis] for c in cell}) > 1]
        # A place that had one value says what its author thought best, which is all that we have
        # where no place tried several.
        used = tuned or [at for at, cell in enumerate(alike) if cell]
        values = [config[axis] for at in used for config in alike[at]]
        if name in ("lr", "batch_size") and scale_of(name, values) == "log" and min(values) > 0:
            best = _best_number(places[used], [alike[at] for at in used], axis, target)
            best = max(1, round(best)) if name == "batch_size" else float(f"{best:.2g}")
            settings[name] = best if len(set(values)) > 1 else values[0]
    return settings


class Rung(NamedTuple):
    """What one line has found at one size and budget."""

    params: float
    tokens: float
    # Its winner's loss, and those of all its configurations, the winner first.
    loss: float
    losses: Losses

    @classmethod
    def of(
        cls,
        params: float,
        tokens: float,
        winner: Config,
        runs: Mapping[Config, Mapping[Any, float]],
    ) -> "Rung":
        """Sum up losses by seed. Few may have all seeds, so each is paired with the winner."""
        best = runs[winner]
        loss = statistics.fmean(best.values())
        losses = {winner: loss}
        for config, own in runs.items():
            gaps = [own[seed] - best[seed] for seed in own if seed in best]
            if gaps and all(map(math.isfinite, gaps)):
                losses[config] = loss + max(0.0, statistics.fmean(gaps))
        return cls(params, tokens, loss, losses)


# Two lines have the same key for the rungs at which they are compared.
Ladder = Mapping[Hashable, Rung]


def _places(ladder: Sequence[Rung]) -> Array:
    return places_of([rung.params for rung in ladder], [rung.tokens for rung in ladder])


def forecast_of(
    ladder: Ladder,
    names: Sequence[str],
    params: float,
    tokens: float,
    baseline: Ladder | None = None,
    margin: float | None = None,
) -> dict[str, Any]:
    """Forecast a line's run, as plain JSON. `names` has the settings of its configurations.

    What cannot be said is None, and `rung_to_add` then names the run that would help.
    """
    own, target = list(ladder.values()), np.log([float(params), float(tokens)])
    places = _places(own)
    found: dict[str, Any] = {"params": params, "tokens": tokens}
    found["reach"] = math.exp(_reach(places, target))
    found["settings"] = settings_forecast(places, [rung.losses for rung in own], names, target)

    def add(name: str, forecast: Forecast | None, tests: str) -> None:
        values = forecast[:3] if forecast else [math.nan] * 3
        for end, value in zip(("", "_low", "_high"), values, strict=True):
            found[name + end] = value if math.isfinite(value) else None
        found[tests] = [test._asdict() for test in forecast.back_tests] if forecast else []

    add("loss", loss_forecast(places, np.array([rung.loss for rung in own]), target), "back_tests")
    if baseline is not None:
        shared = [key for key in ladder if key in baseline]
        gaps = np.array([ladder[key].loss - baseline[key].loss for key in shared])
        both = _places([ladder[key] for key in shared])
        gap = gap_forecast(both, gaps, target) if shared else None
        add("gap", gap, "gap_back_tests")
        found["verdict"] = verdict_of(gap.low, gap.high, margin=margin) if gap else "undecided"
    found["rung_to_add"] = None
    if found["loss_low"] is None or found.get("verdict") == "undecided":
        found["rung_to_add"] = _rung_to_add(places, target)
    return found
