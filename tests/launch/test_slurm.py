"""What the Slurm profile asks for, and what comes of it."""

import json
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.studies.horizon.test_mix_search import study as mix_study
from tests.support.corpora import evaluations
from tests.support.project import RUNS, Project
from tests.support.slurm import POLL_FAST, PROFILE, needs_slurm, slurm
from tests.support.starts import until
from tests.support.studies import (
    CHAT,
    ROOT,
    finetune,
    horizon,
    oom,
    outcome,
    tables,
    train,
    variants,
)

pytestmark = needs_slurm


def test_three_sections_finish_on_the_unedited_profile_with_the_local_losses(site):
    study = horizon(threads=2) | variants() | oom()
    site.configure(study)
    site.start()
    local = train(study)
    site.finish()
    for record in local[:2]:
        assert outcome(site.store.read(record.identity), site.store.root) == outcome(record)
    for record, key in zip(local[2:], ("losses", "weights_sha256"), strict=True):
        stored = site.store.read(record.identity)
        assert [stored.result[arm][key] for arm in "ab"] == [
            record.result[arm][key] for arm in "ab"
        ]
        assert stored.provenance["job_id"]
    assert (site.root / "results/figures/oom.pdf").exists()

    assert [len(site.jobs(stage)) for stage in ("prepare", "pilot", "train", "")] == [2, 1, 4, 7]
    assert sorted(job["NumCPUs"] for job in site.jobs("train")) == ["1", "1", "2", "2"]
    asked = dict(
        re.findall(r"Job (\d+) has been submitted with SLURM jobid (\d+)", site.log.read_text())
    )
    assert set(asked.values()) == {job["JobId"] for job in site.jobs()}
    for job in site.jobs():
        assert (job["JobState"], job["Partition"]) == ("COMPLETED", "cpu")
        assert "TresPerJob" not in job
        assert 1000 <= int(job["MinMemoryNode"].removesuffix("M")) <= 2500


def test_a_pruned_sweep_goes_through_its_stages_as_it_does_here(site):
    study = horizon(grid={"lr": [0.01, 1e12]}, prune="lr_ceiling")
    site.configure(study, runs_per_job=2, pilot=False)
    site.start(RUNS)
    local = sorted(map(outcome, train(study)))
    site.finish()
    assert site.outcomes() == local
    assert (len(site.table("horizon_runs")), len(site.jobs("train"))) == (3, 2)


def test_a_pruned_finetune_waits_for_a_sweeps_winner_and_ends_as_it_does_here(site):
    data = {"files": str(CHAT), "max_rows": 8, "validation_fraction": 0.25}
    keys = {"data": data, "tokenizer": None, "validations": 2, "prune": "race"}
    study = horizon(horizons=[1], model={"context": 96}, batch_size=1) | finetune(**keys)
    study["finetune"]["model"] = {"winner": "sync"}
    site.configure(study, pilot=False)
    site.start("results/tables/finetune.csv")
    local = tables(study, "finetune")["finetune"]
    site.finish()
    found = site.table("finetune")
    assert list(found["identity"]) == list(local["identity"])
    assert list(found["val_loss"]) == pytest.approx(list(local["val_loss"]), abs=1e-6)
    assert len(site.jobs("train")) == 3


def test_evaluations_are_checked_scored_with_training_and_choose_the_next_stage(site):
    changes = {"grid": {"lr": [0.0001, 0.03]}, "horizons": {"tokens": [1280, 2560]}}
    train(
        horizon(**changes | {"horizons": {"tokens": 1280}, "grid": {"lr": 0.03}}),
        store=str(site.root / "results/store"),
    )
    named = {
        name: {**e, "files": str(Path(e["files"]).absolute())}
        for name, e in evaluations()["evaluations"].items()
    }
    study = horizon(**changes, prune="lr_ceiling", choose_by="sums") | {"evaluations": named}
    site.configure(study, pilot=False)
    site.start("results/tables/evaluations.csv")
    local = tables(study, "evaluations")["evaluations"]
    site.finish()
    assert list(site.table("evaluations")["value"]) == pytest.approx(list(local["value"]), abs=1e-9)
    assert [len(site.jobs(stage)) for stage in ("prepare", "score", "train")] == [3, 1, 2]


def test_a_search_for_a_mix_goes_through_its_rounds_as_it_does_here(site):
    study = mix_study({"search": {"runs": 5}}, horizons={"tokens": [1280]}, winner_seeds=[2])
    for corpus in study["horizon"]["corpora"].values():
        corpus["files"] = str(Path(corpus["files"]).absolute())
    site.configure(study, pilot=False, runs_per_job=8)
    site.start(RUNS)
    local = tables(study, "horizon")["horizon_runs"]
    site.finish()
    assert list(site.table("horizon_runs")["identity"]) == list(local["identity"])


@pytest.mark.long
def test_the_pipeline_learns_in_each_stage_and_a_change_trains_only_what_follows(site, tmp_path):
    study = yaml.safe_load((ROOT / "config/examples/pipeline.yaml").read_text())
    site.configure(study)
    site.start()
    site.finish()
    scores = site.table("stages").query("evaluation == 'test'")
    assert list(scores["stage"]) == ["horizon", "finetune", "dpo", "grpo"]
    assert (scores["mean"].diff()[1:] > 0.05).all()
    assert all(site.store.read(key).provenance["job_id"] for key in site.store.identities())

    # A tiny beta loses, and with the first left out, the winner is another.
    dpo = study["stages"]["dpo"]["finetune"]
    for betas, stages in (([0.1, 5, 1e-9], ["dpo"]), ([0.3, 1e-9], ["dpo", "grpo"])):
        dpo["grid"]["beta"] = betas
        site.set_study(study)
        assert [label.split()[0] for label in site.run()] == sorted(3 * stages)
    study["evaluations"]["few"] = study["evaluations"]["test"] | {"limit": 50}
    site.set_study(study)
    assert site.run() == []
    assert site.call("trunkline", "bundle", "b.zip").returncode == 0
    zipfile.ZipFile(site.root / "b.zip").extractall(tmp_path / "elsewhere")
    redrawn = Project(tmp_path / "elsewhere")
    assert redrawn.run() == []
    assert redrawn.table("stages").equals(site.table("stages"))


def test_ranks_on_two_nodes_under_a_head_job_equal_ranks_on_this_machine(site):
    study = horizon(ranks=2)
    site.configure(study, gpus_per_node=1, runs_per_job=2, max_memory_mb=1100)
    submit = ["sbatch", "--parsable", "profiles/slurm/head.sbatch", RUNS, *POLL_FAST]
    head = subprocess.run(submit, cwd=site.root, capture_output=True, text=True).stdout.strip()
    local = sorted(map(outcome, train(study)))
    until(lambda: not slurm("squeue", "--noheader", "--jobs", head))
    assert (site.root / RUNS).exists(), (site.root / f"trunkline-head-{head}.log").read_text()
    assert site.outcomes() == local
    (job,) = site.jobs("train")
    assert (job["NumNodes"], job["NodeList"], job["MinMemoryNode"]) == ("2", "n[1-2]", "1100M")


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this test needs the GPUs to be fake")
@pytest.mark.parametrize(
    ("settings", "stage", "field"),
    [
        ({}, "pilot", "TresPerJob"),
        ({"gpu_flag": "gres", "pilot": False}, "train", "TresPerNode"),
    ],
    ids=["gpus", "gres"],
)
def test_only_training_asks_for_gpus_and_a_fault_costs_one_job(site, settings, stage, field):
    study = horizon(ranks=2, threads=3, seeds=[1, 2, 3] if stage == "pilot" else [1])
    site.configure(study | {"device": "cuda"}, gpu_partition="gpu", gpu_type="fake", **settings)
    assert 'the study asks for "device: cuda"' in site.refusal(*PROFILE)
    prepare, job = site.jobs()
    assert prepare["Partition"] == "cpu"
    assert not {"TresPerJob", "TresPerNode"} & set(prepare)
    assert job["Comment"].endswith(stage)
    assert (job["Partition"], job["NumCPUs"]) == ("gpu", "6")
    assert job[field].endswith("gpu:fake:2")

    done = site.call("trunkline", "status", "--json")
    (failed,) = (
        job for job in json.loads(done.stdout)["horizon"]["jobs"] if job["state"] == "failed"
    )
    assert (done.returncode, failed["job_id"], failed["attempts"]) == (1, job["JobId"], 1)
    assert failed["cause"] in Path(failed["log"]).read_text()


def test_arms_whose_ranks_are_on_two_nodes_train_as_they_do_here(site):
    sharded = {"ranks": 2, "model": {"architecture": "llama"}, "lora": {}}
    study = variants({"ranks": 2, "parallel": "fsdp2"}) | oom(sharded)
    site.configure(study, gpus_per_node=1)
    site.start()
    local = train(study)
    site.finish()
    for record, key in zip(local, ("losses", "weights_sha256"), strict=True):
        stored = site.store.read(record.identity).result
        assert [stored[arm][key] for arm in "ab"] == [record.result[arm][key] for arm in "ab"]
    assert [job["NumNodes"] for job in site.jobs("train")] == ["2", "2"]
