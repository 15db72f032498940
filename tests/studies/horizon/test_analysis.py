import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from trunkline.analysis.power_law import Curve, Fit
from trunkline.analysis.winners import winners
from trunkline.studies.horizon.figures import draw_horizon
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.studies.horizon.words import horizon_section
from trunkline.studies.oom.statistics import sign_test

TOKENS = 20_403_520 * np.array([20.0, 40, 80, 120, 160])
TRUTH = Curve(3.15, 1800.0, 0.42)


def sweep(losses, lr=0.1, method="sync"):
    """`losses` is [horizons, seeds], with NaN for a run that diverged."""
    rows = [
        {"horizon": 2**h, "tokens": 1000 * 2**h, "seed": seed, "loss": loss}
        | {"status": "diverged" if math.isnan(loss) else "completed"}
        for h, by_seed in enumerate(losses)
        for seed, loss in enumerate(by_seed)
    ]
    return pd.DataFrame(rows).assign(method=method, lr=lr, beta1=0.9, beta2=0.9)


def test_the_fit_matches_scipys():
    losses = TRUTH(TOKENS) + np.random.default_rng(0).normal(0, 0.002, 5)
    expected, _ = optimize.curve_fit(
        lambda d, *p: Curve(*p)(d), TOKENS, losses, p0=[3.15, 1800, 0.42], xtol=1e-14, ftol=1e-14
    )
    assert list(vars(Fit(TOKENS, losses[:, None]).curve).values()) == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    ("seeds", "shift", "drift"),
    [(1, 0, 0), (3, 0, 0), (3, 0.004, 0), (3, 0.004, 0.004)],
    ids=["one seed", "three seeds", "shared shift", "shared slope"],
)
def test_intervals_cover_the_truth(seeds, shift, drift):
    generator, trials = np.random.default_rng(0), 400
    slope = np.linspace(1, -1, 5)[:, None]
    alphas = bands = 0
    for _ in range(trials):
        shared = generator.normal(0, shift, seeds) + slope * generator.normal(0, drift, seeds)
        fit = Fit(TOKENS, TRUTH(TOKENS)[:, None] + generator.normal(0, 0.002, (5, seeds)) + shared)
        low, high = fit.alpha_interval()
        alphas += low <= TRUTH.alpha <= high
        low, high = fit.band(TOKENS[-1:])
        bands += bool(low <= TRUTH(TOKENS[-1]) <= high)
    assert 0.9 <= alphas / trials <= 0.99
    # One seed gets no band.
    assert 0.9 <= bands / trials <= 0.99 if seeds > 1 else np.isnan([low, high]).all()


def test_a_rate_at_which_one_seed_diverged_cannot_win():
    runs = pd.concat([sweep([[3.0, 3.2]], lr=0.1), sweep([[2.0, math.nan]], lr=0.2)])
    best = winners(runs).iloc[0]
    assert (best["lr"], best["seeds"], best["loss_mean"]) == (0.1, 2, pytest.approx(3.1))


@pytest.mark.parametrize(
    ("losses", "fitted", "note"),
    [
        ([math.nan, math.nan], False, "a fit needs three horizons with a winner, and there are 0"),
        ([4.0], False, "there are 1"),
        ([4.0, 3.5, math.nan], False, "there are 2"),
        ([4.0, 3.5, 3.3], True, "three points fit exactly and prove nothing"),
        ([3.0, 3.1, 3.2, 3.3], False, "the loss does not fall at every horizon"),
        ([3.0, 3.0, 3.0, 3.0], False, "the loss does not fall at every horizon"),
        ([4.0, 3.9, 3.7, 3.3, 2.5], True, "E is at its bound"),
        ([5.2, 4.6, 3.9, 3.5, 3.3], True, "the form predicts the longest horizon poorly"),
        ([4.0, 3.0, 3.01, 3.0, 3.01], True, "alpha is at its bound"),
    ],
)
def test_a_doubtful_fit_says_so_and_is_still_drawn(tmp_path, losses, fitted, note):
    runs = sweep([[loss] for loss in losses])
    tables = sweep_tables(runs) | {"horizon_runs": runs}
    best, fits = tables["horizon_best"], tables["horizon_fit"]
    assert note in fits["note"].item()
    assert fits["alpha"].notna().item() == fitted
    assert fits["alpha_low"].notna().item() == (fitted and len(losses) > 3)
    assert note in "".join(horizon_section(tables.get))
    draw_horizon(runs, best, tmp_path / "horizon")
    assert (tmp_path / "horizon.png").stat().st_size > 10_000


def test_a_gaps_interval_is_the_paired_t_tests():
    a, b = [3.0, 3.2, 3.1], [3.11, 3.29, 3.23]
    runs = pd.concat([sweep([a]), sweep([b], method="awc8"), sweep([[9, 9, 9]], 0.2, "awc8")])
    row = sweep_tables(runs)["horizon_comparison"].iloc[0]
    expected = stats.ttest_rel(b, a).confidence_interval()
    assert (row["gap_low"], row["gap_high"]) == pytest.approx(expected)
    assert list(row[["a", "b", "configs_a", "configs_b"]]) == ["sync", "awc8", 1, 2]


def test_a_method_that_wastes_half_its_tokens_at_thrice_the_speed():
    tokens, curve = 1000 * 2.0 ** np.arange(5), Curve(3, 20, 0.4)
    a = sweep(curve(tokens)[:, None]).assign(tokens_per_second=1)
    b = sweep(curve(tokens / 2)[:, None], method="b").assign(tokens_per_second=3)
    rows = sweep_tables(pd.concat([a, b]))["horizon_comparison"]
    assert list(rows["token_speedup"]) == pytest.approx([0.5] * 5)
    assert list(rows["wall_clock_speedup"]) == pytest.approx([1.5] * 5)
    assert rows["note"].iloc[-1] == "the match is extrapolated"
    assert rows["gap_low"].isna().all()
    # With two horizons there is no fit, and only a's first loss lies between b's.
    rows = sweep_tables(pd.concat([a[:2], b[:2]]))["horizon_comparison"]
    assert list(rows["token_speedup"]) == pytest.approx([0.5, math.nan], nan_ok=True)


def test_the_best_lr_and_its_trend_come_from_bracketed_optima_alone():
    optima = 0.02 * (2.0 ** np.arange(5)) ** -0.7
    runs = pd.concat(
        sweep((3 + np.log(lr / optima) ** 2)[:, None], lr) for lr in (0.004, 0.006, 0.012, 0.04)
    )
    tables = sweep_tables(runs)
    expected = [*optima[:3], math.nan, math.nan]
    assert list(tables["horizon_best"]["lr_optimum"]) == pytest.approx(expected, nan_ok=True)
    trend = tables["horizon_fit"].iloc[0]
    assert (trend["lr_exponent"], trend["lr_optima"]) == (pytest.approx(-0.7), 3)


def test_a_winners_extra_seeds_enter_its_mean_and_choose_nothing():
    runs = pd.concat([sweep([[3.0, 5.0]], lr=0.1), sweep([[3.1]], lr=0.2)])
    best = winners(runs.assign(winner_seed=runs["seed"] == 1)).iloc[0]
    assert (best["lr"], best["seeds"], best["loss_mean"]) == (0.1, 2, 4.0)


def test_the_sign_test_matches_scipys():
    for wins in range(8):
        for losses in range(1, 8):
            assert sign_test(wins, losses) == pytest.approx(
                stats.binomtest(wins, wins + losses).pvalue
            )
    assert sign_test(0, 0) == 1
