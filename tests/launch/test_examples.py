"""The shipped examples, through Snakemake. Those with a real model need the Hub."""

import shutil

import pytest

from tests.inputs.test_hub import SMOL, need
from tests.support.project import Project
from tests.support.studies import OUTSIDE


def study_flags(name, changes):
    overrides = ["--config", *changes] if changes else []
    return ["--configfile", f"config/examples/{name}.yaml", *overrides]


def run(tmp_path, name, *changes):
    project = Project.create(tmp_path / "project")
    project.run(*study_flags(name, changes))
    return project


def outside(name):
    if not (OUTSIDE / name).exists():
        pytest.skip("the outside data is absent")
    need(SMOL)
    return OUTSIDE / name


@pytest.mark.long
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
def test_the_finetune_sweep_learns_on_held_out_rows_and_scores_its_base(tmp_path):
    need(SMOL)
    project = run(tmp_path, "finetune-sweep")
    best = project.table("finetune_best")
    assert list(best["configs"]) == [3, 3] and not best["at_grid_edge"].any()
    assert (best["val_loss"] < best["base_val_loss"]).all()
    lines = set(project.table("evaluations_best")["line"])
    assert lines == {"base", "finetune rank-4", "finetune rank-16"}


@pytest.mark.long
def test_a_grpo_pair_runs_on_smollm2_and_gsm8k(tmp_path):
    task = f"{{files: {outside('gsm8k/train_2000.jsonl')}}}"
    (pair,) = (
        run(tmp_path, "grpo-smollm2", f"oom={{base: {{task: {task}}}}}")
        .table("oom_pairs")
        .itertuples()
    )
    assert pair.release_success


FEWER_TRIALS = (
    "oom={pairs: false, boundary: {step_mib: 32, steps: 2, repeats: 1}, "
    "search: {steps: 3, settings: {actor_micro_batch: [8, 32], engine_fraction: 0.3}}}"
)
# One rate, and as many horizons, which are shorter.
SHORTER_RUNS = "horizon={grid: {lr: 0.02}, horizons: [0.5, 1, 1.5, 2], evaluation_tokens: 5k}"


def cut_and_whole(change):
    """An example as `make test` runs it, and as it is shipped, which takes minutes."""
    cases = [pytest.param([change], id="cut"), pytest.param([], id="whole", marks=pytest.mark.long)]
    return pytest.mark.parametrize("changes", cases)


@cut_and_whole(FEWER_TRIALS)
def test_the_searches_print_the_fastest_safe_settings(tmp_path, changes):
    project = run(tmp_path, "oom-searches", *changes)
    (best,) = project.table("oom_search").query("fastest_safe")["settings"]
    assert f"the fastest safe settings are {best}" in project.output


@cut_and_whole(SHORTER_RUNS)
@pytest.mark.parametrize(("name", "lines"), [("muon", 2), ("hf-trainer", 1)])
def test_an_example_with_own_code_chains_and_learns(tmp_path, name, lines, changes):
    project = run(tmp_path, name, *changes)
    assert project.call("trunkline", "check", *study_flags(name, changes)).returncode == 0
    runs, best = project.table("horizon_runs"), project.table("horizon_best")
    assert list(runs["start_tokens"] > 0) == list(runs["horizon"] > runs["horizon"].min())
    assert (best.groupby(best.index // 4)["loss_mean"].diff() < 0).sum() == 3 * lines


@pytest.mark.long
def test_in_the_data_ablation_each_corpus_wins_its_own_evaluation(tmp_path):
    gaps = run(tmp_path, "data-ablation").table("evaluations_gaps")
    last = gaps.query("metric == 'bits_per_byte' and horizon == 1_200_000 and a == 'sync, code'")
    last = last.set_index(["evaluation", "b"])
    assert last.loc["code", "sync, prose"]["gap_low"] > 0
    assert (last.loc["prose"]["gap_high"] < 0).all()


@pytest.mark.long
def test_each_optimizer_gets_a_gap_from_the_winner_seeds(tmp_path):
    gaps = run(tmp_path, "optimizers").table("horizon_comparison").query("a == 'sync, adamw'")
    assert (len(gaps), set(gaps["seeds"])) == (3 * 4, {3})


@pytest.mark.long
def test_each_architecture_gets_a_best_size_at_every_budget(tmp_path):
    minima = run(tmp_path, "architectures").table("horizon_isoflop")
    assert minima.groupby("architecture")["best_params"].count().tolist() == [3, 3]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("conda"), reason="conda is not installed")
def test_the_tiny_study_runs_in_its_conda_environment(tmp_path):
    project = Project.create(tmp_path / "project")
    assert len(project.run("--sdm", "conda", "--configfile", "config/tiny.yaml")) == 20
