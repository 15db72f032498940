"""Winners and gaps on a shared evaluation, and no ranking without one."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.support.corpora import evaluations, mixed
from tests.support.studies import as_json, horizon, plan, report, tables, train, trunkline
from trunkline.analysis.columns import ranked
from trunkline.analysis.intervals import ratio_with_interval
from trunkline.base.errors import InputError
from trunkline.studies.evaluations.comparison import Measured, level_row, scale_of
from trunkline.studies.evaluations.scored_runs import Point
from trunkline.studies.evaluations.tables import score_tables
from trunkline.studies.horizon.findings import sweep_tables

TOKENS = {"tokens": [1280, 2560]}
RUNS = "results/tables/horizon_runs.csv"


def test_with_one_seed_or_one_item_the_interval_is_students():
    values = np.array([1.0, 2.5, 2.0, 4.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert ratio_with_interval(values[None], np.ones(4))[1:] == pytest.approx(expected)
    assert ratio_with_interval(values[:, None], np.ones(1))[1:] == pytest.approx(expected)


def test_two_items_that_are_both_right_are_not_above_chance():
    point = Point({"method": "sync"}, 1, 100, {1: "a", 2: "b"})
    each = Measured(point, {1: np.ones(2), 2: np.ones(2)}, np.ones(2), 0.5)
    row = level_row(each, scale_of([each], "acc", is_own=False, better=1))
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


def scored(metric, a, b, chance=math.nan, own=True, others=0):
    """The rows of two lines' scores and of their gap. `a` and `b` are [seeds, items]."""
    points = [
        Measured(
            Point({"mix": name}, 1, 100, dict.fromkeys(range(len(values)), "")),
            dict(enumerate(np.array(values, float))),
            np.ones(len(values[0])),
            chance,
        )
        for name, values in (("a", a), ("b", b))
    ]
    names = [f"task {number}" for number in range(1 + others)]
    made = score_tables({(name, metric): points for name in names}, names if own else ())
    return made["evaluations_best"].head(2), made["evaluations_gaps"].iloc[0]


def test_a_functions_metric_has_no_unit_and_its_intervals_keep_to_its_range():
    best, gap = scored("loss", [[0.1], [0.3]], [[0.2], [0.5]])
    assert list(best["unit"]) == ["", ""] and list(best["low"]) == [0, 0]
    best, gap = scored("accuracy", [[0.3], [0.54]], [[0.97], [0.99]])
    assert list(best["high"]) == [1, 1] and gap["gap_high"] == 1
    assert gap["verdict"] == "undecided" and (gap["value_a"], gap["value_b"]) == (
        pytest.approx(0.42),
        0.98,
    )


def test_none_right_of_two_hundred_is_not_known_exactly():
    best, gap = scored("hits", np.zeros((2, 200)), np.zeros((2, 200)))
    wilson = stats.binomtest(0, 200).proportion_ci(method="wilson")
    assert tuple(best.iloc[0][["low", "high"]]) == pytest.approx(wilson)
    assert gap["gap_low"] < 0 < gap["gap_high"] and gap["verdict"] == "undecided"


def test_seeds_that_agree_by_luck_leave_the_items_noise_and_chance_decides_nothing():
    generator = np.random.default_rng(0)
    a, b = ([generator.permutation(np.arange(100) < n) for _ in "12"] for n in (23, 27))
    _, gap = scored("acc", a, b, own=False)
    by_item = stats.ttest_rel(np.mean(b, 0), np.mean(a, 0)).confidence_interval()
    assert (gap["gap_low"], gap["gap_high"]) == pytest.approx(by_item)
    a, b = ([np.arange(100) < n] * 3 for n in (15, 30))
    assert scored("acc", a, b, own=False)[1]["verdict"] == "better"
    assert scored("acc", a, b, chance=0.25, own=False)[1]["verdict"] == "undecided"


def test_a_verdict_allows_for_the_number_of_evaluations():
    a, b = [[1.0], [1.0], [1.0]], [[1.2], [1.3], [1.25]]
    assert 0.05 / 30 < stats.ttest_rel(b, a).pvalue < 0.05
    assert scored("loss", a, b)[1]["verdict"] == "worse"
    assert scored("loss", a, b, others=29)[1]["verdict"] == "undecided"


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
    assert "the second's, in bits per byte." in sweep["text"]
    assert '| math against web | bits per byte on "quiz" | ' in made["text"]
    assert 'bits per byte on "sums" |' not in made["text"], "the sweep's own answer has that gap"
    assert list(gaps["verdict"]) == list(compared["verdict"]) == ["better"] * 2
    assert "is still at chance" in made["text"]
    assert made["text"].count("| --- |\n") == 2, "one table of scores, and one of gaps"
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
    assert "cannot be ranked" in report(study, "horizon")["text"]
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
    assert set(gaps["verdict"]) == {"undecided"}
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
