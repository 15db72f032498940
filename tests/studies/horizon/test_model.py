"""`prune: model`: its arithmetic, its choices on made-up and published losses, and real sweeps."""

import hashlib
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.project import RUNS, Project
from tests.support.searches import RATES, benchmark, bowl, search_of, searched, tokens
from tests.support.studies import (
    OUTSIDE,
    ROOT,
    as_json,
    command,
    horizon,
    identities,
    job_file,
    plan,
    prepared,
    report,
    train,
    write,
)
from trunkline.analysis.trends import trends_table
from trunkline.analysis.winners import winners
from trunkline.base.errors import InputError
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded import Choice, recorded_runs
from trunkline.store import provenance
from trunkline.store.provenance import SEARCH_RULES
from trunkline.sweep import scales, surface
from trunkline.sweep.policies import prune
from trunkline.sweep.search import Observation
from trunkline.sweep.spending import least_tokens
from trunkline.worker.runner import run_job

PUBLISHED = ROOT / "resources/published/horizon_runs.csv"
GRID = {"lr": RATES, "beta2": [0.9, 0.95, 0.975]}
REAL = {"grid": {"lr": [0.001, 0.003, 0.01, 0.03, 0.1], "beta2": [0.9, 0.99]}, "seeds": [1, 2]}
REAL |= {"horizons": [0.25, 0.5, 1], "prune": "model"}


def simulated(seed, world="usual"):
    found = benchmark("race_regret")
    return found["simulate"](found["WORLDS"][world], random.Random(seed))


def played(search, allowance=None):
    return benchmark("race_regret")["played"](search, "model", allowance)


def test_the_exact_arithmetic_agrees_with_numpys():
    columns = np.random.default_rng(0).normal(size=(30, 12))
    square = columns.T @ columns
    factor = np.linalg.cholesky(square)
    assert surface.products(columns, columns) == pytest.approx(square)
    assert surface.cholesky(square) == pytest.approx(factor)
    assert surface.whitened(factor, square) == pytest.approx(np.linalg.solve(factor, square))
    assert scales.log2(0.003) == pytest.approx(math.log2(0.003), rel=1e-15)


@pytest.mark.parametrize(
    ("name", "values", "scale"),
    [
        ("lr", [0.001, 0.002, 0.004], "log"),
        ("weight_decay", [0, 0.05, 0.1], "log"),
        ("beta2", [0.9, 0.95, 0.975], "complement"),
        ("option.shift", [-5, 0, 5], "linear"),
    ],
)
def test_a_setting_is_evenly_spaced_on_its_own_scale(name, values, scale):
    assert scales.scale_of(name, values) == scale
    assert scales.positions(scale, values) == pytest.approx([-1, 0, 1])


@pytest.mark.parametrize(("rules", "digest"), [(1, "abf4b2a71463"), (SEARCH_RULES, "1cff178843d0")])
def test_the_choices_are_the_same_with_other_vector_instructions_and_on_any_machine(rules, digest):
    """A change to a digest sends users' unfinished sweeps down another path."""
    script = (
        "import hashlib, random, runpy\n"
        f"found = runpy.run_path({str(ROOT / 'benchmarks/race_regret.py')!r})\n"
        "sweep = found['simulate'](found['WORLDS']['a cliff'], random.Random(0))\n"
        f"sweep.rules = lambda _: {rules}\n"
        "print(list(found['played'](sweep, 'model').asked))"
    )
    plain = {"NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4", "OPENBLAS_CORETYPE": "NEHALEM"}
    asked = subprocess.check_output([sys.executable, "-c", script], env=os.environ | plain)
    here = played(replace(simulated(0, "a cliff"), rules=lambda _: rules))
    assert asked.decode().strip() == str(list(here.asked))
    assert hashlib.sha256(asked).hexdigest()[:12] == digest


@pytest.mark.parametrize("policy", ["model", "model alone"])
def test_it_finds_the_floor_of_a_narrow_valley_with_an_eighth_of_the_tokens(policy):
    found = benchmark("race_regret")
    world = found["VALLEYS"]["a narrow valley, four settings"]
    times, median, _ = found["measure"](world, policy, 8)
    assert times >= 8
    assert median <= 0.002


def test_a_search_that_began_under_earlier_rules_keeps_its_path(monkeypatch):
    def has_descended():
        train(study)
        return "a neighbour of the best run" in str(plan(study).sections["horizon"].decisions)

    study = horizon(**REAL)
    with monkeypatch.context() as then:
        then.setattr(provenance, "SEARCH_RULES", 1)
        for job in (job for run in prepared(study).runs for job in run.jobs):
            run_job(job_file(job))
    assert not plan(study).decided
    assert not has_descended()
    shutil.rmtree("results")
    assert has_descended()


@pytest.mark.parametrize("seed", range(3))
def test_the_last_bits_of_a_loss_change_no_choice(seed):
    sweep, jitter = simulated(seed), random.Random(seed)
    noisy = {}

    def outcome(run):
        return noisy.setdefault(run, sweep.outcome(run) * (1 + jitter.uniform(-1e-14, 1e-14)))

    assert list(played(replace(sweep, outcome=outcome)).asked) == list(played(sweep).asked)


def test_a_search_that_is_resumed_after_each_round_asks_for_the_same_runs():
    sweep, store = simulated(1), {}
    while not (part := played(replace(sweep, outcome=store.get))).decided:
        assert store.keys() < part.asked.keys()
        assert sum(pending.runs for pending in part.pending) + len(part.asked) <= 36 * 3 * 5
        store |= {run: sweep.outcome(run) for run in part.asked}
    assert list(part.asked) == list(played(sweep).asked)
    assert part.rounds <= 13


@pytest.mark.parametrize("world", ["usual", "a cliff", "one seed, no trunks"])
@pytest.mark.parametrize("times_the_least", [1, 1.3, 3])
def test_every_horizon_gets_a_pick_within_the_budget(world, times_the_least):
    for seed in range(3):
        sweep = simulated(seed, world)
        allowance = int(times_the_least * least_tokens(sweep))
        search = played(sweep, allowance)
        assert tokens(search) <= allowance
        # With nothing to spare, a run that diverges cannot be replaced.
        assert len(search.winners) == len(sweep.horizons) or world == "a cliff"


@pytest.mark.parametrize("world", ["usual", "twice the drift", "drift the other way"])
def test_at_the_races_cost_its_regret_is_no_higher(world):
    found = benchmark("race_regret")
    ours, races = (found["measure"](found["WORLDS"][world], p, 15) for p in ("model", "race"))
    assert ours[0] >= races[0]
    assert ours[1] <= races[1]


@pytest.mark.parametrize(
    ("table", "times", "regret"),
    [(PUBLISHED, 7, 0.001), (OUTSIDE / "scaling/steplaw_dense.csv", 10, 0.0012)],
    ids=["published", "steplaw"],
)
def test_on_recorded_sweeps_it_finds_the_winners_with_a_part_of_the_tokens(table, times, regret):
    if not table.exists():
        pytest.skip("Step Law's runs state no licence, so they are not in the repository")
    peers = benchmark("search_peers")
    recorded = recorded_runs(read_foreign(table), Choice(), by_size=False)
    found = peers["means"](recorded, peers["played"](recorded, "model", times))
    assert found["times"] >= times
    assert found["mean_regret"] <= regret


def test_a_choice_is_tuned_beside_the_numbers():
    def loss(at, horizon):
        return bowl(0.004)(at, horizon) + 0.02 * (at["decay_shape"] != "sqrt")

    search = searched("model", loss, {"lr": RATES, "decay_shape": ["cosine", "linear", "sqrt"]})
    assert set(search.winners.values()) == {(0.004, "sqrt")}


def test_divergence_keeps_it_from_the_rates_above():
    def loss(at, horizon):
        return math.nan if at["lr"] > 0.002 else bowl(0.008)(at, horizon)

    search = searched("model", loss, GRID)
    assert {config[0] for config in search.winners.values()} == {0.002}
    # Of the 24 that would diverge at the longer horizons, where the bowl itself is lowest.
    assert sum(run.config[0] > 0.002 and run.horizon > 10 for run in search.asked) < 24 / 4


def test_where_nothing_gives_a_loss_it_ends_without_a_winner():
    assert searched("model", lambda *_: math.nan, {"lr": RATES[:3]}).winners == {}


def test_compared_lines_get_equal_effort():
    def steep(at, horizon):
        return 3 + 0.1 * math.log2(at["lr"] / 0.004) ** 2 + 3 * abs(at["beta2"] - 0.95)

    def efforts(groups):
        for group in groups:
            prune(group, "model")
        return sorted(tokens(search) for group in groups for search in group)

    def lines():
        return [search_of(steep, GRID), search_of(lambda *_: 3, GRID)]

    apart, together = efforts([[line] for line in lines()]), efforts([lines()])
    assert together[1] / together[0] < 1.1 < apart[1] / apart[0]


def test_what_a_smaller_model_found_saves_a_larger_one_runs():
    grid, loss = {"lr": [0.0001 * 2**step for step in range(12)]}, bowl(0.0004)
    smaller = searched("model", bowl(0.0008), grid)
    earlier = [
        Observation(run.config, run.seed, 1000 * run.horizon, smaller.loss(run))
        for run in smaller.asked
    ]
    informed, alone = searched("model", loss, grid, earlier=earlier), searched("model", loss, grid)
    assert informed.winners[40] == (0.0004,)
    assert len(informed.asked) < len(alone.asked)


def test_the_trends_of_lr_and_batch_size_are_those_of_the_losses():
    def best(params, tokens):
        lr = 0.004 * (tokens / 4e9) ** -0.3 * (params / 1e8) ** -0.5
        return lr, 128 * (tokens / 4e9) ** 0.5

    noise, rows = random.Random(0), []
    for params in (5e7, 1e8, 2e8):
        for count in (1e9, 2e9, 4e9, 8e9, 16e9):
            for lr in RATES:
                for batch in (32, 64, 128, 256, 512):
                    apart = np.log2(np.divide((lr, batch), best(params, count)))
                    loss = 3 + 0.006 * (apart**2).sum() + noise.gauss(0, 0.001)
                    rows.append((f"{params:g}", params, count, count, lr, batch, loss))
    columns = ["model", "params", "horizon", "tokens", "lr", "batch_size", "loss"]
    runs = pd.DataFrame(rows, columns=columns).assign(method="sync", seed=1, prune="model")
    trends = trends_table(runs, winners(runs)).set_index(["model", "setting"])
    lr, batch = trends.loc["1e+08", "lr"], trends.loc["1e+08", "batch_size"]
    wanted = [(lr, "tokens_exponent", -0.3), (lr, "params_exponent", -0.5)]
    wanted += [(batch, "tokens_exponent", 0.5), (batch, "params_exponent", 0)]
    for row, name, value in wanted:
        assert row[name] == pytest.approx(value, abs=0.04)
        assert row[f"{name}_low"] < row[name] < row[f"{name}_high"] < row[f"{name}_low"] + 0.2
    assert (lr["predicted"], batch["predicted"]) == pytest.approx(best(1e8, 16e10), rel=0.15)


def test_a_real_sweep_says_why_it_bought_each_run_and_draws_its_surface():
    study = horizon(**REAL, methods=["sync", "awc8"], batch_size=8, winner_seeds=[3])
    made = report(study, "horizon")
    runs, decisions = made["horizon_runs"], made["horizon_decisions"]
    keys = ["method", "horizon", "lr", "beta2"]
    bought = decisions[decisions["decision"].isin(["bought", "gets all seeds"])]
    assert set(runs[keys].itertuples(index=False)) == set(bought[keys].itertuples(index=False))
    assert bought["reason"].str.fullmatch(r"it .*, for [\d,]+ tokens").all()
    won = decisions[decisions["decision"] == "wins"]
    best = pd.read_csv("results/tables/horizon_best.csv")
    assert set(won[keys].itertuples(index=False)) == set(best[keys].itertuples(index=False))
    assert (len(best), len(runs) < 120) == (6, True)
    assert Path("results/figures/horizon_surface.png").stat().st_size > 20_000
    assert "the best lr" in made["text"]

    chosen = identities(study)
    train(horizon(**REAL | {"prune": "none", "seeds": [1], "horizons": [0.25]}, batch_size=8))
    assert identities(study) == chosen


def test_a_budget_caps_the_sweep_and_a_larger_one_keeps_what_was_bought():
    def spent():
        return as_json("plan", "--configfile", "study.yaml")["horizon"]["budget"]["spent"]

    with pytest.raises(InputError, match="least"):
        plan(horizon(**REAL, budget={"tokens": 1000}))
    first = train(horizon(**REAL, budget={"tokens": 12_000}))
    assert 6000 < spent() <= 12_000
    second = train(study := horizon(**REAL, budget={"tokens": 24_000}))
    assert 12_000 < spent() <= 24_000
    assert {record.identity for record in first} < {record.identity for record in second}
    assert len(set(report(study, "horizon")["horizon_runs"]["horizon"])) == 3


def test_a_larger_model_waits_for_the_smaller_one_within_a_budget():
    models = {"small": {}, "large": {"width": 16, "start_from": "small"}}
    study = horizon(**REAL | {"seeds": [1]}, models=models, budget={"tokens": 40_000})
    assert {run.job.recipe.model.width for run in plan(study).runs} == {8}
    made = report(study, "horizon")
    assert len(pd.read_csv("results/tables/horizon_best.csv")) == 6
    runs = made["horizon_runs"]
    assert (runs["tokens"] - runs["start_tokens"]).sum() <= 40_000


def test_a_round_of_500_configurations_is_planned_without_torch_or_pandas():
    grid = {"lr": [0.001 * 1.5**step for step in range(10)], "beta1": [0.8, 0.9]}
    grid |= {"beta2": [0.8, 0.9, 0.95, 0.98, 0.99], "weight_decay": [0, 0.01, 0.03, 0.1, 0.3]}
    write(horizon(grid=grid, prune="model"))
    python, *planning = command("plan", "--configfile", "study.yaml")
    done = subprocess.run([python, "-X", "importtime", *planning], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "numpy" in imported) == (0, True)
    assert not imported & {"torch", "pandas", "scipy"}


def test_a_sweep_through_snakemake_that_is_killed_makes_the_same_choices(tmp_path):
    study = horizon(**REAL | {"horizons": [0.25, 0.5], "grid": {"lr": REAL["grid"]["lr"]}})
    project = Project.create(tmp_path / "project")
    project.set_study(study)
    unbroken = [record.identity for record in train(study)]
    snakemake = subprocess.Popen(
        [project.python, "-m", "snakemake", RUNS],
        cwd=project.root,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    while len(project.entries()) < 3:
        assert snakemake.poll() is None
        time.sleep(0.02)
    os.killpg(snakemake.pid, signal.SIGKILL)
    snakemake.wait()
    assert len(project.entries()) < len(unbroken)
    project.call("snakemake", "--unlock")
    project.run(RUNS)
    assert sorted(project.table("horizon_runs")["identity"]) == sorted(unbroken)
    assert len(project.entries()) == len(unbroken)
