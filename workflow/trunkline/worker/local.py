"""The body of a job without Slurm: one trunk's runs in turn, on GPUs that no other job has."""

from contextlib import nullcontext, suppress
from pathlib import Path

from trunkline.base.errors import StoppedError
from trunkline.spec.jobs import FinetuneJob, PretrainJob, ScoringJob, read_job
from trunkline.store.roots import launch_lock
from trunkline.store.store import Store
from trunkline.worker.cards import free_cards
from trunkline.worker.runner import run_job


def run_on_this_machine(job_files: list[Path], log: Path | None) -> None:
    """Do the jobs, and stop at the first that fails, since each continues the one before."""
    first, *later = job_files
    job = read_job(first)
    if job.root and not Store(job.store).is_locked(launch_lock(job.root)):
        raise StoppedError("the workflow was killed before this job began")
    # A pair has the machine to itself, and a user's command in it may want every card.
    shares_cards = isinstance(job, PretrainJob | FinetuneJob | ScoringJob) and job.device == "cuda"
    with free_cards(job.ranks, first.parent) if shares_cards else nullcontext():
        run_job(first, log)
        for job_file in later:
            if log:
                _link_log(log, first.stem, job_file.stem)
            run_job(job_file, log)


def _link_log(log: Path, first: str, identity: str) -> None:
    """Let the log, which is named for the first run, be found by a later run's identity too."""
    # A retry finds the link there, and some file systems have no links.
    with suppress(OSError):
        log.with_name(log.name.replace(first, identity)).symlink_to(log.name)
