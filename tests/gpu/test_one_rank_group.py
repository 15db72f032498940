"""NCCL, DDP and FSDP2 as far as one card can take them."""

import pytest
import torch

from tests.gpu.conftest import needs_a_gpu
from tests.support.studies import finetune, horizon, prepared, train
from trunkline.train.parallel.process_group import JoinedRanks, joined
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks

pytestmark = needs_a_gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_a_sweeps_step_through_ddp_equals_the_plain_one(card, tmp_path, compile):
    from trunkline.train import pretrain

    # Large enough for DDP to have two buckets, at which the compiler cuts its graph.
    model = {"layers": 2, "width": 512, "heads": 4, "ffn_width": 2048}
    study = horizon(model=model, horizons=[0.0005], micro_batch=2, compile=compile)
    job = prepared(study, device="cuda").runs[0].job

    def history(run):
        for step in (1, 2, 3):
            run.trainer.update(run.batches(step), 0.01)
        return run.trainer.history

    with joined(0, 1, CUDA, tmp_path / "rendezvous", even_alone=True):
        run = Pretraining(job, CUDA, JoinedRanks(0, 1))
        run.scored = pretrain.replicated(run.scored)
        run.trainer = run.new_trainer(3)
        through_ddp = history(run)
    plain = Pretraining(job, CUDA, Ranks())
    plain.forward = plain.eager
    torch.testing.assert_close(through_ddp, history(plain), rtol=1e-3, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_fine_tune_under_fsdp2_has_the_plain_ones_losses(precision):
    settings = {"precision": precision, "loss": "chunked_nll"}
    (plain,) = train(finetune(**settings), device="cuda")
    (sharded,) = train(finetune(parallel="fsdp2", **settings), device="cuda")
    limit = 1e-4 if precision == "fp32" else 2e-2
    assert sharded.result["losses"] == pytest.approx(plain.result["losses"], abs=limit)
