"""Steps of a full fine-tune in bf16: `gpu_finetuning.py ours|Trainer cuda|rehearsal`.

The model is a Qwen3 of 508 million random weights, so nothing is downloaded. Both sides read
the same rows, padded to each batch's longest, and have gradient checkpointing.
"""

import dataclasses
import sys
from typing import Any

import torch
from measuring import THREADS, Turns
from studies import prepared
from torch.nn.utils.rnn import pad_sequence

from trunkline.data.rows import IGNORED
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.train.device import open_device
from trunkline.train.finetune import Finetuning
from trunkline.train.ranks import Ranks
from trunkline.trial.finetune_arm import open_run

STEPS, STEPS_IN_A_TURN, BATCH = 400, 3, 8
QWEN3 = {"layers": 28, "width": 1024, "heads": 8, "kv_heads": 4, "ffn_width": 3072}
SMALL = {"layers": 1, "width": 16, "heads": 2, "kv_heads": 1, "ffn_width": 32}
QWEN3_VOCABULARY = 151_936


def opened(on_gpu: bool) -> Finetuning:
    study = {
        "model": {"architecture": "qwen3"} | (QWEN3 if on_gpu else SMALL),
        "data": {"builtin": "python-stdlib", "max_rows": 2000 if on_gpu else 100},
        "tokenizer": {"vocab_size": 1024},
        "steps": STEPS,
        "batch_size": BATCH,
        "max_length": 2048 if on_gpu else 256,
        "precision": "bf16" if on_gpu else "fp32",
        "loss": "chunked_nll",
        "loss_chunk": 2048,
        "optimizer": {"lr": 2e-5},
    }
    job = prepared({"finetune": study, "device": "cuda" if on_gpu else "cpu"}).runs[0].job
    assert isinstance(job, FinetuneJob)
    run = open_run(job, job.recipe, open_device(job.device, THREADS, ""), Ranks())
    if on_gpu:
        run.origin = dataclasses.replace(run.origin, vocab_size=QWEN3_VOCABULARY)
    return run


def ours(run: Finetuning, turns: Turns) -> None:
    steps = run.steps(run.new_trainer(STEPS))
    turns.wait()
    for step in steps:
        if step.step % STEPS_IN_A_TURN == 0:
            turns.wait()


def transformers_trainer(run: Finetuning, turns: Turns) -> None:
    """It is spared cuDNN's planning too, since opening our run has switched that off."""
    import hf_trainer

    def collate(positions: list[int]) -> dict[str, Any]:
        spans = [run.rows._row_at(position)[0] for position in positions]
        tokens = [torch.tensor(run.rows.tokens[span].tolist()) for span in spans]
        masks = [torch.tensor(run.rows.mask[span]) for span in spans]
        labels = [row.where(mask, IGNORED) for row, mask in zip(tokens, masks, strict=True)]
        # Padding comes last and has no loss, so it needs no mask.
        return {
            "input_ids": pad_sequence(tokens, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    hf_trainer.train(
        run.origin.open("sdpa"),
        range(STEPS * BATCH),
        hf_trainer.TakingTurns(turns, STEPS_IN_A_TURN),
        collate,
        per_device_train_batch_size=BATCH,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        learning_rate=run.recipe.optimizer.lr,
        activation_checkpointing=True,
        use_cpu=run.device.type == "cpu",
        bf16=run.recipe.precision == "bf16",
    )


if __name__ == "__main__":
    side, device = sys.argv[1:]
    contender = ours if side == "ours" else transformers_trainer
    contender(opened(on_gpu=device == "cuda"), Turns())
