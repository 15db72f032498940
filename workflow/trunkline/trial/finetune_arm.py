"""One arm of a variant: its first gradient, its peak memory, and its timed training."""

from pathlib import Path
from typing import Any

import torch

from trunkline.progress import say
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.train.finetune import Finetuning
from trunkline.train.loop import finite
from trunkline.trial.memory import Memory

# The optimizer's moments are there from the second step on.
METERED_STEPS = 2


def run_finetune_arm(
    recipe: FinetuneRecipe, data: Path, device: torch.device, memory: Memory, place: str
) -> dict[str, Any]:
    """Memory and time come from different steps, each on a model of its own.

    Metering a CPU needs an allocator that returns every block at once, and that slows some arms
    far more than others.
    """
    run = Finetuning(recipe, data, device, place)
    say(
        "rows: {conversations:,}, cut: {cut:,}, without targets: {without_targets:,}".format(
            **run.rows.counts
        )
    )
    try:
        # This is the warm-up too: after it, imports, threads and kernels are in the baseline.
        gradient = finite(run.first_gradient())
        peak = _peak(run, memory)
        memory.unpin()
        return run.train() | {"first_gradient": gradient, "peak_mib": peak}
    except RuntimeError as error:
        # With no cap, a CPU that runs out is short of host memory, which is no result.
        if device.type == "cpu" or not memory.ran_out(error):
            raise
        return {"status": "oom"}


def _peak(run: Finetuning, memory: Memory) -> float:
    batches = run.batches(run.largest_step())
    memory.settle()
    trainer = run.new_trainer(METERED_STEPS)
    # Loading a checkpoint can take more than training does, and is the same for both arms.
    memory.reset_peak()
    for _ in range(METERED_STEPS):
        trainer.update(batches)
    return memory.peak_mib()
