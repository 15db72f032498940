"""The CUDA path. These need a GPU, and no Snakemake."""

import pytest
import torch

from tests.support.studies import horizon, job_file, oom, prepared, train, variants
from trunkline.store.rates import known_rate
from trunkline.studies.variants.verdict import compare
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks
from trunkline.worker.runner import run_job

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "bf16"}, {"precision": "bf16", "methods": "awc4", "compile": True}],
)
def test_a_deterministic_chain_equals_the_run_from_scratch(settings):
    settings = settings | {"deterministic": True}
    _, chained = train(horizon(**settings), device="cuda")
    (alone,) = train(horizon(horizons=[2], **settings), device="cuda", store="other")
    assert chained.result["start_tokens"] > alone.result["start_tokens"] == 0
    assert chained.result["loss"] == alone.result["loss"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_losses_agree(precision):
    (pair,) = train(variants({"precision": precision, "packing": True}), device="cuda")
    assert compare(pair.result["a"], pair.result["b"], {precision})["verdict"] == "agrees"


@pytest.mark.parametrize("method", ["sync", "awc4"])
def test_a_step_never_makes_the_host_wait(method):
    job = prepared(horizon(methods=method, precision="bf16"), device="cuda").runs[0].job
    run = Pretraining(job, torch.device("cuda"), Ranks())
    run.trainer.update(run.batches(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        run.trainer.update(run.batches(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert run.trainer.diverged_at() is None


def test_a_pilot_passes_and_measures():
    planned = prepared(horizon(deterministic=True, precision="bf16"), device="cuda")
    run_job(job_file(job := planned.runs[0].job.as_pilot()))
    assert known_rate(planned.store, job.rate_key)["tokens_per_second"] > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_one():
    one, two = (train(horizon(horizons=[0.5], ranks=n), device="cuda")[0] for n in (1, 2))
    assert two.result["loss"] == pytest.approx(one.result["loss"], abs=1e-4)


def test_a_resident_pool_runs_a_capped_gpu_out_of_memory():
    model = {"layers": 4, "width": 256, "heads": 4, "ffn_width": 704}
    sizes = {
        "response_length": 128,
        "actor_micro_batch": 32,
        "cap_mib": 1024,
        "engine_fraction": 0.8,
    }
    (pair,) = train(oom({"model": model, **sizes}), device="cuda")
    assert [pair.result[arm]["status"] for arm in "ab"] == ["completed", "actor_update_oom"]


def test_a_fine_tune_logs_the_power_and_agrees_under_lora_and_flash():
    (pair,) = train(
        variants({"precision": "bf16", "lora": {}, "attention": "flash"}), device="cuda"
    )
    assert compare(pair.result["a"], pair.result["b"], {"bf16"})["verdict"] == "agrees"
    assert min(pair.result["a"]["step_power_watts"]) > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_offload_changes_no_reward_and_frees_the_card(ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    model = {"architecture": "qwen2", "layers": 4, "width": 512, "heads": 4, "ffn_width": 1408}
    moved = {"release": {"param_offload": True, "optimizer_offload": True}}
    base = {"model": model, "ranks": ranks, "cap_mib": 2048, "precision": "bf16", "arms": moved}
    (pair,) = train(oom(base), device="cuda")
    release, resident = pair.result["a"], pair.result["b"]
    assert release["rewards"][0] == resident["rewards"][0]
    assert release["peaks_mib"]["idle"] < resident["peaks_mib"]["idle"] - 150 / ranks


def test_ballast_caps_an_outside_command():
    code = "import torch; x = torch.ones(2**30 * (1 if '{release}' == 'true' else 5), device='cuda', dtype=torch.uint8); import time; time.sleep(1)"  # noqa: E501
    base = {"command": ["{python}", "-c", code], "cap_mib": 4096}
    (pair,) = train({"oom": {"base": base}}, device="cuda")
    assert [pair.result[arm]["status"] for arm in "ab"] == ["completed", "initializing_oom"]
    assert 1024 < pair.result["a"]["peaks_mib"]["initializing"] < 2560
