"""`trunkline run` and `task`: the jobs of the workflow."""

from pathlib import Path

from trunkline.worker.runner import run_job
from trunkline.worker.task import run_task


def run(job_file: Path, log: Path | None = None) -> None:
    """Do what a job file asks, unless the store already has it."""
    run_job(job_file, log)


def task(task_file: Path, receipt: Path, minutes: float, log: Path | None = None) -> None:
    """Be a cluster job that has this many minutes."""
    run_task(task_file, receipt, minutes, log)
