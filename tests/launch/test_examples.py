"""The shipped examples, through Snakemake. Those with a real model need the Hub."""

import shutil

import pytest

from tests.inputs.test_hub import SMOL, need
from tests.support.project import Project
from tests.support.studies import OUTSIDE


def run(tmp_path, name, *changes):
    project = Project.create(tmp_path / "project")
    project.run(
        "--configfile", f"config/examples/{name}.yaml", *(["--config", *changes] * bool(changes))
    )
    return project


def outside(name):
    if not (OUTSIDE / name).exists():
        pytest.skip("the outside data is absent")
    need(SMOL)
    return OUTSIDE / name


def test_the_whole_matrix_agrees_in_less_memory(tmp_path):
    pairs = run(tmp_path, "variants-cpu").table("variants").set_index("variant")
    finished = pairs.drop(["peft-4096", "peft-8192"])
    assert (len(pairs), set(finished["verdict"])) == (17, {"agrees"})
    assert (finished["peak_ratio"] < 1).all()


@pytest.mark.long
def test_smollm2_learns_alike_in_both_arms(tmp_path):
    data = f"{{files: {outside('instruct/seed_tasks.jsonl')}, max_rows: 16}}"
    project = run(tmp_path, "smollm2", f"variants={{base: {{data: {data}}}}}")
    pairs, steps = project.table("variants"), project.table("variants_steps")
    assert set(pairs["verdict"]) == {"agrees"}
    assert (pairs["peak_ratio"] < 1).all()
    for _, losses in steps.groupby(["variant", "arm"])["loss"]:
        assert losses.tail(4).mean() < 0.8 * losses.head(4).mean()


@pytest.mark.long
def test_a_grpo_pair_runs_on_smollm2_and_gsm8k(tmp_path):
    task = f"{{files: {outside('gsm8k/train_2000.jsonl')}}}"
    (pair,) = (
        run(tmp_path, "grpo-smollm2", f"oom={{base: {{task: {task}}}}}")
        .table("oom_pairs")
        .itertuples()
    )
    assert pair.release_success


def test_the_searches_print_the_fastest_safe_settings(tmp_path):
    project = run(tmp_path, "oom-searches")
    (best,) = project.table("oom_search").query("fastest_safe")["settings"]
    assert f"the fastest safe settings are {best}" in project.output


@pytest.mark.parametrize(("name", "lines"), [("muon", 2), ("hf-trainer", 1)])
def test_an_example_with_own_code_chains_and_learns(tmp_path, name, lines):
    project = run(tmp_path, name)
    assert (
        project.call(
            "trunkline", "check", "--configfile", f"config/examples/{name}.yaml"
        ).returncode
        == 0
    )
    runs, best = project.table("horizon_runs"), project.table("horizon_best")
    assert list(runs["start_tokens"] > 0) == list(runs["horizon"] > 2)
    assert (best["loss_mean"].diff() < 0).sum() == 3 * lines


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("conda"), reason="conda is not installed")
def test_the_tiny_study_runs_in_its_conda_environment(tmp_path):
    project = Project.create(tmp_path / "project")
    assert len(project.run("--sdm", "conda", "--configfile", "config/tiny.yaml")) == 12
