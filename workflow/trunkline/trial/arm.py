"""The process of one arm: `python -m trunkline.trial.arm JOB_FILE ARM RESULT_FILE PARENT_ID`."""

import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import Any

from trunkline.errors import exit_on_error
from trunkline.plan.jobs import PairJob, read_job
from trunkline.spec.recipes import Arm, GrpoRecipe
from trunkline.startup import large_imports
from trunkline.store.entries import write_json
from trunkline.store.prepared import require_prepared
from trunkline.store.store import Store

PR_SET_PDEATHSIG = 1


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
        result = run_finetune_arm(recipe, data, device, memory, job.place)
    return result | {"device_name": device_name(device)}


def _end_with(parent: int) -> None:
    """An orphan would go on using the cores or the GPU that the next attempt measures."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)


def main(job_file: str, arm: str, result_file: str, parent: str) -> None:
    _end_with(int(parent))
    with exit_on_error():
        job = read_job(Path(job_file))
        assert isinstance(job, PairJob)
        write_json(Path(result_file), run_arm(job, "a" if arm == "a" else "b"))


if __name__ == "__main__":
    main(*sys.argv[1:])
