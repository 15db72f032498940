"""Steps of a sweep's run: `pretraining.py STUDY METHOD`.

The method can also be `transformers`, or `transformers-malloc` with our malloc settings.
"""

import sys
from typing import Any

import torch
from measuring import THREADS, Turns
from studies import default_sweep, prepared, published_sweep

from trunkline.data.run_data import RunData
from trunkline.spec.parts import PretrainModel
from trunkline.spec.training_jobs import PretrainJob
from trunkline.train.device import keep_freed_memory, open_device
from trunkline.train.pretrain import Pretraining
from trunkline.train.ranks import Ranks

# A turn of the default model is this many steps, since one takes milliseconds.
STEPS_IN_A_TURN = {"default": 100, "published": 1, "cuda": 10, "rehearsal": 1}
# The whole batch would take a CPU minutes.
ON_A_CPU = {"batch_size": 2, "micro_batch": 2, "precision": "fp32", "compile": False}


def planned(study: str, method: str) -> PretrainJob:
    line: dict[str, Any] = {"methods": [method], "seeds": 42}
    sweep = published_sweep(**line) if study in ("published", "cuda") else default_sweep(**line)
    if study == "published":
        sweep["horizon"] |= ON_A_CPU | {"horizons": 1, "threads": THREADS}
        del sweep["horizon"]["loss_chunk"]
    job = prepared(sweep | {"device": "cuda" if study == "cuda" else "cpu"}).runs[0].job
    assert isinstance(job, PretrainJob)
    return job


def ours(study: str, method: str) -> None:
    turns, job = Turns(), planned(study, method)
    run = Pretraining(job, open_device(job.device, job.threads, ""), Ranks())
    trainer = run.new_trainer(10**5)
    turns.wait()
    for step in trainer.run(run.batches, lambda _: 0.1):
        run.checkpoint()
        if step % STEPS_IN_A_TURN[study] == 0:
            turns.wait()


def transformers_trainer(study: str, with_our_malloc: bool) -> None:
    """The same model, batches, precision and compiling."""
    import hf_trainer
    from transformers import LlamaConfig, LlamaForCausalLM

    job = planned(study, "sync")
    recipe, shape = job.recipe, job.recipe.model
    assert isinstance(shape, PretrainModel)
    if with_our_malloc:
        keep_freed_memory()
    turns = Turns()
    config = LlamaConfig(
        vocab_size=recipe.vocab_size,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.ffn_width,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    assert model.num_parameters() == recipe.parameters
    tokens = torch.from_numpy(RunData(job).samples.take(0, 100 * recipe.batch_size)[:, :-1])
    hf_trainer.train(
        model,
        [{"input_ids": row, "labels": row} for row in tokens],
        hf_trainer.TakingTurns(turns, STEPS_IN_A_TURN[study]),
        per_device_train_batch_size=recipe.micro_batch,
        gradient_accumulation_steps=recipe.batch_size // recipe.micro_batch,
        learning_rate=2e-4,
        weight_decay=0.1,
        use_cpu=job.device == "cpu",
        bf16=recipe.precision == "bf16",
        torch_compile=recipe.compile,
    )


if __name__ == "__main__":
    study, method = sys.argv[1:]
    if method.startswith("transformers"):
        transformers_trainer(study, with_our_malloc=method.endswith("malloc"))
    else:
        ours(study, method)
