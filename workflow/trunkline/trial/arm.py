"""One rank of a trial: `python -m trunkline.trial.arm FOLDER RANK LOCAL_RANK`.

It reads the trial from the folder, joins the other ranks, and runs a fine-tune (`finetune_arm.py`),
one of TRL's objectives, or an OOM trial's GRPO (`grpo_arm.py`). The first rank writes the result
into the folder. A rank that runs out of memory raises `RanOutError`, whose message carries the
result.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

from trunkline.base.errors import RanOutError
from trunkline.base.processes import child_process, silence
from trunkline.base.spawn import RENDEZVOUS
from trunkline.base.startup import large_imports
from trunkline.spec.recipes import ArmRecipe, CommandRecipe, FinetuneRecipe, GrpoRecipe
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.store.entries import write_json
from trunkline.trial.folder import RESULT, Trial, read_trial


def _sharded(recipe: ArmRecipe) -> bool:
    if isinstance(recipe, GrpoRecipe):
        return recipe.world_size > 1
    return getattr(recipe, "parallel", "") == "fsdp2"


def _uses_our_softmax(recipe: FinetuneRecipe | GrpoRecipe) -> bool:
    if isinstance(recipe, GrpoRecipe):
        return not recipe.is_our_llama
    return recipe.loss == "chunked_nll"


def preload(folder: Path) -> Trial:
    """Import what a trial needs. Transformers takes seconds, which our own Llama is spared."""
    trial = read_trial(folder)
    names = [f"trunkline.trial.{trial.recipe.kind}_arm"]
    if getattr(trial.recipe, "trl", None):
        names = ["trunkline.train.trl_run"]
    if getattr(trial.recipe, "lora", None):
        names.append("peft")
    if _sharded(trial.recipe):
        names.append("torch.distributed.fsdp")
    if isinstance(trial.recipe, GrpoRecipe) and not trial.recipe.is_our_llama:
        names.append("trunkline.train.rl.pretrained_policy")
    with large_imports():
        for name in names:
            importlib.import_module(name)
    return trial


def run_rank(trial: Trial, folder: Path, rank: int, local_rank: int) -> None:
    """Train one rank of an arm in this process, and write its result."""
    from trunkline.train.device import device_name, open_device
    from trunkline.train.objectives.softmax import kernel_name
    from trunkline.train.parallel.process_group import joined

    job, recipe = trial.job, trial.recipe
    assert not isinstance(recipe, CommandRecipe)
    deterministic = getattr(recipe, "deterministic", False)
    device = open_device(recipe.device, job.threads, job.place, deterministic, local_rank)
    where = {"device_name": device_name(device)}
    if _uses_our_softmax(recipe):
        # Before any cap, since Triton starts a compiler.
        where["loss_kernel"] = kernel_name(device)
    sharded = _sharded(recipe)
    with joined(rank, recipe.world_size, device, folder / RENDEZVOUS, sharded) as ranks:
        result: dict[str, Any]
        try:
            if isinstance(recipe, GrpoRecipe):
                from trunkline.trial.grpo_arm import GrpoArm
                from trunkline.trial.memory import open_memory

                arm = GrpoArm(job, recipe, device, ranks)
                shown = folder if job.is_shown_live and ranks.first else None
                result = arm.measure(open_memory(device, job.place), shown)
            elif recipe.trl and isinstance(job, FinetuneJob):
                from trunkline.train.trl_run import run_trl

                result = run_trl(job, device, ranks, folder)
            else:
                from trunkline.trial.finetune_arm import run_finetune

                result = run_finetune(job, recipe, device, ranks, folder)
        except RanOutError as error:
            outcome = json.loads(str(error)) | where | {"failed_rank": rank}
            raise RanOutError(json.dumps(outcome)) from None
        if "loss_kernel" in where:
            where["loss_kernel"] = kernel_name(device)
        if ranks.first:
            write_json(folder / RESULT, result | where)


def main(folder: Path, rank: int, local_rank: int, mailbox: Path | None = None) -> None:
    with child_process(mailbox or folder):
        if rank:
            silence()
        run_rank(preload(folder), folder, rank, local_rank)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
