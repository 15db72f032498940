"""`trunkline run`, `task` and `confirm`: the jobs of the workflow."""

from pathlib import Path

from trunkline.worker.local import run_on_this_machine
from trunkline.worker.task import confirm_task, run_task


def run(job_files: list[Path], log: Path | None = None) -> None:
    """Do what the job files ask, in turn, unless the store already has it."""
    run_on_this_machine(job_files, log)


def task(task_file: Path, receipt: Path, minutes: float, log: Path | None = None) -> None:
    """Be a cluster job that has this many minutes."""
    run_task(task_file, receipt, minutes, log)


def confirm(task_file: Path, receipt: Path) -> None:
    """Check how a cluster job has ended, and wait until its results are seen here."""
    confirm_task(task_file, receipt)
