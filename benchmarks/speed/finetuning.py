"""Steps of a full fine-tune of SmolLM2-135M on the same rows: `finetuning.py ours|trl`."""

import sys

import datasets
import torch
import trl
from hf_trainer import QUIET, TakingTurns
from measuring import THREADS, Turns
from studies import prepared

from trunkline.spec.training_jobs import FinetuneJob
from trunkline.train.device import open_device
from trunkline.train.ranks import Ranks
from trunkline.trial.finetune_arm import open_run

MODEL, STEPS, BATCH, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 200, 2, 256


def main(side: str) -> None:
    """Both compute in fp32, with gradient checkpointing and their default chunk of 256 rows."""
    study = {"model": {"hub": MODEL}, "data": {"builtin": "python-stdlib", "max_rows": 64}}
    sizes = {"steps": STEPS, "batch_size": BATCH, "max_length": LENGTH, "optimizer": {"lr": 2e-5}}
    job = prepared({"finetune": study | sizes | {"loss": "chunked_nll"}}).runs[0].job
    assert isinstance(job, FinetuneJob)
    run = open_run(job, job.recipe, open_device("cpu", THREADS, ""), Ranks())
    turns = Turns()
    if side == "ours":
        steps = run.steps(run.new_trainer(STEPS))
        turns.wait()
        for _ in steps:
            turns.wait()
        return

    spans = (run.rows._row_at(at)[0] for at in range(STEPS * BATCH))
    rows = [
        {"input_ids": run.rows.tokens[s].tolist(), "completion_mask": run.rows.mask[s].tolist()}
        for s in spans
    ]
    config = trl.SFTConfig(
        "unused",
        loss_type="chunked_nll",
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=BATCH,
        max_length=LENGTH,
        completion_only_loss=True,
        train_sampling_strategy="sequential",
        use_cpu=True,
        bf16=False,
        **QUIET,
    )
    dataset = datasets.Dataset.from_list(rows)
    trl.SFTTrainer(MODEL, config, train_dataset=dataset, callbacks=[TakingTurns(turns)]).train()


if __name__ == "__main__":
    main(sys.argv[1])
