"""The body of a cluster job: its runs in turn, for as long as its time lasts.

A task is the list of jobs that one Slurm job does. When its time is nearly up, the run saves its
state and the task requeues itself. A failure that no retry can mend goes into the task's receipt,
and `confirm_task` raises it on the login node.
"""

import json
import os
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from trunkline.base import deadline
from trunkline.base.errors import (
    InfrastructureError,
    InputError,
    OutOfTimeError,
    StalledError,
    StoppedError,
    TrunklineError,
    naming_os_errors,
    warn,
)
from trunkline.base.progress import say
from trunkline.spec.jobs import read_job
from trunkline.store.store import Store
from trunkline.worker.runner import run_job
from trunkline.worker.runners import runner_of

# Slurm ends a job within moments of requeueing it.
REQUEUE_WAIT_SECONDS = 120
POLL_SECONDS = 2.0
# NFS can remember for a minute that a name did not exist.
LATENCY_SECONDS = 120


def _says_stop(path: Path) -> bool:
    with suppress(OSError):
        return bool(path.read_text())
    return False


def _await_stop(path: Path) -> None:
    while not _says_stop(path):
        time.sleep(POLL_SECONDS)
    deadline.stop_requested.set()


def run_task(task_file: Path, receipt: Path, minutes: float, log: Path | None) -> None:
    """Do a task's jobs, and write in its receipt the failures that no retry can mend.

    `launch.cluster` says why such a task still ends well.
    """
    task = json.loads(task_file.read_text())
    deadline.heed_warnings()
    # The minutes began to count when the job started, which can be long before this process did.
    left = deadline.slurm_seconds_left()
    deadline.set_deadline((60 * minutes if left is None else left) - task["warning_seconds"])
    stop = task_file.with_name(deadline.STOP_FILE)
    threading.Thread(target=_await_stop, args=[stop], daemon=True).start()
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
        except StoppedError:
            raise
        except OutOfTimeError as error:
            if (gained or not isinstance(error, StalledError)) and not _says_stop(stop):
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


def confirm_task(task_file: Path, receipt: Path) -> None:
    """On the login node: raise a task's failures, or wait until its results are seen here.

    The head has looked for each of them before, so NFS may go on saying that they are absent.
    """
    failures = receipt.read_text(encoding="utf-8").strip()
    if failures:
        raise InputError(failures)
    give_up = time.monotonic() + LATENCY_SECONDS
    for name in json.loads(task_file.read_text())["jobs"]:
        job = read_job(task_file.with_name(name))
        while not runner_of(job).is_stored():
            if time.monotonic() > give_up:
                raise InfrastructureError(
                    f"{job.place}: {job.label} has run, and this machine does not see it in "
                    f"{job.store}. Check the store with `trunkline doctor`, and start again."
                )
            time.sleep(POLL_SECONDS)
            # Opening a folder makes NFS ask whether it has changed, and forget what it knew of it.
            for folder in filter(Path.is_dir, Store(job.store).parts()):
                os.close(os.open(folder, os.O_RDONLY))
