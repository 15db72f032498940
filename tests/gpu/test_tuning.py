"""What a job on a GPU chooses for itself, and whether the plan knows its memory."""

import json
import random
from pathlib import Path

import pytest
import torch

from tests.gpu.conftest import HAS_GPU, needs_a_gpu
from tests.support.checkpoints import checkpoint
from tests.support.studies import (
    TEXTS,
    finetune,
    from_folder,
    horizon,
    identities,
    job_file,
    plan,
    prepared,
    train,
    variants,
)
from trunkline.base.errors import InputError
from trunkline.plan import tuning
from trunkline.plan.allocation import section_cost
from trunkline.spec.load import overlay
from trunkline.train.models import lora
from trunkline.train.ranks import Ranks
from trunkline.trial.finetune_arm import open_run
from trunkline.worker import scoring
from trunkline.worker.runner import run_job

CUDA, GIB = torch.device("cuda", 0), 2**30
# On a real card, so large that cuBLAS's own memory does not count.
SCALE = 8 if HAS_GPU else 1
MODEL = {
    "layers": 2,
    "width": 32 * SCALE,
    "heads": 2,
    "ffn_width": 88 * SCALE,
    "context": 32 * SCALE,
}
SWEEP = {"model": MODEL, "batch_size": 16 * SCALE, "evaluation_tokens": 300}
SWEEP |= {"schedule": {"warmup_steps": 1}, "data": {"allow_repeats": True}}
PUBLISHED = {"layers": 8, "width": 320, "heads": 5, "ffn_width": 896, "context": 1024}


def sweep(**changes):
    keys = overlay(SWEEP, changes)
    return horizon(**keys, horizons={"tokens": 3 * keys["batch_size"] * keys["model"]["context"]})


def full_rows(**changes):
    """A fine-tune of a bf16 checkpoint, on rows that all have the full length."""
    draw = random.Random(0)
    rows = ({"text": " ".join(draw.choices(TEXTS, k=3 * SCALE))} for _ in range(8))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sizes = {"hidden_size": 64 * SCALE, "intermediate_size": 176 * SCALE, "head_dim": 16 * SCALE}
    folder = checkpoint("base", dtype=torch.bfloat16, **sizes)
    own = {"data": {"files": "rows.jsonl"}, "steps": 2, "max_length": 64 * SCALE, "packing": True}
    own |= {"batch_size": 4 * SCALE, "precision": "bf16"}
    return finetune(**from_folder(folder, **own | changes))


def peak_of(study, monkeypatch, **overrides):
    """The most that training a study takes of the card, with its records."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "reset_peak_memory_stats", lambda *_: None)
        records = train(study, device="cuda", **overrides)
    return torch.cuda.max_memory_allocated() - before, records


@pytest.fixture
def cap(card):
    """Sets a limit on the card's memory that a job cannot see in advance."""

    def set_cap(size):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)

    yield set_cap
    torch.cuda.set_per_process_memory_fraction(1.0)


def job_of(study):
    return plan(study, device="cuda").runs[0].job


def published(**changes):
    keys = {
        "model": PUBLISHED,
        "data": {"allow_repeats": True},
        "batch_size": 128,
        "horizons": [20],
    }
    return horizon(**keys | {"precision": "bf16", "tokenizer": {"vocab_size": 32_000}} | changes)


@pytest.mark.parametrize("method", ["sync", "awc2"])
def test_under_a_cap_a_sweep_halves_its_micro_batch_and_keeps_its_loss(cap, monkeypatch, method):
    study = sweep(methods=method)
    peak, (whole,) = peak_of(study, monkeypatch, store="whole")
    (named,) = train(sweep(methods=method, micro_batch=4), device="cuda", store="named")
    cap(0.45 * peak)
    (halved,) = train(study, device="cuda")
    assert halved.result["used"]["micro_batch"] <= 4 * SCALE < whole.result["used"]["micro_batch"]
    assert halved.identity == whole.identity
    assert halved.recipe["micro_batch"] == SWEEP["batch_size"]
    assert halved.result["loss"] == pytest.approx(named.result["loss"], abs=2e-5)
    with pytest.raises(InputError, match=r"micro_batch of \d+ does not fit .* Lower it"):
        train(sweep(methods=method, micro_batch=16 * SCALE), device="cuda", store="refused")


def test_a_model_that_never_fits_is_refused_after_the_last_halving(cap):
    study = sweep()
    prepared(study, device="cuda")
    cap(400_000)
    with pytest.raises(InputError, match=r"micro_batch of 1 does not fit .* larger card"):
        train(study, device="cuda")


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_under_a_cap_a_fine_tune_splits_its_batch_and_keeps_its_losses(cap, monkeypatch, lora):
    study = full_rows(lora=lora, precision="fp32", batch_size=7 * SCALE)
    peak, (whole,) = peak_of(study, monkeypatch, store="whole")
    cap(0.7 * peak)
    (split,) = train(study, device="cuda")
    assert split.result["used"]["micro_batch"] < whole.result["used"]["micro_batch"] == 7 * SCALE
    assert split.identity == whole.identity
    assert split.result["losses"] == pytest.approx(whole.result["losses"], abs=1e-4)


def test_what_a_job_may_choose_changes_no_identity():
    usual = published(micro_batch=128, loss_chunk=1024, compile=False)
    assert identities(published(), device="cuda") == identities(usual, device="cuda")
    assert job_of(usual).choices == []
    assert job_of(published()).choices == ["micro_batch", "loss_chunk", "compile"]


def test_the_published_model_gets_the_published_chunk_and_as_many_rows_as_fit():
    job = job_of(published())
    assert tuning.sweep_tuning(job, 79 * GIB) == (128, 8192, True)
    assert tuning.sweep_tuning(job, 23 * GIB) == (64, 8192, True)
    assert tuning.sweep_tuning(job, 79 * GIB, can_compile=False) == (128, 8192, False)


def test_nothing_is_chosen_where_it_could_change_more_than_rounding():
    Path("lab.py").write_text("def model(vocab_size): ...\ndef sgd(model, lr): ...")
    own = {"function": "lab:model", "parameters": 10**7, "context": 1024}
    assert job_of(published(deterministic=True)).choices == []
    assert job_of(published(model=own)).choices == []
    assert len(job_of(published(optimizer={"function": "lab:sgd"})).choices) == 3
    assert plan(published()).runs[0].job.choices == []
    assert "compile" not in job_of(sweep()).choices
    assert job_of(published(grid={"loss_chunk": [64, 128]})).choices == ["micro_batch", "compile"]
    assert not hasattr(job_of(variants()), "choices")
    assert job_of(finetune()).choices == ["micro_batch"]
    assert job_of(finetune(mean_over="micro_batches")).choices == []
    for kind, settings in (("llama", {"attention_dropout": 0.1}), ("mixtral", {})):
        assert job_of(finetune(**from_folder(checkpoint(kind, kind, **settings)))).choices == []


@needs_a_gpu
def test_a_long_run_is_compiled_unasked(card, monkeypatch):
    monkeypatch.setattr(tuning, "FLOPS_WORTH_COMPILING", 0)
    (record,) = train(sweep(precision="bf16"), device="cuda")
    assert (record.result["used"]["compile"], record.result["loss_kernel"]) == (True, "triton")
    assert "compile" not in record.recipe


@pytest.mark.parametrize(
    ("section", "changes"),
    [
        ("horizon", {}),
        ("horizon", {"precision": "bf16", "micro_batch": 2 * SCALE}),
        ("horizon", {"precision": "bf16", "loss": "nll", "methods": "awc2"}),
        ("finetune", {}),
        ("finetune", {"gradient_checkpointing": False, "precision": "fp32"}),
        ("finetune", {"lora": {}}),
        ("finetune", {"lora": {}, "loss": "chunked_nll", "gradient_checkpointing": False}),
    ],
    ids=str,
)
def test_the_plans_memory_is_within_a_quarter_of_the_cards_peak(
    card, monkeypatch, section, changes
):
    study = (sweep if section == "horizon" else full_rows)(**changes)
    planned = plan(study, device="cuda")
    (line,) = section_cost(planned.store, planned.sections[section])["lines"]
    peak, _ = peak_of(study, monkeypatch)
    assert line["gpu_memory_bytes"] == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize(
    ("kind", "dtype", "targets"),
    [
        ("llama", torch.bfloat16, ["q_proj", "down_proj"]),
        ("llama", torch.float32, ["q_proj"]),
        ("llama", torch.float16, ["q_proj"]),
        ("gemma3_text", torch.bfloat16, ["q_proj"]),
        ("mixtral", torch.bfloat16, ["q_proj"]),
        ("gpt2", torch.bfloat16, ["c_attn"]),
    ],
    ids=str,
)
def test_a_frozen_base_in_bf16_gives_the_bits_of_one_in_fp32(
    card, monkeypatch, kind, dtype, targets
):
    keys = {"precision": "bf16", "lora": {"targets": targets}, "steps": 2, "deterministic": True}
    study = finetune(**from_folder(checkpoint("base", kind, dtype), **keys, max_length=32))
    # The pretended card cannot multiply for experts.
    device = torch.device("cpu") if kind == "mixtral" and not HAS_GPU else CUDA
    job = prepared(study, device=device.type).runs[0].job

    def trained():
        run = open_run(job, job.recipe, device, Ranks())
        trainer = run.new_trainer(2)
        losses = [step.loss for step in run.steps(trainer)]
        weights = [weight.cpu() for weight in trainer.weights.values()]
        return losses, weights, [w for w in trainer.model.parameters() if not w.requires_grad]

    losses, adapters, base = trained()
    monkeypatch.setattr(lora, "narrowed", lambda *_: set())
    wide_losses, wide_adapters, wide_base = trained()
    assert losses == wide_losses
    assert all(map(torch.equal, adapters, wide_adapters))
    assert {weight.dtype for weight in wide_base} == {torch.float32}
    if dtype == torch.bfloat16:
        assert {weight.dtype for weight in base} == {torch.bfloat16}
    assert sum(w.nbytes for w in base) < 0.9 * sum(w.nbytes for w in wide_base)


def test_a_job_leaves_the_card_empty_for_the_child_that_scores(card, monkeypatch):
    Path("lab.py").write_text("def probe(model, tokenizer): return 1.0")
    study = sweep() | {"evaluations": {"probe": {"function": "lab:probe", "try_first": False}}}
    held, before = [], torch.cuda.memory_reserved()
    monkeypatch.setattr(scoring, "supervise", lambda *_: held.append(torch.cuda.memory_reserved()))
    for job in prepared(study, device="cuda").runs[0].jobs:
        run_job(job_file(job))
    # cuBLAS keeps its workspace.
    assert held == [pytest.approx(before, abs=2**27 if HAS_GPU else 0)]
