"""Doing one job, unless the store already has its result."""

from pathlib import Path

from trunkline.plan.jobs import DataJob, FetchJob, Job, PairJob, read_job
from trunkline.progress import say
from trunkline.startup import large_imports
from trunkline.store.attempts import Attempt, recording
from trunkline.store.store import Store
from trunkline.worker import ranks


def run_job(job_file: Path, log: Path | None = None, nodes: int = 1) -> bool:
    """Whether there was anything to do."""
    job = read_job(job_file)
    store, identity = Store(job.store), job.identity
    store.create()
    say(f"{job.label} ({identity[:12]})")
    # Before the lock too: on NFS a retry can come for a job that did finish.
    if not store.has(identity):
        with store.lock(identity):
            # Another workflow, or a job that outlived its head process, may have finished it.
            if not store.has(identity):
                name = str(log.absolute()) if log else None
                attempt = Attempt(identity, job.label, job.device, job.devices, name, job.uses)
                with recording(store, attempt) as folder:
                    _carry_out(job, job_file, folder, nodes)
                return True
    say("already in the store")
    return False


def _carry_out(job: Job, job_file: Path, folder: Path, nodes: int) -> None:
    if isinstance(job, DataJob):
        from trunkline.data.prepare import prepare

        prepare(job)
    elif isinstance(job, FetchJob):
        from trunkline.data.fetch import fetch

        fetch(job)
    elif isinstance(job, PairJob):
        from trunkline.trial.pair import run_pair

        run_pair(job)
    elif job.recipe.world_size > 1:
        ranks.start(job, job_file, folder, nodes)
    else:
        with large_imports():
            from trunkline.worker.rank import train_here

        train_here(job, folder)
