"""Steps of a sweep's run: `pretraining.py STUDY METHOD`, where a method can be `transformers`."""

import sys
from typing import Any

import torch
from measuring import THREADS, Turns
from studies import default_sweep, prepared, published_sweep

from trunkline.data.run_data import RunData
from trunkline.spec.jobs import PretrainJob
from trunkline.spec.parts import PretrainModel
from trunkline.train.device import keep_freed_memory, open_device
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks

# A turn of the default model is this many steps, since one takes milliseconds.
STEPS_IN_A_TURN = {"default": 100, "published": 1, "gpu": 10}
# The whole batch would take a CPU minutes.
ON_A_CPU = {"batch_size": 2, "micro_batch": 2, "precision": "fp32", "compile": False}


def planned(study: str, method: str) -> PretrainJob:
    own: dict[str, Any] = {"methods": [method], "seeds": 42}
    sweep = default_sweep(**own) if study == "default" else published_sweep(**own)
    if study == "published":
        sweep["horizon"] |= ON_A_CPU | {"horizons": 1, "threads": THREADS}
        del sweep["horizon"]["loss_chunk"]
    job = prepared(sweep | {"device": "cuda" if study == "gpu" else "cpu"}).runs[0].job
    assert isinstance(job, PretrainJob)
    return job


def ours(study: str, method: str) -> None:
    turns, job = Turns(), planned(study, method)
    run = Pretraining(job, open_device(job.device, job.threads, ""), Ranks())
    trainer = run.new_trainer(10**4)
    turns.wait()
    for step in trainer.run(run.batches, lambda _: 0.1):
        run.checkpoint()
        if step % STEPS_IN_A_TURN[study] == 0:
            turns.wait()


def transformers_trainer(with_our_malloc: bool) -> None:
    """Its defaults: SDPA and fused AdamW, with our clip. It neither logs nor saves."""
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    job = planned("published", "sync")
    if with_our_malloc:
        keep_freed_memory()
    turns, shape = Turns(), job.recipe.model
    assert isinstance(shape, PretrainModel)
    config = LlamaConfig(
        vocab_size=job.recipe.vocab_size,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.ffn_width,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    assert model.num_parameters() == job.recipe.parameters

    class TakingTurns(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            turns.wait()

    tokens = torch.from_numpy(RunData(job).samples.take(0, 200)[:, :-1])
    arguments = TrainingArguments(
        "unused",
        per_device_train_batch_size=job.recipe.batch_size,
        learning_rate=2e-4,
        weight_decay=0.1,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    Trainer(model, arguments, train_dataset=rows, callbacks=[TakingTurns()]).train()


if __name__ == "__main__":
    if sys.argv[2] == "transformers":
        transformers_trainer("malloc" in sys.argv)
    else:
        ours(*sys.argv[1:])
