"""The process of one arm: `python -m trunkline.trial.arm FOLDER ARM`."""

import sys
from pathlib import Path
from typing import Any

from trunkline.plan.jobs import PairJob, read_job
from trunkline.processes import child_process
from trunkline.spec.recipes import Arm, GrpoRecipe
from trunkline.startup import large_imports
from trunkline.store.entries import write_json
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store


def run_arm(job: PairJob, arm: Arm) -> dict[str, Any]:
    with large_imports():
        from trunkline.train.device import device_name, open_device
        from trunkline.trial.grpo_arm import run_grpo_arm
        from trunkline.trial.memory import open_memory

    recipe = job.recipe.arm(arm)
    device = open_device(recipe.device, job.recipe.threads, job.place)
    memory = open_memory(device, job.place)
    if isinstance(recipe, GrpoRecipe):
        result = run_grpo_arm(recipe, device, memory)
    else:
        # Transformers takes seconds to import, which a GRPO arm is spared.
        with large_imports():
            from trunkline.trial.finetune_arm import run_finetune_arm

        data, _ = require_prepared(Store(job.store), recipe.data.identity)
        result = run_finetune_arm(recipe, shard_path(data, 0), device, memory, job.place)
    return result | {"device_name": device_name(device)}


def main(folder: Path, arm: Arm) -> None:
    with child_process(folder):
        job = read_job(folder / "job.json")
        assert isinstance(job, PairJob)
        write_json(folder / f"{arm}.json", run_arm(job, arm))


if __name__ == "__main__":
    main(Path(sys.argv[1]), "a" if sys.argv[2] == "a" else "b")
