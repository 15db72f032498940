"""A pair's job: both arms in turn, each in a fresh process, stored together or not at all."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from trunkline.errors import InfrastructureError, InputError
from trunkline.plan.jobs import PairJob, write_job
from trunkline.progress import say
from trunkline.spec.recipes import Arm
from trunkline.store.provenance import versions
from trunkline.store.store import Store

# Freed blocks go back to the system at once. Otherwise what malloc happens to keep decides the
# peak, and one cap gives both outcomes.
PINNED_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_ARENA_MAX": "1",
    "MKL_DISABLE_FAST_MM": "1",
}
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def run_pair(job: PairJob) -> None:
    """Run the job's pair and store it. The caller holds the pair's lock."""
    pair = job.recipe
    if (installed := versions(pair.libraries)) != pair.libraries:
        raise InputError(
            f"{job.place}: planned for {pair.libraries}, but this job has {installed}. "
            "Plan and run in the same environment."
        )
    with tempfile.TemporaryDirectory() as folder:
        result: dict[str, Any] = {arm: _run_arm(job, arm, Path(folder)) for arm in pair.order}
    name = result["a"]["device_name"]
    with Store(job.store).new_run(pair.identity, pair.plain(), result, name):
        say("storing the pair")


def _run_arm(job: PairJob, arm: Arm, folder: Path) -> dict[str, Any]:
    job_file, result_file = folder / "job.json", folder / f"{arm}.json"
    write_job(job_file, job)
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(job.recipe.threads))
    if job.recipe.arm(arm).device == "cpu":
        environment |= PINNED_ALLOCATOR
    say(f"arm {arm}: starting")
    arguments = [job_file, arm, result_file, os.getpid()]
    command = [sys.executable, "-m", "trunkline.trial.arm", *map(str, arguments)]
    code = subprocess.run(command, env=environment).returncode
    if code == InputError.exit_code:
        sys.exit(code)  # The arm has said why.
    if code:
        how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
        raise InfrastructureError(
            f"{job.place}: arm {arm} {how}. That is no result, so neither arm is stored."
        )
    result: dict[str, Any] = json.loads(result_file.read_text())
    say(f"arm {arm}: {result['status']}")
    return result
