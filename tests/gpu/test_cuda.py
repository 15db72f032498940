"""Studies under `device: cuda`. Like all of this folder, these need no Snakemake and no pandas."""

from pathlib import Path

import pytest
import torch

from tests.gpu.conftest import HAS_GPU, needs_a_gpu, needs_two_gpus
from tests.support.studies import finetune, horizon, job_file, oom, prepared, train, variants
from trunkline.base import deadline
from trunkline.base.errors import OutOfTimeError
from trunkline.store.rates import known_rate
from trunkline.studies.variants.tables import compare
from trunkline.worker.runner import run_job

KERNEL = "triton" if HAS_GPU else "plain"
SHORT = {"horizons": [0.2, 0.3], "evaluation_tokens": 300}
USER_CODE = """
import torch

def model(vocab_size):
    layers = torch.nn.Embedding(vocab_size, 4), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, vocab_size))

def optimizer(model, lr):
    return torch.optim.RMSprop(model.parameters(), lr, foreach=False)
"""


@pytest.mark.parametrize("method", ["sync", "awc4"])
def test_a_chain_gives_the_losses_of_a_cpu(card, method):
    study = horizon(methods=method, **SHORT)
    on_card, on_cpu = train(study, device="cuda"), train(study)
    assert on_card[1].result["start_tokens"] > 0
    assert on_card[1].result["loss_kernel"] == KERNEL
    assert on_cpu[1].result["loss_kernel"] == "plain"
    for ours, expected in zip(on_card, on_cpu, strict=True):
        assert ours.result["loss"] == pytest.approx(expected.result["loss"], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "bf16"},
        {"precision": "bf16", "methods": "awc2", "loss_chunk": 16},
        pytest.param({"precision": "bf16", "compile": True}, marks=needs_a_gpu),
        pytest.param({"precision": "bf16", "methods": "awc4", "compile": True}, marks=needs_a_gpu),
    ],
    ids=["fp32", "bf16", "workers in turn", "compiled", "compiled workers"],
)
def test_a_deterministic_chain_equals_the_run_from_scratch(card, settings):
    settings = settings | SHORT | {"deterministic": True}
    _, chained = train(horizon(**settings), device="cuda")
    (alone,) = train(horizon(**settings | {"horizons": [0.3]}), device="cuda", store="other")
    assert chained.result["start_tokens"] > alone.result["start_tokens"] == 0
    assert chained.result["loss"] == alone.result["loss"]


@needs_a_gpu
@pytest.mark.parametrize("method", ["sync", "awc2"])
def test_a_compiled_run_matches_the_eager_one(card, method):
    studies = (horizon(methods=method, compile=choice, **SHORT) for choice in (True, False))
    compiled, eager = (train(study, device="cuda")[1] for study in studies)
    assert compiled.result["loss"] == pytest.approx(eager.result["loss"], abs=1e-4)


def test_a_users_model_and_optimizer_chain(card):
    Path("lab.py").write_text(USER_CODE)
    model = {"function": "lab:model", "parameters": 2700}
    settings = SHORT | {"model": model, "optimizer": {"function": "lab:optimizer"}}
    settings["deterministic"] = True
    _, chained = train(horizon(**settings), device="cuda")
    (alone,) = train(horizon(**settings | {"horizons": [0.3]}), device="cuda", store="other")
    assert chained.result["start_tokens"] > 0
    assert chained.result["loss"] == alone.result["loss"]


def test_a_pilot_passes_and_measures(card, monkeypatch):
    monkeypatch.setattr("trunkline.train.pilot.TIMED_STEPS", 3)
    planned = prepared(horizon(deterministic=True, precision="bf16"), device="cuda")
    job = planned.runs[0].job.as_pilot()
    run_job(job_file(job))
    assert known_rate(planned.store, job.rate_key)["tokens_per_second"] > 0


@needs_two_gpus
def test_two_gpus_match_one():
    one, two = (train(horizon(horizons=[0.5], ranks=n), device="cuda")[0] for n in (1, 2))
    assert two.result["loss"] == pytest.approx(one.result["loss"], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp32", "packing": True},
        {"precision": "bf16", "packing": True},
        {"precision": "bf16", "lora": {}, "attention": "flash"},
    ],
    ids=["fp32", "bf16", "lora and flash"],
)
def test_the_losses_agree_and_the_power_is_logged(card, settings):
    (pair,) = train(variants(settings | {"steps": 2}), device="cuda")
    plain, chunked = pair.result["a"], pair.result["b"]
    assert compare(plain, chunked, {settings["precision"]})["verdict"] == "agrees"
    assert chunked["loss_kernel"] == KERNEL
    assert min(plain["step_power_watts"]) > 0


def test_a_fine_tune_that_is_stopped_resumes_bit_for_bit(card, monkeypatch):
    study = finetune(steps=3, precision="bf16", lora={}, deterministic=True)
    (whole,) = train(study, device="cuda", store="other")
    job = job_file(prepared(study, device="cuda").runs[0].job)
    with monkeypatch.context() as patch, pytest.raises(OutOfTimeError, match="saved at step 1"):
        patch.setenv(deadline.VARIABLE, "0")
        run_job(job)
    (resumed,) = train(study, device="cuda")
    assert resumed.result["resumed_from"] == 1
    assert resumed.result["losses"] == whole.result["losses"]


def test_a_resident_pool_runs_a_capped_gpu_out_of_memory(card):
    model = {"layers": 4, "width": 256, "heads": 4, "ffn_width": 704}
    sizes = {"response_length": 128, "actor_micro_batch": 32, "cap_mib": 1024}
    if not HAS_GPU:
        model = {"layers": 2, "width": 64, "heads": 2, "ffn_width": 176}
        sizes = {"response_length": 8, "actor_micro_batch": 32, "cap_mib": 12, "steps": 1}
    (pair,) = train(oom({"model": model, "engine_fraction": 0.8, **sizes}), device="cuda")
    assert [pair.result[arm]["status"] for arm in "ab"] == ["completed", "actor_update_oom"]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_two_gpus)])
def test_offload_changes_no_reward_and_frees_the_card(card, ranks):
    layers, width, cap = (4, 512, 2048) if HAS_GPU else (1, 64, 16)
    model = {"architecture": "qwen2", "layers": layers, "width": width, "heads": 4}
    model["ffn_width"] = width * 11 // 4
    moved = {"release": {"param_offload": True, "optimizer_offload": True}}
    base = {"model": model, "ranks": ranks, "cap_mib": cap, "precision": "bf16", "arms": moved}
    (pair,) = train(oom(base | {"steps": 2, "prompts": 2}), device="cuda")
    release, resident = pair.result["a"], pair.result["b"]
    assert release["rewards"][0] == resident["rewards"][0]
    assert release["loss_kernel"] == KERNEL
    # The actor's weights, the reference's and both moments, of 4 bytes each.
    offloaded_mib = 16 * layers * 12.25 * width**2 / 2**20 / ranks
    assert release["peaks_mib"]["idle"] < resident["peaks_mib"]["idle"] - 0.9 * offloaded_mib


@needs_a_gpu
@pytest.mark.whole_card
def test_ballast_caps_an_outside_command():
    code = """
import time, torch
gib = 1 if "{release}" == "true" else 5
held = torch.ones(gib * 2**30, device="cuda", dtype=torch.uint8)
time.sleep(1)
"""
    base = {"command": ["{python}", "-c", code], "cap_mib": 4096}
    (pair,) = train({"oom": {"base": base}}, device="cuda")
    assert [pair.result[arm]["status"] for arm in "ab"] == ["completed", "initializing_oom"]
    assert 1024 < pair.result["a"]["peaks_mib"]["initializing"] < 2560
    assert torch.cuda.get_device_name() == pair.result["a"]["device_name"]
