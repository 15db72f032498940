"""Winners and gaps on a shared evaluation, and no ranking without one."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.corpora import evaluations, mixed
from tests.support.studies import as_json, horizon, plan, report, tables, train, trunkline
from trunkline.base.errors import InputError
from trunkline.stats.crossed import ratio_with_interval
from trunkline.studies.evaluations.comparison import Measured, level_row
from trunkline.studies.evaluations.scored_runs import Point
from trunkline.studies.horizon.analysis.sweep import sweep_tables
from trunkline.studies.horizon.columns import ranked

TOKENS = {"tokens": [1280, 2560]}
RUNS = "results/tables/horizon_runs.csv"


def test_with_one_seed_or_one_item_the_interval_is_students():
    values = np.array([1.0, 2.5, 2.0, 4.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert ratio_with_interval(values[None], np.ones(4))[1:] == pytest.approx(expected)
    assert ratio_with_interval(values[:, None], np.ones(1))[1:] == pytest.approx(expected)


def test_two_items_that_are_both_right_are_not_above_chance():
    point = Point({"method": "sync"}, 1, 100, {1: "a", 2: "b"})
    row = level_row(Measured(point, {1: np.ones(2), 2: np.ones(2)}, np.ones(2), 0.5))
    wilson = stats.binomtest(2, 2).proportion_ci(method="wilson")
    assert (row["low"], row["high"]) == pytest.approx(wilson)
    assert row["low"] < row["chance"]


@pytest.mark.parametrize("sds", [(1, 0, 1), (0, 5, 1), (0.5, 3, 1), (0, 0, 1)])
@pytest.mark.parametrize("seeds", [2, 3])
def test_the_interval_covers_whichever_noise_dominates(seeds, sds):
    generator, hits = np.random.default_rng(0), 0
    for _ in range(1000):
        weights = generator.integers(1, 9, 40).astype(float)
        shapes = ((seeds, 1), (1, 40), (seeds, 40))
        noise = sum(generator.normal(0, sd, shape) for sd, shape in zip(sds, shapes, strict=True))
        _, low, high = ratio_with_interval((0.3 + noise) * weights, weights)
        hits += low <= 0.3 <= high
    assert hits >= 930


def test_choose_by_picks_the_winners_that_the_validation_loss_would_not_also_under_pruning():
    # Learning the corpus makes the model worse at sums, so there the lowest rate wins.
    changes = {"horizons": TOKENS, "grid": {"lr": [0.0001, 0.03]}, "prune": "lr_ceiling"}
    by_loss = tables(horizon(**changes) | evaluations(), "horizon")["horizon_runs"]
    assert list(sweep_tables(by_loss)["horizon_best"]["lr"]) == [0.03, 0.03]

    study = horizon(**changes, choose_by="sums") | evaluations()
    runs = tables(study, "horizon", store="other")["horizon_runs"]
    best = sweep_tables(ranked(runs))["horizon_best"]
    assert list(best["lr"]) == [0.0001, 0.0001]
    assert list(runs["lr"]) == [0.0001, 0.03, 0.0001], "the higher rate was pruned"
    assert list(runs["loss"]) == list(by_loss["loss"][:3])
    scores = tables(study, "evaluations", store="other")["evaluations"]
    bits = scores.query("evaluation == 'sums' and metric == 'bits_per_byte'").set_index("identity")
    assert list(runs["score"]) == list(bits["value"][runs["identity"]])
    assert list(best["loss_mean"]) == list(runs["score"][[0, 2]])


def test_mixes_are_ranked_on_the_shared_evaluation_with_intervals_and_chance():
    study = mixed(horizons=TOKENS, seeds=[1, 2, 3], choose_by="sums") | evaluations()
    assert not list(plan(study).warnings())
    sweep, made = report(study, "horizon"), report(study, "evaluations")
    gaps = made["evaluations_gaps"].query("evaluation == 'sums' and metric == 'bits_per_byte'")
    compared = pd.read_csv("results/tables/horizon_comparison.csv")
    assert list(gaps["gap"]) == pytest.approx(list(compared["gap"]))
    assert (gaps["gap_high"] < 0).all(), "math beats web on sums"
    assert (gaps["gap_high"].to_numpy() >= compared["gap_high"].to_numpy() - 1e-12).all()
    assert "gap in bits per byte" in sweep["text"]
    assert "| math against web | bits_per_byte | -" in made["text"]
    assert "**real: better** | 2 of 2 |" in made["text"]
    assert "**This task is still at chance**" in made["text"]
    chance = made["evaluations_best"].query("metric == 'acc'")["chance"]
    assert list(chance) == pytest.approx([(1 / 3 + 1) / 3] * 4)
    fitted = as_json("fit", RUNS)
    assert fitted["columns"]["loss"] == "score"
    assert [fit["group"] for fit in fitted["fits"]] == ["sync, web", "sync, math"]


def test_without_a_shared_measure_nothing_is_ranked_and_the_plan_says_what_to_add():
    study = mixed(horizons=TOKENS)
    (warning,) = plan(study).warnings()
    assert '"evaluations: {shared: {files: held_out.jsonl}}", and "choose_by: shared"' in warning
    assert '"choose_by: sums"' in next(plan(study | evaluations()).warnings())
    with pytest.raises(InputError, match="No weights are kept"):
        plan(study, keep={"weights": "none"})
    assert "These losses cannot rank" in report(study, "horizon")["text"]
    assert pd.read_csv("results/tables/horizon_comparison.csv").empty
    assert "their losses are not compared" in trunkline("fit", RUNS).stderr


def test_tokenizers_are_compared_in_bits_per_byte_alone_and_one_seed_claims_nothing():
    tokenizers = {"bytes": None, "=bpe": {"vocab_size": 300}}
    study = horizon(horizons={"tokens": 1280}, tokenizers=tokenizers) | evaluations()
    del study["horizon"]["tokenizer"]
    made = report(study, "evaluations")
    gaps = made["evaluations_gaps"]
    assert list(gaps.query("evaluation == 'sums'")["metric"]) == ["bits_per_byte"]
    assert gaps["gap_low"].isna().all()
    assert "one seed cannot tell" in made["text"]
    assert "'=bpe" in Path("results/tables/evaluations_best.csv").read_text()
    values = made["evaluations"].query("evaluation == 'sums'")["value"].to_numpy()
    assert values[1] == pytest.approx(values[0] / math.log(2)), "a token is a byte"


def test_partial_results_leave_out_the_runs_that_are_not_scored_yet():
    train(horizon(horizons=[2]))
    train(horizon(horizons=[1]) | evaluations())
    plan(horizon(choose_by="sums") | evaluations())
    as_json("partial", "--configfile", "study.yaml")
    for name in ("horizon_runs", "evaluations"):
        table = pd.read_csv(f"results/partial/tables/{name}.csv")
        assert (table["identity"].nunique(), set(table["partial"])) == (1, {"1 of 2 runs"})
