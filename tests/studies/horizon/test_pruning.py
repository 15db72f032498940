"""The policies: on the published losses, on simulated ones, and through Snakemake."""

import json
import math
import shutil

import pandas as pd
import pytest

from tests.support.project import FIGURE, RUNS, Project
from tests.support.searches import benchmark, bowl, searched
from tests.support.studies import ROOT, as_json, horizon, identities, plan, train, trunkline
from trunkline.analysis.replay import replays, report
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded import Choice, recorded_runs

PUBLISHED = ROOT / "resources/published/horizon_runs.csv"
RATES = [0.0003, 0.001, 0.003, 0.01, 0.03, 1e12]


def replayed(path, policy, first_seed=None):
    recorded = recorded_runs(read_foreign(path), Choice())
    found = replays(recorded, policy, first_seed)
    return found, report(recorded, found)


def test_lr_ceiling_selects_exactly_the_published_runs():
    found, cost = replayed(PUBLISHED, "lr_ceiling")
    asked = {
        (method, trial.horizon, *trial.config, trial.seed)
        for method, replay in found.items()
        for trial in replay.search.asked
    }
    published = pd.read_csv(PUBLISHED).iloc[:, :6]
    assert asked == set(published.itertuples(index=False, name=None))
    assert list(cost.values())[:5] == [594, 397_399_818_240, 399_398_141_952, 0, 0]


def test_a_run_that_the_table_lacks_is_charged():
    cost = as_json("replay", PUBLISHED, "--prune", "none")
    assert (cost["runs"], cost["tokens"], cost["unrecorded"]) == (990, 751_473_524_736, 396)


@pytest.mark.parametrize("first_seed", ["42", "43", "44"])
def test_the_race_finds_the_published_winners_with_a_quarter_of_the_tokens(first_seed):
    _, cost = replayed(PUBLISHED, "race", first_seed)
    assert cost["tokens"] <= 399_398_141_952 / 4
    assert cost["max_regret"] <= 0.003
    assert len(cost["horizons"]) == 10


def test_an_unknown_first_seed_is_refused():
    done = trunkline("replay", PUBLISHED, "--prune", "race", "--first-seed", "7")
    assert (done.returncode, 'has the seeds 42, 43, 44, not "7"' in done.stderr) == (2, True)


@pytest.mark.parametrize("world", ["usual", "a third of the noise", "no drift", "large grid"])
def test_on_simulated_sweeps_the_races_usual_regret_is_within_the_seed_noise(world):
    found = benchmark("race_regret")
    saving, regret, _ = found["measure"](found["WORLDS"][world], "race", sweeps=40)
    assert saving > 4
    assert regret <= found["WORLDS"][world].noise


def test_a_method_that_is_worse_everywhere_still_reaches_the_last_horizon(tmp_path):
    runs = pd.read_csv(PUBLISHED)
    runs["loss"] += 5 * (runs["method"] == "awc8")
    runs.to_csv(tmp_path / "worse.csv", index=False)
    last = replayed(tmp_path / "worse.csv", "race")[1]["horizons"][-1]
    assert (last["group"], last["horizon"], last["winner"]["lr"]) == ("awc8", 160, 0.003)


def test_the_race_calls_others_back_when_all_its_survivors_fail():
    def loss(at, horizon):
        return math.nan if horizon > 20 and at["lr"] > 0.001 else bowl(0.032)(at, horizon)

    search = searched("race", loss, {"lr": [0.00025 * 2**step for step in range(8)]})
    assert list(search.winners.values()) == [(0.032,), (0.032,), (0.001,)]


def recorded_bowl(sizes, written=lambda lr, tokens: lr):
    """Eight rates at three budgets. The best is the third for the first size, and then higher."""
    rows = [
        (params, tokens, written(0.00069053 * 2**step, tokens), 3 + 0.01 * (step - best) ** 2)
        for best, params in zip((2, 6), sizes, strict=False)
        for tokens in (1e9, 2e9, 4e9)
        for step in range(8)
    ]
    pd.DataFrame(rows, columns=["params", "tokens", "lr", "loss"]).to_csv("runs.csv", index=False)
    return "runs.csv"


def test_each_size_of_a_table_has_its_own_search():
    found = as_json("replay", recorded_bowl([1e8, 4e8]), "--prune", "race")
    assert (len(found["horizons"]), found["max_regret"]) == (6, 0)


def test_a_rate_that_is_written_with_fewer_digits_is_the_same_rate():
    exact = as_json("replay", recorded_bowl([1e8]), "--prune", "race")
    path = recorded_bowl([1e8], lambda lr, tokens: f"{lr:.{3 if tokens == 2e9 else 4}g}")
    found = as_json("replay", path, "--prune", "race")
    assert [0.00138, 0.001381] in found["merged_rates"]
    assert [found[key] for key in ("runs", "unrecorded", "max_regret")] == [exact["runs"], 0, 0]


def test_no_saving_is_claimed_where_a_horizon_has_no_pick():
    runs = pd.read_csv(recorded_bowl([1e8]))
    is_lost = (runs["tokens"] == 4e9) & (runs["lr"] < 0.05)
    runs[~is_lost].to_csv("runs.csv", index=False)
    ceiling = trunkline("replay", "runs.csv", "--prune", "lr_ceiling").stdout
    assert ("has saved nothing" in ceiling, "times that" in ceiling) == (True, False)
    for policy in ("race", "model"):
        assert as_json("replay", "runs.csv", "--prune", policy)["unpicked"] == 0


def test_a_replay_of_the_model_keeps_its_budget():
    assert as_json("replay", PUBLISHED, "--prune=model", "--budget=50B")["tokens"] <= 50e9
    for policy, words in [("model", "The least that would do"), ("race", "works with --prune")]:
        done = trunkline("replay", PUBLISHED, "--prune", policy, "--budget", "1B")
        assert (done.returncode, words in done.stderr) == (2, True)


@pytest.mark.parametrize("policy", ["race", "lr_ceiling", "model"])
def test_a_fuller_store_changes_no_choice_and_the_plan_is_an_upper_bound(policy):
    grid = {"grid": {"lr": RATES}, "seeds": [1, 2], "horizons": [0.25, 0.5, 1]}
    bound = plan(study := horizon(prune=policy, **grid)).sections["horizon"].cost()
    records = train(study)
    assert len(records) <= bound["runs"]
    trained = sum(record.result["tokens"] - record.result["start_tokens"] for record in records)
    assert trained <= bound["tokens_to_train"]
    assert len(train(horizon(**grid))) == 36 > len(records)
    assert identities(study) == [record.identity for record in records]


def test_a_race_through_snakemake_saves_its_reasons_and_keeps_the_cache(tmp_path):
    project = Project.create(tmp_path / "project")
    grid = {"grid": {"lr": [0.001, 0.01, 1e12]}, "seeds": [1, 2], "horizons": [0.5, 1]}
    # Snakemake can take an old figure for current while a checkpoint above it is undecided.
    project.set_study(horizon(seeds=[1], horizons=[0.5]))
    first, old = project.run(FIGURE), (project.root / FIGURE).read_bytes()
    shutil.rmtree(project.root / ".snakemake")
    project.set_study(horizon(prune="race", **grid))
    assert len(project.run("-n")) == 2
    assert "whose results choose the rest" in project.output
    first += project.run(FIGURE)
    assert (project.root / FIGURE).read_bytes() != old
    runs, decisions = project.table("horizon_runs"), project.table("horizon_decisions")
    assert len(runs) == len(first) < 12
    dropped = decisions[decisions["decision"] == "dropped"].set_index("lr")["reason"]
    assert dropped[1e12] == "a run of it gave no loss"
    won = decisions[decisions["decision"] == "wins"]
    assert list(won["lr"]) == list(project.table("horizon_best")["lr"]) == [0.01, 0.01]
    table = (project.root / RUNS).read_bytes()
    assert project.run(FIGURE) == []
    assert "Nothing to be done" in project.output
    assert project.run(RUNS, "--forceall") == []

    # The replay of the whole grid asks for what the real race did.
    assert len(project.run(RUNS, "--config", "horizon={prune: none}")) == 12 - len(first)
    replay = json.loads(project.call("trunkline", "replay", RUNS, "--prune=race", "--json").stdout)
    trained = (runs["tokens"] - runs["start_tokens"]).sum()
    assert (replay["runs"], replay["tokens"], replay["max_regret"]) == (len(first), trained, 0)
    assert project.run(RUNS) == []
    assert (project.root / RUNS).read_bytes() == table
