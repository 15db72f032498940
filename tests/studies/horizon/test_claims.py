"""Speed-ups, IsoFLOP exponents, and the comparisons that would mislead."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.studies import OUTSIDE, ROOT, as_json, horizon, plan, report, trunkline
from trunkline.analysis.comparison import comparison_table
from trunkline.analysis.winners import winners

PORIAN = {"kaplan": 0.835, "head_counted": 0.706, "short_warmup": 0.602, "cosine": 0.571}
PORIAN |= {"tuned": 0.497}
TOKENS = [1e8, 2e8, 4e8, 8e8]


def two_lines(rates=(1, 2, 4), best=2):
    """Line b has a's loss on 1.4 times fewer tokens."""
    rows = [
        {"method": name, "tokens": tokens, "seed": seed, "lr": lr}
        | {"loss": 2 + 300 * (tokens * gain) ** -0.3 + 0.01 * seed + 0.02 * abs(lr - best)}
        for name, gain in (("a", 1), ("b", 1.4))
        for tokens in TOKENS
        for seed in (1, 2, 3)
        for lr in rates
    ]
    return pd.DataFrame(rows)


def compared(table):
    table.to_csv("runs.csv", index=False)
    return as_json("compare", "runs.csv", "--baseline", "a")


def test_a_known_speedup_is_found_and_nothing_is_extrapolated_with_an_interval():
    found = compared(two_lines())
    first, *bracketed = found["comparisons"]
    assert [row["token_speedup"] for row in bracketed] == pytest.approx([1.4] * 3, abs=0.01)
    assert first["token_speedup_low"] is None
    assert found["pooled"][0]["token_speedup"] == pytest.approx(1.4, abs=0.01)
    assert found["unfair"] == []


def test_an_edge_and_unequal_tuning_are_named():
    faults = compared(two_lines(best=4).query("method == 'a' or lr > 1"))["unfair"]
    assert "3 for a and 2 for b" in faults[0]
    assert "The best lr of a and b is at an edge" in faults[1]


def test_the_published_speedup_has_its_interval():
    table = ROOT / "resources/published/horizon_runs.csv"
    rows = as_json("compare", table, "--baseline", "sync")["comparisons"]
    (row,) = (row for row in rows if row["b"] == "awc8" and row["horizon"] == 80)
    found = [row[f"token_speedup{end}"] for end in ("", "_low", "_high")]
    assert found == pytest.approx([0.814, 0.787, 0.843], abs=0.001)


def test_porian_et_als_exponents():
    table = OUTSIDE / "scaling/isoflop_runs.csv"
    if not table.exists():
        pytest.skip("the outside data is absent")
    fits = as_json("fit", table, "--isoflop", "--flops", "flops", "--group", "setup")["fits"]
    assert {fit["group"]: fit["exponent"] for fit in fits} == pytest.approx(PORIAN, abs=0.01)


def test_the_exponent_of_a_known_law_and_a_minimum_at_an_edge():
    sizes, budgets = np.meshgrid(np.geomspace(1e7, 2.56e9, 9), [1e18, 1e19, 1e20, 1e23])
    runs = pd.DataFrame({"params": sizes.ravel(), "tokens": (budgets / 6 / sizes).ravel()})
    runs["loss"] = 1.69 + 406.4 / runs["params"] ** 0.34 + 410.7 / runs["tokens"] ** 0.28
    runs.to_csv("runs.csv", index=False)
    (fit,) = as_json("fit", "runs.csv", "--isoflop")["fits"]
    assert (fit["exponent"], fit["budgets"]) == (pytest.approx(0.28 / 0.62, abs=0.02), 3)
    assert "5.1e+09" in trunkline("fit", "runs.csv", "--isoflop").stdout


def test_a_held_floor_gives_the_rest_of_the_law():
    two_lines(rates=[2]).query("method == 'a' and seed == 1").to_csv("runs.csv", index=False)
    (fit,) = as_json("fit", "runs.csv", "--hold", "E=2.01")["fits"]
    assert (fit["E"], fit["alpha"]) == pytest.approx((2.01, 0.3))


def test_architectures_get_equal_tokens_and_are_not_fitted_as_sizes():
    architectures = {"tied": {}, "untied": {"untie_head": True}, "normed": {"qk_norm": True}}
    study = horizon(architectures=architectures, horizons=[0.25, 0.5, 1], baseline="untied")
    found = report(study, "horizon")
    assert (found["horizon_runs"].groupby("horizon")["tokens"].nunique() == 1).all()
    assert found["text"].count(" against untied is undecided**") == 2
    assert "best size" not in found["text"]
    assert "Beside the published" not in found["text"]
    assert found["text"].index("was not fair") < found["text"].index("The lr was not tuned")


def test_models_of_one_size_are_not_fitted_as_sizes():
    models = {f"h{heads}": {"heads": heads} for heads in (1, 2, 4)}
    assert (
        "best size"
        not in report(horizon(models=models, horizons=[0.25, 0.5, 1]), "horizon")["text"]
    )


def test_sizes_in_a_grid_are_called_unfair():
    text = report(horizon(grid={"width": [8, 16]}, horizons=[0.25]), "horizon")["text"]
    assert "The budgets are unequal: the configurations train on" in text


def test_one_trunk_for_each_size_serves_every_budget_in_flops():
    models = {f"w{width}": {"width": width} for width in (4, 8, 12)}
    study = horizon(models=models, horizons={"flops": [3e7, 6e7]}, grid={"lr": [0.01, 0.02]})
    assert len({run.job.recipe.trunk for run in plan(study).runs}) == 3 * 2
    runs = report(study, "horizon")["horizon_runs"]
    assert list(runs["flops"]) == pytest.approx(list(runs["horizon"]), rel=0.1)
    assert len(pd.read_csv("results/tables/horizon_isoflop.csv")) == 2
    assert Path("results/figures/horizon_isoflop.pdf").exists()


def as_sweep(table):
    return table.assign(horizon=table["tokens"], status="complete", params=1e6, beta2=0.9)


@pytest.mark.parametrize(
    ("card", "noise", "expected"), [("H100", 0, 0.7), ("", 0, np.nan), ("H100", 0.2, np.nan)]
)
def test_a_wall_clock_speedup_needs_steady_timings_on_one_card(card, noise, expected):
    runs = as_sweep(two_lines())
    speeds = np.where(runs["method"] == "a", 1000, 500) * (1 + noise * runs["seed"])
    runs = runs.assign(tokens_per_second=speeds, timed_on=card)
    found = comparison_table(runs, winners(runs))["wall_clock_speedup"].iloc[-1]
    assert found == pytest.approx(expected, abs=0.01, nan_ok=True)


def test_gaps_are_taken_on_the_winner_seeds_alone():
    runs = as_sweep(two_lines().query("seed == 1 or lr == 2"))
    runs.loc[(runs["method"] == "b") & (runs["seed"] == 1), "loss"] -= 1
    runs["winner_seed"] = runs["seed"] > 1
    fair = as_sweep(two_lines())
    rows = comparison_table(runs, winners(runs))
    assert list(rows["seeds"]) == [2] * 4
    assert list(rows["gap"]) == pytest.approx(list(comparison_table(fair, winners(fair))["gap"]))
