"""A pair's job: both arms in turn, each in a fresh process, stored together or not at all."""

import json
import platform
import tempfile
import time
from pathlib import Path
from typing import Any

from trunkline.errors import InputError
from trunkline.plan.jobs import PairJob, write_job
from trunkline.processes import module_command, supervise, thread_limits
from trunkline.progress import say
from trunkline.spec.recipes import Arm
from trunkline.store.provenance import versions
from trunkline.store.rates import save_rate
from trunkline.store.store import Store

# Freed blocks go back to the system at once. Otherwise what malloc happens to keep decides the
# peak, and one cap gives both outcomes.
PINNED_ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_ARENA_MAX": "1",
    "MKL_DISABLE_FAST_MM": "1",
}


def run_pair(job: PairJob) -> None:
    """Run the job's pair and store it. The caller holds the pair's lock."""
    pair, store, began = job.recipe, Store(job.store), time.monotonic()
    if (installed := versions(pair.libraries)) != pair.libraries:
        raise InputError(
            f"{job.place}: planned for {pair.libraries}, but this job has {installed}. "
            "Plan and run in the same environment."
        )
    with tempfile.TemporaryDirectory() as folder:
        write_job(Path(folder, "job.json"), job)
        result: dict[str, Any] = {arm: _run_arm(job, arm, Path(folder)) for arm in pair.order}
    name = result["a"]["device_name"]
    with store.new_run(pair.identity, pair.plain(), result, name):
        say("storing the pair")
    source = f"measured by a pair on {platform.node()} ({name})"
    save_rate(store, job.rate_key, {"seconds": time.monotonic() - began, "source": source})


def _run_arm(job: PairJob, arm: Arm, folder: Path) -> dict[str, Any]:
    variables = thread_limits(job.threads) | (PINNED_ALLOCATOR if job.device == "cpu" else {})
    say(f"arm {arm}: starting")
    command = module_command("trunkline.trial.arm", folder, arm)
    supervise({f"arm {arm}": (command, variables)}, folder, job.place)
    result: dict[str, Any] = json.loads((folder / f"{arm}.json").read_text())
    say(f"arm {arm}: {result['status']}")
    return result
