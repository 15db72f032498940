"""Fresh seeds until each verdict is in: in real plans, on real noise, and for anyone's table."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.studies.finetune.test_lines import compared
from tests.support import stand_ins
from tests.support.searches import benchmark
from tests.support.stand_ins import StandIns, launch
from tests.support.studies import OUTSIDE, as_json, horizon, plan, tables, trunkline
from trunkline.base.errors import InputError
from trunkline.store.ledger import entries
from trunkline.studies import results
from trunkline.studies.horizon.findings import sweep_tables
from trunkline.sweep.verdicts import level_of_a_look, looks, t_quantile
from trunkline.train.sweep_run import SweepRun

RULE = {"margin": 0.01, "most": 8}
# What each weight decay adds to the loss, and the sd of its noise.
EFFECTS = {0.1: (0, 0), 0.2: (-0.3, 0.002), 0.3: (0.001, 0.0005), 0.4: (0, 0.2)}
NAMES = dict(zip(("base", "clear", "same", "noisy"), EFFECTS, strict=True))


@pytest.fixture
def trainer(monkeypatch):
    judged = SweepRun.judged

    def by_the_law(run, _, *rest):
        recipe = run.job.recipe
        effect, sd = EFFECTS[recipe.optimizer.weight_decay]
        noise = sd * (-1) ** recipe.seed * random.Random(recipe.seed).uniform(0.8, 1.2)
        loss = 3 - recipe.horizon / 10 + abs(recipe.optimizer.lr - 0.02) + effect + noise
        return judged(run, loss, *rest)

    monkeypatch.setattr(SweepRun, "judged", by_the_law)
    return StandIns(monkeypatch)


def study(**changes):
    lines = {name: {"weight_decay": decay} for name, decay in NAMES.items()}
    keys = {"optimizers": lines, "baseline": "base", "grid": {"lr": [0.01, 0.02, 0.04]}}
    return horizon(**keys | {"seeds": [1], "winner_seeds": RULE, "horizons": [0.5, 1]} | changes)


@pytest.mark.parametrize("prune", ["none", "race", "model"])
def test_each_rival_gets_seeds_until_its_own_verdict_within_the_plans_bound(prune, trainer):
    bound = plan(study(prune=prune)).sections["horizon"].cost()
    launch(plan(study(prune=prune)))
    runs = tables(study(prune=prune), "horizon")["horizon_runs"]
    gaps = sweep_tables(runs)["horizon_comparison"].query("a == 'sync, base'")
    found = set(
        zip(gaps["b"].str.removeprefix("sync, "), gaps["verdict"], gaps["seeds"], strict=True)
    )
    assert found == {("clear", "better", 3), ("same", "equivalent", 3), ("noisy", "undecided", 8)}
    fresh = runs[runs["winner_seed"]]
    assert set(fresh["lr"]) == {0.02} and set(fresh["seed"]) == set(range(2, 10))
    assert len(fresh) == 2 * (8 + 3 + 3 + 8)
    longer = fresh[fresh["horizon"] == 1]
    assert (longer["start_tokens"] > 0).all(), "a fresh seed's longer run continues its shorter one"
    assert len(runs) <= bound["runs"] and trainer.tokens <= bound["tokens_to_train"]
    assert plan(study(prune=prune)).is_finished

    losses = longer.pivot(index="seed", columns="optimizer", values="loss")
    wide = stats.ttest_rel(losses["noisy"], losses["base"]).confidence_interval(level_of_a_look(8))
    assert tuple(gaps.iloc[-1][["gap_low", "gap_high"]]) == pytest.approx(wide)
    results.write(Path(), {"horizon_runs": runs})
    again = as_json("compare", "tables/horizon_runs.csv", "--baseline", "base")
    assert [row["verdict"] for row in again["comparisons"]] == list(gaps["verdict"])
    assert again["unfair"] == []


@pytest.mark.parametrize("prune", ["none", "race", "model"])
def test_a_budget_keeps_enough_for_the_last_round(prune, trainer):
    keys = {"prune": prune, "horizons": {"tokens": [640]}}
    with pytest.raises(InputError, match="cannot give each line"):
        plan(study(**keys, budget={"tokens": 640 * 4 * 8}))
    budgeted = study(**keys, budget={"tokens": 640 * 4 * 10})
    launch(plan(budgeted))
    done = plan(budgeted)
    ledger = done.sections["horizon"].budget.allowance.ledger
    assert done.is_finished and sum(e["tokens"] for e in entries(done.store, ledger)) <= 25_600
    runs = tables(budgeted, "horizon")["horizon_runs"]
    assert runs[runs["winner_seed"]].groupby("optimizer").size().max() == 8


def test_a_finetune_gets_them_too(monkeypatch):
    StandIns(monkeypatch)
    lines = {"full": {}, "lora": {"lora": {"rank": 2}}}
    # The stand-in's losses are noise between 2 and 3.
    for margin, verdict, seeds in ((50, "equivalent", 3), (0.001, "undecided", 5)):
        keys = compared(lines=lines, winner_seeds={"margin": margin, "most": 5})
        (gap,) = tables(keys, "finetune")["finetune_comparison"].to_dict("records")
        assert (gap["verdict"], gap["seeds"], gap["margin"]) == (verdict, seeds, margin)


def test_sizes_of_the_data_validate_on_the_same_rows_and_lie_on_a_numeric_axis(monkeypatch):
    StandIns(monkeypatch)
    rows = ({"prompt": f"{n}?", "completion": "yes"} for n in range(50))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"files": "rows.jsonl", "validation_fraction": 0.25}
    sized = compared(data=data, grid={"data": {"max_rows": [8, 16, 40]}})
    assert len(tables(sized, "finetune")["finetune_best"]) == 1
    planned = plan(sized)
    folders = [
        stand_ins.require_prepared(planned.store, run.job.recipe.data.identity)
        for run in planned.runs
    ]
    assert sorted(meta["shards"][0]["rows"] for _, meta in folders) == [6, 12, 30]
    assert len({next(path.glob("0*/*?tokens.bin")).read_bytes() for path, _ in folders}) == 1
    (alone,) = plan(compared(data=data | {"max_rows": 40})).runs
    assert alone.cached


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"most": 8}, "winner_seeds.*margin"),
        ({"margin": 0}, "winner_seeds.margin"),
        ({"margin": 0.1, "most": 1000}, "winner_seeds.most"),
        ({"margin": 0.1, "mots": 4}, 'unknown key "mots"'),
        ([1, 1], "winner_seeds"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rule, message):
    with pytest.raises(InputError, match=message):
        plan(horizon(winner_seeds=rule))


@pytest.mark.parametrize("most", [2, 4, 16, 100])
def test_all_looks_together_hold_the_truth(most):
    draws = np.random.default_rng(0).normal(size=(40_000, most))
    missed = np.zeros(len(draws), bool)
    for count in looks(most):
        t = stats.ttest_1samp(draws[:, :count], 0, axis=1).statistic
        missed |= abs(t) > t_quantile(count - 1, level_of_a_look(most))
    assert 0.04 < missed.mean() < 0.055


def test_on_real_noise_few_false_finds_and_few_seeds():
    table = OUTSIDE / "scaling/speedrun_repeats.csv"
    if not table.exists():
        pytest.skip("the outside data is absent")
    script = benchmark("verdicts")
    none, small, large = (
        script["simulate"](script["repeats"](table), e, 4000) for e in (0, 0.002, 0.005)
    )
    assert none["better"] + none["worse"] <= 0.05
    assert small["better"] >= 0.95 and small["seeds"] <= 8
    assert large["better"] >= 0.95 and large["seeds"] <= 4.2


def test_compare_gives_each_verdict_for_anyones_table():
    effects = {"old": 0, "new": -0.01, "bad": 0.01, "same": 0.0001, "open": 0.002}
    rows = [
        {
            "method": name,
            "tokens": 1000,
            "seed": seed,
            "loss": 3 + effect + 0.0002 * seed * bool(effect),
        }
        for name, effect in effects.items()
        for seed in (0, 1, 2)
    ]
    table = pd.DataFrame(rows)
    table.loc[table["method"] == "open", "loss"] += [-0.01, 0, 0.01]
    table.to_csv("runs.csv", index=False)
    arguments = ("compare", "runs.csv", "--baseline", "old")
    found = as_json(*arguments, "--margin", 0.002)["comparisons"]
    assert [row["verdict"] for row in found] == ["better", "worse", "equivalent", "undecided"]
    assert as_json(*arguments)["comparisons"][2]["verdict"] == "undecided"
    wider = as_json(*arguments, "--margin", 0.002, "--most", 16)["comparisons"]
    assert wider[0]["gap_low"] < found[0]["gap_low"]
    assert "**same is equivalent to old**" in trunkline(*arguments, "--margin", 0.002).stdout
    refused = trunkline(*arguments, "--margin", -1)
    assert refused.returncode and "--margin: expected a number above zero" in refused.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokens": 2000}, "old and new have no budget in common"),
        ({"seed": [7, 8, 9]}, "old and new have no seed in common"),
        ({"loss": [3, 3, None]}, "There is no result for new at 1,000 tokens"),
    ],
)
def test_compare_says_what_it_could_not_compare(changes, words):
    old = pd.DataFrame({"method": "old", "tokens": 1000, "seed": [0, 1, 2], "loss": [3, 3.1, 3.2]})
    pd.concat([old, old.assign(method="new", **changes)]).to_csv("runs.csv", index=False)
    text = trunkline("compare", "runs.csv", "--baseline", "old").stdout
    assert words in text and "was fair" not in text


def test_a_margin_that_can_decide_nothing_is_told_of():
    models = {"small": {"width": 4}, "large": {"width": 8}}
    assert "decides nothing" in " ".join(plan(horizon(models=models, winner_seeds=RULE)).warnings())
    assert not list(plan(horizon(models=models, winner_seeds=RULE, baseline="small")).warnings())
