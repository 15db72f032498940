"""What a training step asks of the card: waits, attention kernels and memory."""

import pytest
import torch
from torch.nn import functional

from tests.gpu.conftest import HAS_GPU, needs_a_gpu
from tests.support.studies import finetune, grpo_arm, horizon, oom, prepared
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks
from trunkline.train.rl.grpo import Grpo
from trunkline.train.sketch import sketch
from trunkline.trial.finetune_arm import open_run

CUDA = torch.device("cuda", 0)


def fine_tune(**changes):
    job = prepared(finetune(**changes), device="cuda").runs[0].job
    return open_run(job, job.recipe, CUDA, Ranks())


@pytest.fixture
def attention_calls(monkeypatch):
    """For each call of attention: its query heads, its key heads, and whether cuDNN may serve."""
    calls, attend = [], functional.scaled_dot_product_attention

    def noted(query, key, *args, **kwargs):
        if query.is_cuda:
            calls.append((query.shape[1], key.shape[1], torch.backends.cuda.cudnn_sdp_enabled()))
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", noted)
    return calls


def test_the_card_refuses_mixed_devices_and_notices_waits(card):
    on_card = torch.ones(3, device=CUDA)
    with pytest.raises(RuntimeError, match=r"(?i)expected all tensors"):
        on_card + torch.ones(3)
    with card.watching() as waits:
        float(on_card.sum())
        on_card[on_card > 0]
        torch.ones(3).to(CUDA)
    assert len(waits) == 3


@pytest.mark.parametrize("name", ["muon", "soap", "lion", "ademamix", "schedule_free"])
def test_a_named_optimizer_trains_every_option_on_the_card(card, name):
    if OPTIMIZERS[name].library:
        pytest.importorskip(OPTIMIZERS[name].library.replace("-", "_"))
    model = {"kv_heads": 1, "qk_norm": True, "untie_head": True}
    study = horizon(optimizers={name: {}}, model=model, z_loss=1e-4, precision="bf16")
    run = Pretraining(prepared(study, device="cuda").runs[0].job, CUDA, Ranks())
    for _ in range(4):
        run.trainer.update(run.batches(1))
    run.checkpoint()
    assert run.trainer.history[3][0] < run.trainer.history[0][0]


@pytest.mark.parametrize("method", ["sync", "awc4"])
def test_a_pretraining_step_never_makes_the_host_wait(card, method):
    job = prepared(horizon(methods=method, precision="bf16"), device="cuda").runs[0].job
    run = Pretraining(job, CUDA, Ranks())
    run.trainer.update(run.batches(1))
    with card.watching() as waits:
        run.trainer.update(run.batches(2))
        run.checkpoint()
    assert waits == []
    assert run.trainer.diverged_at() is None


@pytest.mark.parametrize(
    "changes",
    [
        {"loss": "nll"},
        {"loss": "chunked_nll"},
        {"loss": "chunked_nll", "packing": True, "lora": {}},
    ],
    ids=["plain", "chunked", "packed lora"],
)
def test_a_fine_tuning_micro_batch_waits_at_most_once(card, changes):
    run = fine_tune(precision="bf16", accumulation=2, **changes)
    trainer = run.new_trainer(2)
    trainer.update(run.batches(1))
    with card.watching() as waits:
        trainer.update(run.batches(2))
    # Transformers looks whether the rows are packed.
    assert len(waits) <= 2
    assert all("masking_utils.py" in place for place in waits)


def test_only_pretraining_lets_cudnn_plan_its_attention(card, attention_calls):
    def may_use_cudnn(train_a_step):
        torch.backends.cuda.enable_cudnn_sdp(True)
        attention_calls.clear()
        train_a_step()
        return {allowed for _, _, allowed in attention_calls}

    def pretraining():
        run = Pretraining(prepared(horizon(), device="cuda").runs[0].job, CUDA, Ranks())
        run.trainer.update(run.batches(1))

    def fine_tuning():
        run = fine_tune()
        run.new_trainer(1).update(run.batches(1))

    def rollout():
        arm = grpo_arm(oom({"prompts": 1}), device="cuda")
        run = Grpo(arm.policy(), arm.task)
        run.sync()
        run.rollout()

    assert may_use_cudnn(pretraining) == {True}
    assert may_use_cudnn(fine_tuning) == may_use_cudnn(rollout) == {False}


@pytest.mark.parametrize(("precision", "key_heads"), [("fp32", 4), ("bf16", 2)])
def test_only_fp32_attention_gets_a_key_for_each_query_head(
    card, attention_calls, precision, key_heads
):
    run = fine_tune(precision=precision, model={"width": 32, "heads": 4, "kv_heads": 2})
    run.new_trainer(1).update(run.batches(1))
    assert {call[:2] for call in attention_calls} == {(4, key_heads)}


@needs_a_gpu
def test_fp32_attention_with_grouped_keys_needs_no_square_of_scores(card):
    from trunkline.data.rows import FullRows

    length, model = 4096, {"width": 32, "heads": 4, "kv_heads": 2}
    run = fine_tune(precision="fp32", model=model, max_length=length)
    trainer = run.new_trainer(2)
    trainer.update(run.batches(1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trainer.update([run.batch(FullRows(length, run.vocab_size), 0, 1)])
    assert torch.cuda.max_memory_allocated() - before < 4 * length**2


def test_a_gradient_is_sketched_on_the_card(card):
    elements = 2**23 if HAS_GPU else 2**16
    gradient = torch.randn(elements, generator=torch.Generator().manual_seed(0))
    on_card = gradient.to(CUDA)
    with card.watching() as waits:
        sketched = sketch([on_card])
    # For the sums.
    assert len(waits) == 1
    assert sketched == pytest.approx(sketch([gradient]), abs=1e-6)


def test_scoring_in_fp32_gets_a_key_for_each_query_head(card, attention_calls):
    from tests.support.checkpoints import checkpoint
    from trunkline.evaluate.transformers_model import load_model
    from trunkline.train import grouped_keys

    # As in a process that has trained nothing.
    attend = grouped_keys.ALL_ATTENTION_FUNCTIONS["sdpa"]
    grouped_keys.ALL_ATTENTION_FUNCTIONS["sdpa"] = getattr(attend, "args", [attend])[0]
    grouped_keys.wrap_attention.cache_clear()
    load_model(checkpoint("base"), CUDA, "fp32", "")(torch.ones(1, 8, device=CUDA).long())
    assert {call[:2] for call in attention_calls} == {(4, 4)}
