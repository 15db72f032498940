"""Gradients from real ranks, against Transformers and peft in one plain process.

With two GPUs or more, the same cases also run on NCCL.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import checkpoint
from tests.support.studies import finetune, from_folder, prepared
from trunkline.base.steering import PINNED_ALLOCATOR
from trunkline.data.rows import ChatRows
from trunkline.spec.jobs import write_job
from trunkline.store.prepared import shard_path

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")

FSDP, PACKED = {"parallel": "fsdp2"}, {"packing": True, "max_length": 128}
EVERYTHING = FSDP | PACKED | {"ulysses": 2, "accumulation": 2}
MODELS = {
    "llama": {},
    "qwen2": {"kind": "qwen2"},
    "qwen3": {"kind": "qwen3", "dtype": torch.bfloat16, "tie_word_embeddings": False},
    "gpt2": {"kind": "gpt2"},
    "windowed": {"kind": "mistral", "sliding_window": 7},
    "large": {"dtype": torch.bfloat16, "num_hidden_layers": 16, "intermediate_size": 16384},
}
CASES = {
    "ddp": ("llama", {"accumulation": 2}),
    "fsdp2": ("llama", FSDP),
    "fsdp2-noreshard": ("llama", FSDP | {"reshard": False}),
    "fsdp2-untied-no-gc": ("llama", FSDP | {"untie_head": True, "gradient_checkpointing": False}),
    "ulysses": ("llama", {"ulysses": 2, "max_length": 94}),
    # Each rank has a slice of one short row, and half as many key heads as ranks.
    "ulysses-on-all": ("llama", {"ulysses": "all", "batch_size": 1, "max_length": 24}),
    "lora-ddp": ("llama", {"lora": {}}),
    "lora-fsdp2-packing-accumulation": ("llama", FSDP | PACKED | {"lora": {}, "accumulation": 2}),
    "llama-everything": ("llama", EVERYTHING | {"lora": {"rank": 3}, "attention": "math"}),
    "qwen2": ("qwen2", EVERYTHING),
    "qwen3": ("qwen3", EVERYTHING),
    "gpt2": ("gpt2", EVERYTHING),
    "gpt2-lora": ("gpt2", FSDP | {"lora": {"targets": ["c_attn", "c_proj"]}}),
    "sliding-window": ("windowed", PACKED | {"ulysses": 2}),
}
LOSSES = ("nll", "chunked_nll")
RUNS = {
    f"{name} {loss}": (model, change | {"loss": loss})
    for name, (model, change) in CASES.items()
    for loss in LOSSES
} | {
    "mean of means": ("llama", {"mean_over": "micro_batches", "accumulation": 2}),
    "bf16": ("llama", EVERYTHING | {"precision": "bf16", "loss": "chunked_nll"}),
    "sharded loading": ("large", FSDP | {"batch_size": 1, "max_length": 24}),
}
GPUS = torch.cuda.device_count()
SET_UPS = [
    ("cpu", 4),
    pytest.param(
        ("cuda", 4 if GPUS > 3 else 2),
        marks=[pytest.mark.skipif(GPUS < 2, reason="needs two GPUs"), pytest.mark.whole_card],
    ),
]


@pytest.fixture(scope="module", params=SET_UPS, ids=lambda set_up: set_up[0])
def taken(request, tmp_path_factory):
    """For each run, its job and what its ranks found."""
    (device, ranks), folder = request.param, tmp_path_factory.mktemp("ranks")
    jobs = {}
    with contextlib.chdir(folder):
        models = {name: checkpoint(name, **settings) for name, settings in MODELS.items()}
        for name, (model, change) in RUNS.items():
            change = change | ({"ulysses": ranks} if change.get("ulysses") == "all" else {})
            settings = {"batch_size": 2, "ranks": ranks, "optimizer": {"clip": 0.1}} | change
            settings["loss_chunk"] = 5
            study = finetune(**from_folder(models[model], **settings))
            jobs[name] = prepared(study, device=device).runs[0].job
            write_job(folder / f"{name}.job", jobs[name])
    script = [sys.executable, Path(__file__).with_name("on_ranks.py"), folder, str(ranks)]
    variables = os.environ | PINNED_ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo"}
    # Asking the driver itself whether there is a GPU would spoil CUDA for the forks.
    variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    subprocess.run(script, env=variables, check=True, timeout=900)
    return {name: (job, torch.load(folder / f"{name}.pt")) for name, job in jobs.items()}


def alone(job, adapters):
    """Each document by itself, with no padding, and with Transformers' own shift and loss."""
    recipe, (folder,) = job.recipe, job.folders.values()
    model = AutoModelForCausalLM.from_pretrained(folder.path, dtype=torch.float32)
    if recipe.untie_head:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    if lora := recipe.lora:
        settings = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": lora.targets}
        config = peft.LoraConfig(**settings, fan_in_fan_out=model.config.model_type == "gpt2")
        peft.set_peft_model_state_dict(peft.get_peft_model(model, config), adapters)
    data = shard_path(job.store / "data" / recipe.data.identity, 0)
    rows, documents = ChatRows(data, recipe.max_length, recipe.packing, recipe.seed), []
    for span in (span for at in range(recipe.step_rows) for span in rows._row_at(at)):
        tokens = torch.from_numpy(rows.tokens[span].astype(np.int64))[None]
        documents.append((tokens, tokens.where(torch.tensor(rows.mask[span]), -100)))
    count = sum(int((labels[:, 1:] >= 0).sum()) for _, labels in documents)
    loss = sum(model(x, labels=y, num_items_in_batch=count).loss for x, y in documents)
    loss.backward()
    return loss, {name: w.grad for name, w in model.named_parameters() if w.requires_grad}


def gap(taken, name):
    job, ours = taken[name]
    loss, gradients = alone(job, ours["adapters"])
    assert list(ours["gradients"]) == list(gradients)
    found, wanted = (
        torch.cat([g.flatten() for g in x.values()]) for x in (ours["gradients"], gradients)
    )
    return abs(ours["loss"] - loss).item(), ((found - wanted).norm() / wanted.norm()).item(), wanted


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_one_plain_process(taken, case, loss, record_property):
    loss_gap, gradient_gap, wanted = gap(taken, name := f"{case} {loss}")
    record_property("gradient_gap", gradient_gap)
    assert loss_gap < 1e-5
    assert gradient_gap < 1e-5
    ours = taken[name][1]
    assert len(ours["counts"].unique()) > 1, "the masks are even"
    assert ours["norm"].item() == pytest.approx(wanted.norm().item(), rel=1e-5)
    assert ours["norm"] > 0.1
    assert (ours["clipped"] - 0.1 * wanted / wanted.norm()).norm() < 1e-5


def test_a_mean_of_means_is_another_gradient(taken):
    assert gap(taken, "mean of means")[1] > 0.05


def test_bf16_over_sharded_fp32_weights_is_close(taken):
    assert 1e-4 < gap(taken, "bf16")[1] < 0.05
    assert {gradient.dtype for gradient in taken["bf16"][1]["gradients"].values()} == {
        torch.float32
    }


@pytest.mark.parametrize("loss", LOSSES)
def test_a_slice_with_no_targets_keeps_no_rank_waiting(taken, loss):
    assert 0 in taken[f"ulysses-on-all {loss}"][1]["counts"]


def test_a_tied_head_is_one_weight_under_fsdp2(taken):
    assert "lm_head.weight" not in taken["fsdp2 chunked_nll"][1]["gradients"]
    assert "lm_head.weight" in taken["fsdp2-untied-no-gc chunked_nll"][1]["gradients"]


def test_the_chunked_loss_makes_no_more_collectives_than_the_plain_one(taken):
    made = {name: found["collectives"] for name, (_, found) in taken.items()}
    for case in CASES:
        assert made[f"{case} chunked_nll"] == made[f"{case} nll"]
    # Resharding gathers each of the two layers again. The root is gathered once either way.
    assert made["fsdp2 chunked_nll"] == made["fsdp2-noreshard chunked_nll"] + 2
    job, found = taken["fsdp2-noreshard chunked_nll"]
    assert found["counts"].min() > 2 * job.recipe.loss_chunk
    # A gather and a reduction for each layer and the root, the loss, and on a CPU the targets.
    assert found["collectives"] == 3 + 3 + 1 + (job.device == "cpu")


def test_no_rank_holds_the_whole_model_while_it_loads(taken):
    job, found = taken["sharded loading"]
    whole_kib = sum(gradient.nbytes for gradient in found["gradients"].values()) / 1024
    assert whole_kib > 40_000
    assert found["loading_kib"].max() < (1 / job.ranks + 0.2) * whole_kib
