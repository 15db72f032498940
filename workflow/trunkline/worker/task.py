"""The body of a cluster job: its runs in turn, for as long as its time lasts."""

import json
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path

from trunkline.base import deadline
from trunkline.base.errors import (
    OutOfTimeError,
    StalledError,
    TrunklineError,
    naming_os_errors,
    warn,
)
from trunkline.base.progress import say
from trunkline.worker.runner import run_job

# Slurm ends a job within moments of requeueing it.
REQUEUE_WAIT_SECONDS = 120


def run_task(task_file: Path, receipt: Path, minutes: float, log: Path | None) -> None:
    """Do a task's jobs, and write in its receipt the failures that no retry can mend.

    `launch.cluster` says why such a task still ends well.
    """
    task = json.loads(task_file.read_text())
    deadline.heed_warnings()
    deadline.set_deadline(60 * minutes - task["warning_seconds"])
    # The login node has fetched all that is needed, and a node with no network would hang.
    os.environ["HF_HUB_OFFLINE"] = "1"
    # As text: an error would hold its traceback, and with that the run's memory.
    failures: list[str] = []
    gained = worth_a_retry = False
    for name in task["jobs"]:
        try:
            if gained and deadline.time_is_up():
                raise OutOfTimeError("the job's time is nearly up, with runs still to do")
            with naming_os_errors():
                gained |= run_job(task_file.with_name(name), log, task["resources"]["nodes"])
        except OutOfTimeError as error:
            if gained or not isinstance(error, StalledError):
                _requeue(str(error))
            raise
        except Exception as error:
            # One bad run must not hold up the others.
            failures.append(str(error))
            worth_a_retry |= getattr(error, "worth_a_retry", True)
            expected = isinstance(error, TrunklineError)
            print(error if expected else traceback.format_exc(), flush=True)
    if worth_a_retry:
        sys.exit(TrunklineError.exit_code)
    receipt.write_text("".join(f"{failure}\n" for failure in failures), encoding="utf-8")


def _requeue(reason: str) -> None:
    """Go back into the queue under the same id, which uses up none of Snakemake's retries."""
    job_id = os.environ.get("SLURM_JOB_ID")
    if job_id:
        say(f"{reason}. Requeueing job {job_id}.")
        if subprocess.run(["scontrol", "requeue", job_id]).returncode == 0:
            time.sleep(REQUEUE_WAIT_SECONDS)
        warn("Slurm did not requeue this job, so it ends, and Snakemake submits another")
