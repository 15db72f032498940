"""How often our 95% intervals hold the truth, on simulated sweeps like the published one."""

import itertools
import operator
import random

import numpy as np
import pandas as pd
from race_regret import WORLDS, World, played, simulate

from trunkline.analysis import isoflop
from trunkline.analysis.comparison import ratio_from_logs, tokens_for
from trunkline.analysis.intervals import ratio_with_interval
from trunkline.analysis.joint_fit import JointFit, Surface
from trunkline.analysis.power_law import Array, Curve, Fit
from trunkline.analysis.trends import trends_table
from trunkline.analysis.winners import lr_trend, winners

TOKENS = 20_403_520 * np.array([20.0, 40, 80, 120, 160])
TRUTH = Curve(3.15, 1800.0, 0.42)
SWEEPS = 2000
OWN_SD, SHARED_SD = 0.002, 0.004
NOISES = ("independent", "shared shift", "shared slope", "walk along the trunk")
SURFACE = Surface(1.7, 400.0, 0.34, 410.0, 0.28)
JOINT_SWEEPS = 100
ISOFLOP_SWEEPS = 500
SEARCHES = 200
SPEEDUP = 1.4
ITEMS = 100
GAP_NOISES = {"seeds": (1, 0, 1), "items": (0, 5, 1), "both": (0.5, 3, 1), "neither": (0, 0, 1)}


def noise(kind: str, seeds: int, generator: np.random.Generator) -> Array:
    alone = generator.normal(0, OWN_SD, (len(TOKENS), seeds))
    shared = generator.normal(0, SHARED_SD, seeds)
    slope = np.linspace(1, -1, len(TOKENS))[:, None]
    return dict(
        zip(NOISES, (alone, alone + shared, alone + slope * shared, alone.cumsum(0)), strict=True)
    )[kind]


def coverage(kind: str, seeds: int) -> Array:
    generator, hits = np.random.default_rng(1), np.zeros(2)
    for _ in range(SWEEPS):
        fit = Fit(TOKENS, TRUTH(TOKENS)[:, None] + noise(kind, seeds, generator))
        (low, high), (below, above) = fit.alpha_interval(), fit.band(TOKENS[-1:])[:, 0]
        hits += [low <= TRUTH.alpha <= high, below <= TRUTH(TOKENS)[-1] <= above]
    return hits / SWEEPS


def joint_coverage(sizes: int, shared_sd: float) -> Array:
    """Of alpha and beta, with five horizons for each size, and noise that a size's runs share."""
    generator, hits = np.random.default_rng(1), np.zeros(2)
    params = np.repeat(np.geomspace(1e7, 1e9, sizes), 5)
    tokens = params * np.tile([10, 20, 40, 80, 160], sizes)
    for _ in range(JOINT_SWEEPS):
        errors = generator.normal(0, OWN_SD, len(params))
        errors += np.repeat(generator.normal(0, shared_sd, sizes), 5)
        fit = JointFit(params, tokens, SURFACE(params, tokens) + errors, False, "huber")
        for at, name in enumerate(("alpha", "beta")):
            low, high = fit.interval(operator.attrgetter(name), within_sizes=name == "beta")
            hits[at] += low <= getattr(SURFACE, name) <= high
    return hits / JOINT_SWEEPS


def speedup_coverage(kind: str, seeds: int) -> Array:
    """At the middle horizon and pooled, for a line that needs 1.4 times fewer tokens."""
    generator, hits = np.random.default_rng(1), np.zeros(2)
    for _ in range(SWEEPS):
        a = TRUTH(TOKENS)[:, None] + noise(kind, seeds, generator)
        b = TRUTH(SPEEDUP * TOKENS)[:, None] + noise(kind, seeds, generator)
        needed = [[tokens_for(loss, TOKENS, b[:, n]) for n, loss in enumerate(row)] for row in a]
        logs = pd.DataFrame(np.log(TOKENS[:, None] / needed)).dropna()
        for at, values in enumerate((logs.iloc[len(logs) // 2], logs.mean())):
            _, low, high = ratio_from_logs(values)
            hits[at] += low <= SPEEDUP <= high
    return hits / SWEEPS


def isoflop_coverage(seeds: int, shared_sd: float, budgets: int) -> float:
    """With sizes that double, and noise that a seed's runs of one size share."""
    generator, hits = np.random.default_rng(1), 0
    for _ in range(ISOFLOP_SWEEPS):
        params = generator.uniform(1, 2) * 2.0 ** np.arange(22, 32)
        shared = generator.normal(0, shared_sd, (len(params), seeds))
        profiles = []
        for flops in np.geomspace(1e17, 1e20, budgets):
            truth = SURFACE(params, flops / 6 / params)[:, None]
            losses = truth + shared + generator.normal(0, OWN_SD, shared.shape)
            profiles.append(isoflop.Profile(flops, params, losses))
        fit = isoflop.exponent(profiles)
        hits += fit.exponent_low <= SURFACE.params_exponent <= fit.exponent_high
    return hits / ISOFLOP_SWEEPS


def lr_coverage(carried: bool) -> float:
    """Of the best lr's exponent, with errors that are independent or that carry on."""
    generator, hits = np.random.default_rng(1), 0
    for _ in range(SWEEPS):
        errors = generator.normal(0, 0.1, len(TOKENS))
        optima = TOKENS**-0.3 * np.exp(errors.cumsum() if carried else errors)
        trend = lr_trend(pd.DataFrame({"tokens": TOKENS, "lr_optimum": optima}))
        hits += trend["lr_exponent_low"] <= -0.3 <= trend["lr_exponent_high"]
    return hits / SWEEPS


def trend_coverage(world: World) -> tuple[float, float]:
    """Of the lr exponent under `prune: model`, and the share of sweeps that are given one."""
    generator, hits = random.Random(1), []
    for _ in range(SEARCHES):
        search = played(simulate(world, generator), "model")
        rows = [
            (*run.config, run.seed, run.horizon, run.horizon, search.loss(run))
            for run in search.asked
        ]
        runs = pd.DataFrame(rows, columns=[*search.axes, "seed", "horizon", "tokens", "loss"])
        runs = runs.assign(method="sync", params=1, prune="model")
        trends = trends_table(runs, winners(runs)).dropna(subset="tokens_exponent")
        truth = -world.drift
        hits += list(
            trends["tokens_exponent_low"].le(truth) & trends["tokens_exponent_high"].ge(truth)
        )
    return float(np.mean(hits)), len(hits) / SEARCHES


def gap_coverage(seeds: int, sds: tuple[float, float, float]) -> float:
    """Of a gap over 100 items of unequal length, with noise of each seed, item and cell."""
    generator, hits = np.random.default_rng(1), 0
    for _ in range(SWEEPS):
        weights = generator.lognormal(0, 1, ITEMS)
        shapes = ((seeds, 1), (1, ITEMS), (seeds, ITEMS))
        errors = sum(generator.normal(0, sd, shape) for sd, shape in zip(sds, shapes, strict=True))
        _, low, high = ratio_with_interval(errors * weights, weights)
        hits += low <= 0 <= high
    return hits / SWEEPS


if __name__ == "__main__":
    for kind in NOISES:
        for seeds in (1, 2, 3):
            alpha, band = coverage(kind, seeds)
            loss = f"{band:.1%}" if seeds > 1 else "withheld"
            print(f"{kind:21} {seeds} seed(s)  alpha {alpha:.1%}  longest horizon's loss {loss}")
    for sizes, shared_sd in ((4, SHARED_SD), (5, 0), (5, SHARED_SD)):
        alpha, beta = joint_coverage(sizes, shared_sd)
        print(f"{sizes} sizes, shared sd {shared_sd}  alpha {alpha:.0%}  beta {beta:.0%}")
    for name, sds in GAP_NOISES.items():
        shares = "  ".join(f"{seeds} seeds {gap_coverage(seeds, sds):.1%}" for seeds in (2, 3, 5))
        print(f"an evaluation's gap, mostly from {name}: {shares}")
    for kind in NOISES:
        for seeds in (3, 5):
            one, pooled = speedup_coverage(kind, seeds)
            print(f"speed-up, {kind}, {seeds} seeds: one horizon {one:.1%}  pooled {pooled:.1%}")
    for seeds, shared_sd, budgets in itertools.product((1, 3), (0, SHARED_SD), (5, 8)):
        share = isoflop_coverage(seeds, shared_sd, budgets)
        print(f"IsoFLOP, {seeds} seed(s), shared sd {shared_sd}, {budgets} budgets: {share:.1%}")
    print(f"lr exponent: independent {lr_coverage(False):.1%}  carried on {lr_coverage(True):.1%}")
    for name in ("usual", "three times the noise", "twice the drift", "a cliff"):
        share, given = trend_coverage(WORLDS[name])
        print(f"lr exponent by the model, {name}: {share:.1%}, given for {given:.0%} of sweeps")
