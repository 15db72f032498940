"""Projects as releases left them. Their results stay cached, and their unfinished work goes on."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from tests.support.corpora import evaluations
from tests.support.project import Project
from tests.support.studies import CHAT, CORPUS, FIXTURES, as_json, train
from trunkline.studies.planner import make_plan, read_study

FINISHED = ("--configfile", "finished.yaml")
BUDGET = "trunkline.budget.json"
# Processors round differently, by much less than this.
TOLERANCE = 1e-4
# These hold what was stored. The others are fitted or worded anew, and keep only their columns.
TABLES_OF_RECORD = (
    "horizon_runs",
    "horizon_best",
    "horizon_curves",
    "finetune",
    "finetune_steps",
    "variants",
    "variants_steps",
    "variants_longest",
    "oom_pairs",
    "oom_phases",
    "oom_boundary",
    "oom_search",
)


def unpacked(commit, tmp_path):
    """Unpack the project into the working directory, and return what the release made of it."""
    with tarfile.open(FIXTURES / f"release-{commit}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (CORPUS, CHAT):
        shutil.copy(path, tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture
def expected(tmp_path):
    return unpacked("fa44650", tmp_path)


@pytest.fixture
def released_versions(expected, tmp_path, monkeypatch):
    """A pair's identity holds its libraries' versions, so the planner must see those of then."""
    for name, version in expected["versions"].items():
        folder = tmp_path / "versions" / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "versions"), prepend=os.pathsep)


def stored_files():
    files = (path for path in Path("results/store").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def test_all_of_it_is_cached_and_the_budget_keeps_its_choice(expected, released_versions):
    saved = Path(BUDGET).read_bytes()
    planned = as_json("plan", "--runs", *FINISHED)
    assert set(planned) == {"horizon", "finetune", "variants", "oom"}
    for name, section in expected["plan"].items():
        assert planned[name]["list"] == section["list"]
        assert planned[name]["cached"] == planned[name]["runs"] == len(section["list"])
    budget, then = planned["horizon"]["budget"], expected["plan"]["horizon"]["budget"]
    assert 0 < then["chosen_runs"] < 12, "the budget left runs out"
    for key in ("chosen_runs", "spent", "spent_kept", "remaining", "left_out"):
        assert budget[key] == then[key]
    assert Path(BUDGET).read_bytes() == saved


def test_the_store_is_whole_and_gc_takes_nothing_that_a_study_uses(expected, released_versions):
    before = stored_files()
    as_json("verify", *FINISHED)
    others = [word for name in expected["continued"] for word in ("--also", f"{name}.yaml")]
    assert as_json("gc", "--delete", *others, *FINISHED)["items"] == []
    assert stored_files().items() >= before.items()


def test_forget_takes_the_trunk_along(expected):
    first = expected["plan"]["horizon"]["list"][0]
    assert first["label"] == "sync horizon=1 lr=0.01 seed=42"
    as_json("forget", first["identity"], "--configfile", "longer.yaml")
    sync, awc = train(Path("longer.yaml").read_text())
    assert awc.result["start_tokens"] > sync.result["start_tokens"] == 0


def test_the_workflow_trains_nothing_and_gives_the_released_tables(released_versions, tmp_path):
    project = Project.create(tmp_path)
    assert project.run(*FINISHED) == []
    released = {path.stem: pd.read_csv(path) for path in tmp_path.glob("released-tables/*.csv")}
    for name, then in released.items():
        shared = [column for column in project.table(name) if column in then]
        assert shared == list(then), name
    for name in TABLES_OF_RECORD:
        then = released[name]
        assert len(then), name
        pd.testing.assert_frame_equal(project.table(name)[list(then)], then, obj=name)


@pytest.mark.parametrize("study", ["longer", "decaying", "users-code"])
def test_a_sweep_goes_on_from_its_states_to_the_released_losses(expected, study):
    results = {run.identity: run.result for run in train(Path(f"{study}.yaml").read_text())}
    assert results.keys() == expected["continued"][study].keys()
    for identity, then in expected["continued"][study].items():
        assert results[identity]["start_tokens"] == then["start_tokens"] > 0
        assert results[identity]["loss"] == pytest.approx(then["loss"], abs=TOLERANCE)


@pytest.mark.parametrize("study", ["finetune", "sharded-lora"])
def test_a_fine_tune_goes_on_from_its_state_to_the_released_losses(expected, study):
    (run,) = train(Path(f"{study}.yaml").read_text())
    then = expected["continued"][study][run.identity]
    assert run.result["resumed_from"] == then["resumed_from"] == 2
    for key in ("losses", "grad_norms"):
        assert run.result[key] == pytest.approx(then[key], abs=TOLERANCE)


def test_adding_evaluations_scores_the_released_weights_and_trains_nothing(expected, tmp_path):
    study = json.loads(Path("finished.yaml").read_text())
    study = {key: study[key] for key in ("horizon", "finetune")} | evaluations()
    Path("finished.yaml").write_text(json.dumps(study))
    project = Project.create(tmp_path)
    assert project.run("results/figures/evaluations.pdf", *FINISHED) == []
    runs = {
        run["identity"]
        for key in study.keys() - {"evaluations"}
        for run in expected["plan"][key]["list"]
    }
    assert set(project.table("evaluations")["identity"]) == runs
    assert project.output.count(": score ") == 2, "a job for each section"
    project.run("-n", "results/figures/evaluations.pdf", *FINISHED)
    assert "Nothing to be done" in project.output


@pytest.fixture
def later(tmp_path):
    """The project of commit 9574aa8: mixes, pruning, evaluations, and a LoRA sweep."""
    return unpacked("9574aa8", tmp_path)


def test_a_later_release_opens_whole_and_loses_nothing_to_a_first_gc(later):
    before = stored_files()
    assert as_json("verify", "--configfile", "mixes.yaml")["entries"] > 50
    for name, then in later["plans"].items():
        study = ("--configfile", f"{name}.yaml")
        found = as_json(
            "gc", "--delete", *study, "--config", "keep={weights: winners, states: none}"
        )
        assert found["items"] == [] and found["bytes_of_earlier"] > 0
        planned = make_plan(*read_study([Path(f"{name}.yaml")], {}))
        assert planned.is_finished and not planned.to_prepare
        for section, cost in then.items():
            runs = planned.sections[section].runs
            assert sorted(run.identity for run in runs) == sorted(
                r["identity"] for r in cost["list"]
            )
    assert stored_files().items() >= before.items()
    (run,) = train(Path("unfinished.yaml").read_text())
    then = later["continued"][run.identity]
    assert run.result["start_tokens"] == then["start_tokens"] > 0
    assert run.result["loss"] == pytest.approx(then["loss"], abs=TOLERANCE)


def test_a_later_releases_results_are_made_again_in_place_with_no_training(later, tmp_path):
    project = Project.create(tmp_path)
    names = ("horizon_runs", "finetune", "evaluations")
    then = {name: pd.read_csv(f"mixes/tables/{name}.csv") for name in names}
    assert project.run("mixes/summary.md", "--configfile", "mixes.yaml") == []
    assert ": score " not in project.output
    for name, table in then.items():
        now = pd.read_csv(f"mixes/tables/{name}.csv")
        pd.testing.assert_frame_equal(now[list(table)], table, obj=name)


def test_forget_finds_what_a_later_release_made_from_a_winner(later):
    (tuned,) = later["plans"]["mixes"]["finetune"]["list"]
    study = ("--configfile", "mixes.yaml")
    winner = as_json("show", tuned["identity"], *study)["recipe"]["model"]["run"]
    scored = len(list(Path("results/store/evaluations").iterdir()))
    assert as_json("forget", winner, *study)["forgotten"] == [winner, tuned["identity"]]
    assert len(list(Path("results/store/evaluations").iterdir())) == scored - 3, "and its base's"
