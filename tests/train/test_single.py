"""A fine-tune without a partner: faults, its export, and what it logs."""

import json
import sqlite3
from pathlib import Path

import peft
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.inputs.test_hub import GPT2, need
from tests.support.checkpoints import checkpoint
from tests.support.project import Project
from tests.support.studies import (
    CHAT,
    ROOT,
    command,
    finetune,
    from_folder,
    job_file,
    opened,
    plan,
    prepared,
    train,
)
from trunkline.store.states import saved_states
from trunkline.store.steplog import best_validation
from trunkline.store.verify import check_store
from trunkline.studies.garbage import find_garbage, root_of
from trunkline.train.export import export_run
from trunkline.worker.runner import run_job


def test_two_ranks_survive_a_dead_rank_and_a_damaged_shard_bit_for_bit(gate, capfd):
    # With dropout, so that the random numbers have to be resumed too.
    model = checkpoint("model", "gpt2", resid_pdrop=0.1, attn_pdrop=0.1)
    study = finetune(**from_folder(model, ranks=2, parallel="fsdp2", steps=12, loss="chunked_nll"))
    planned = prepared(study | {"checkpoint_seconds": 0})
    store, job = planned.store, planned.runs[0].job
    running = gate.run_to(5, command("run", job_file(job)), ranks=2)
    ranks = psutil.Process(running.pid).children()
    ranks[1].kill()
    gate.open_at(5)
    assert "rank 1 was killed by signal 9" in running.communicate(timeout=60)[0]
    assert (running.returncode, store.identities()) == (3, [])
    assert not any(rank.is_running() for rank in ranks)

    *_, fallback, latest = saved_states(store, job.identity)
    shards = sorted(latest.path.glob("shard-*"))
    assert [path.name for path in shards] == ["shard-0-0.safetensors", "shard-1-0.safetensors"]
    again = plan(study)
    assert again.runs[0].tokens_to_train == (12 - latest.step) * 2 * 4 * 96
    assert not list(find_garbage(again.store, [root_of(again)]))
    shards[1].write_bytes(shards[1].read_bytes()[:-4])
    run_job(job_file(job))
    assert "shard-1-0.safetensors is damaged" in capfd.readouterr().err

    resumed, (whole,) = store.read(job.identity), train(study, store="other")
    assert (resumed.result["resumed_from"], whole.result["resumed_from"]) == (fallback.step, None)
    for key in ("losses", "grad_norms", "token_accuracies"):
        assert resumed.result[key] == whole.result[key]
    files = (path.glob("weights/*/*.safetensors") for path in (store.root, Path("other")))
    ours, theirs = ([file.read_bytes() for file in found] for found in files)
    assert ours == theirs != []
    assert not saved_states(store, job.identity)
    assert {problem for _, problem in check_store(store)} == {None}


@pytest.mark.parametrize("killed_at", [10, 16], ids=["in its second epoch", "after its best step"])
def test_a_killed_run_keeps_its_best_step_and_ends_with_the_same_bits(gate, killed_at):
    data = {"files": str(CHAT), "max_rows": 8, "validation_fraction": 0.25}
    keys = {"epochs": 3, "steps": None, "batch_size": 1, "optimizer": {"lr": 0.3}, "data": data}
    keys |= {"schedule": {"kind": "constant", "warmup_steps": 2}, "validations": 9, "lora": {}}
    study = finetune(**from_folder(checkpoint("model", "qwen3", attention_dropout=0.1), **keys))
    planned = prepared(study | {"checkpoint_seconds": 0})
    job = planned.runs[0].job
    running = gate.run_to(killed_at, command("run", job_file(job)))
    psutil.Process(running.pid).children()[0].kill()
    gate.open_at(killed_at)
    running.communicate(timeout=60)
    run_job(job_file(job))
    resumed, (whole,) = planned.store.read(job.identity), train(study, store="other")
    assert resumed.result["resumed_from"] == killed_at
    assert 10 < best_validation(whole.result["validation"]).step < 16
    for key in ("losses", "validation"):
        assert resumed.result[key] == whole.result[key]
    (ours,), (theirs,) = (
        Path(s).glob("weights/*/*/*.safetensors") for s in ("results/store", "other")
    )
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_lora_run_of_distilgpt2_adds_under_5_mb_to_the_store():
    need(GPT2)
    keys = {"lora": {"rank": 4, "targets": "c_attn"}, "steps": 1, "batch_size": 1}
    train(finetune(model={"hub": GPT2}, tokenizer=None, **keys))
    assert sum(path.stat().st_size for path in Path("results/store").rglob("*")) < 5e6


def test_an_export_with_lora_merged_equals_the_trained_model_and_pefts_reading_of_it():
    model = checkpoint("model", "qwen3", torch.bfloat16)
    settings = from_folder(model, lora={}, steps=3)
    (record,) = train(finetune(**settings, parallel="fsdp2"))
    export_run(plan(finetune(**settings)).store, record, Path("out"))
    run = opened(finetune(**settings))
    list(run.steps(trainer := run.new_trainer(3)))
    tokens = torch.tensor(
        [AutoTokenizer.from_pretrained("out").encode("The weaver weighed 2 nets")]
    )
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    before, trained = base(tokens).logits, trainer.model(tokens).logits
    assert (before - trained).abs().max() > 0.01
    adapted = peft.PeftModel.from_pretrained(base, "out/adapter")
    for loaded in (AutoModelForCausalLM.from_pretrained("out"), adapted):
        torch.testing.assert_close(loaded(tokens).logits, trained, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained("out").chat_template


def test_through_snakemake_it_ends_in_train_stats_an_export_and_trackio(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path / "trackio"))
    project = Project.create(tmp_path / "project")
    project.set_study(finetune(steps=12) | {"trackio": "tests"})
    assert project.run() == ["llama with random weights seed=42"]
    stats = json.loads((project.root / "results/finetune/train_stats.json").read_text())
    assert list(stats) == list(
        json.loads((ROOT / "resources/published/train_stats.json").read_text())
    )
    steps = project.table("finetune_steps")
    assert stats["loss_curve"] == pytest.approx(list(steps["loss"]))
    assert stats["n_tokens"] == pytest.approx(stats["tokens_per_second"] * stats["train_seconds"])
    assert (stats["n_rows"], stats["steps"]) == (48, 12)
    assert "which is 1.00 passes" in (project.root / "results/summary.md").read_text()
    assert (project.root / "results/figures/finetune.pdf").exists()

    with sqlite3.connect(tmp_path / "trackio" / "tests.db") as logged:
        sent = logged.execute("select step, metrics from metrics order by step").fetchall()
    assert [(step, json.loads(values)["loss"]) for step, values in sent] == list(
        enumerate(stats["loss_curve"], 1)
    )

    (identity,) = project.table("finetune")["identity"]
    assert project.call("trunkline", "export", identity[:8], "out").returncode == 0
    assert json.loads((project.root / "out/train_stats.json").read_text()) == stats
    model, report = AutoModelForCausalLM.from_pretrained(
        project.root / "out", output_loading_info=True
    )
    assert not any(report.values())
    assert (
        model.config.eos_token_id
        == AutoTokenizer.from_pretrained(project.root / "out").eos_token_id
    )
