"""The budget planner, against brute force and real runs."""

import itertools
import random
import re
from pathlib import Path

import pandas as pd
import pytest

from tests.support.project import RUNS, Project
from tests.support.studies import (
    as_json,
    horizon,
    job_file,
    plan,
    prepared,
    report,
    train,
    trunkline,
)
from trunkline.base.errors import InputError
from trunkline.store.entries import write_json
from trunkline.store.ledger import ledger_path
from trunkline.sweep import pricing
from trunkline.worker.runner import run_job

BATCH = 64


def budgeted(tokens, **changes):
    grid = {"grid": {"lr": [0.003, 0.01, 0.03]}, "horizons": [1, 2, 3], "seeds": [1, 2]}
    return horizon(**grid | changes, budget={"tokens": tokens})


def budget_report(*flags):
    return as_json("plan", "--configfile", "study.yaml", *flags)["horizon"]["budget"]


def chained_tokens(recipes, stored):
    """What training these takes, one by one from the latest state, as jobs do."""
    total, forks = 0, {(r.trunk, r.rates.fork) for r in stored}
    for recipe in sorted(set(recipes) - set(stored), key=lambda recipe: recipe.horizon):
        usable = (at for trunk, at in forks if trunk == recipe.trunk and at <= recipe.rates.fork)
        total += (recipe.rates.steps - max(usable, default=0)) * BATCH
        forks.add((recipe.trunk, recipe.rates.fork))
    return total


class Known:
    """A run of the whole grid, with what the brute force needs to know of it."""

    def __init__(self, recipe):
        self.trunk, self.rates, self.horizon = recipe.trunk, recipe.rates, recipe.horizon
        self.identity, self.method, self.seed = recipe.identity, recipe.method, recipe.seed
        self.lr = recipe.optimizer.lr


def worth_if_allowed(runs, shape):
    """The rules and weights of a budget, written out for a grid of at most three rates."""
    frames = [{(r.seed, r.horizon) for r in runs if r.method == m} for m in shape["methods"]]
    keys, kept = {(r.method, r.lr, r.horizon, r.seed) for r in runs}, {r.horizon for r in runs}
    in_order = all(seed == 1 or (*rest, seed - 1) in keys for *rest, seed in keys)
    if len(kept) < 3 or not in_order or any(frame != frames[0] for frame in frames):
        return None
    rates, longest = shape["grid"]["lr"], shape["horizons"][-1]
    near = {lr: 0.5 if len(rates) == 3 and lr != rates[1] else 1 for lr in rates}
    total = sum(near[r.lr] / r.seed**2 * (r.horizon / longest) ** 0.5 for r in runs)
    return total + sum(2 * len(frames) * (h / longest) ** 0.5 for h in kept)


@pytest.mark.parametrize(
    "shape",
    [
        {
            "methods": ["sync"],
            "grid": {"lr": [0.003, 0.01, 0.03]},
            "horizons": [1, 2, 3, 5],
            "seeds": [1],
        },
        {
            "methods": ["sync", "awc2"],
            "grid": {"lr": [0.01]},
            "horizons": [1, 2, 4],
            "seeds": [1, 2],
        },
        {"methods": ["sync"], "grid": {"lr": [0.01, 0.02]}, "horizons": [1, 3, 4], "seeds": [1, 2]},
    ],
    ids=["rates", "methods", "seeds"],
)
@pytest.mark.parametrize("cached", [False, True], ids=["fresh", "one cached"])
def test_the_choice_is_that_of_brute_force(shape, cached):
    every = [Known(run.job.recipe) for run in plan(horizon(**shape)).runs]
    first = {"methods": "sync", "seeds": 1, "horizons": shape["horizons"][1], "grid": {"lr": 0.01}}
    done = {record.identity for record in (train(horizon(**first)) if cached else ())}
    stored = [run for run in every if run.identity in done]
    subsets = (own for n in range(len(every) + 1) for own in itertools.combinations(every, n))
    scored = ((own, worth_if_allowed(own, shape)) for own in subsets)
    options = [(chained_tokens(own, stored), value) for own, value in scored if value]
    least, most = min(options)[0], max(options)[0]
    for tokens in [least, most - 1, most, *random.Random(0).sample(range(least, most), 6)]:
        planned = plan(horizon(**shape, budget={"tokens": tokens}))
        chosen = [run for run in every if run.identity in {own.identity for own in planned.runs}]
        assert planned.sections["horizon"].cost()["tokens_to_train"] <= tokens
        best = max(value for cost, value in options if cost <= tokens)
        assert worth_if_allowed(chosen, shape) == pytest.approx(best)
    with pytest.raises(InputError, match=f"The least that would do is {least:,} tokens"):
        plan(horizon(**shape, budget={"tokens": least - 1}))


def test_the_best_so_far_is_worth_as_much_as_the_centre():
    configs = [(lr, word) for lr in range(5) for word in "ab"]
    assert pricing.config_worths(configs, None)[::2] == [0.25, 0.5, 1, 0.5, 0.25]
    assert pricing.config_worths(configs, (0, "b")) == [
        0.5,
        1,
        0.5,
        0.5,
        1,
        1,
        0.5,
        0.5,
        0.25,
        0.25,
    ]


def test_a_second_run_trains_nothing_and_a_replan_spends_what_remains(tmp_path):
    project = Project.create(tmp_path / "project")
    project.set_study(budgeted(22_000))
    assert 3 < len(project.run(RUNS)) < 18
    runs = project.table("horizon_runs")
    spent = int((runs["tokens"] - runs["start_tokens"]).sum())
    assert 20_000 < spent <= 22_000
    assert project.run(RUNS) == []
    shown = project.call("trunkline", "plan", "--replan").stdout
    assert f"Spent: {spent:,} tokens" in shown
    assert re.search(r"Left out of sync: \d+ runs", shown)
    assert re.search(r"Another 11,000 tokens would open about [1-9]", shown)
    assert project.run(RUNS) == []


def test_superseded_and_failed_work_is_spent_and_submission_stops_at_the_cap():
    first = sum(
        r.result["tokens"] - r.result["start_tokens"]
        for r in train(budgeted(40_000, grid={"lr": 0.1}))
    )
    planned = prepared(budgeted(40_000))
    found = budget_report()
    assert (found["spent_superseded"], found["remaining"]) == (first, 40_000 - first)
    assert 0 < found["planned"] <= found["remaining"]

    # An attempt that was killed without a word, as its heartbeat left it.
    job = planned.runs[0].job
    killed = {"identity": job.identity, "pilot": False, "failed": None, "gpu_hours": 0}
    write_json(
        ledger_path(planned.store, job.allowance.ledger) / "x.json",
        killed | {"tokens": 39_000 - first},
    )
    assert budget_report()["spent_failed"] == 39_000 - first
    with pytest.raises(InputError, match="39,000 tokens of the budget's 40,000 tokens are spent"):
        run_job(job_file(job))
    done = trunkline("plan", "--configfile", "study.yaml", "--replan")
    assert (done.returncode, "of which 39,000 tokens are spent" in done.stderr) == (2, True)


def test_a_run_stops_and_saves_when_the_hours_are_up():
    study = horizon(
        horizons=[5000],
        data={"files": horizon()["horizon"]["data"]["files"], "allow_repeats": True},
        budget={"gpu_hours": 100},
    )
    job = prepared(study).runs[0].job
    budget = job.allowance.budget.model_copy(update={"gpu_hours": 1 / 3600})
    job = job.model_copy(update={"allowance": job.allowance.model_copy(update={"budget": budget})})
    done = trunkline("run", job_file(job))
    assert (done.returncode, "Raise it, or run `trunkline plan --replan`" in done.stderr) == (
        2,
        True,
    )
    assert list(Path("results/store/states").glob("*/step-*"))
    assert budget_report()["spent_kept"] > 1 / 3600


@pytest.mark.parametrize("policy", ["race", "lr_ceiling", "none"])
def test_a_pruned_sweep_is_planned_for_its_full_quota(policy):
    grid = {"lr": [0.002, 0.004, 0.008, 0.016, 0.032], "beta2": [0.9, 0.99]}
    study = budgeted(60_000, grid=grid, prune=policy, winner_seeds=[9])
    section = plan(study).sections["horizon"]
    assert 45_000 < section.budget.report(section)["planned"] <= 60_000
    assert section.cost()["tokens_to_train"] <= 60_000
    runs = report(study, "horizon")["horizon_runs"]
    assert (runs["tokens"] - runs["start_tokens"]).sum() == budget_report()["spent"] <= 60_000
    assert set(runs.query("seed == 9")["horizon"]) == {1, 2, 3}


def test_a_configuration_with_one_seed_can_still_win():
    found = report(budgeted(34_000), "horizon")
    runs, best = found["horizon_runs"], pd.read_csv("results/tables/horizon_best.csv")
    assert runs["winner_seed"].any()
    firsts = runs[runs["seed"] == 1]
    assert list(best["lr"]) == list(firsts.loc[firsts.groupby("horizon")["loss"].idxmin(), "lr"])
