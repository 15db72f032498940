"""`trunkline run`: one job of the workflow."""

from pathlib import Path

from trunkline.plan.jobs import DataJob, PretrainJob, read_job
from trunkline.progress import say
from trunkline.startup import large_imports
from trunkline.store.store import Store


def run(job_file: Path) -> None:
    """Do what a job file asks, unless the store already has it."""
    job = read_job(job_file)
    store, identity = Store(job.store), job.recipe.identity
    store.create()
    say(f"{job.label} ({identity[:12]})")
    if isinstance(job, DataJob):
        from trunkline.data.prepare import prepare

        prepare(job)
        return
    with store.lock(identity):
        # Another workflow on this store may have finished it since the plan was made.
        if store.has(identity):
            say("already in the store")
        elif isinstance(job, PretrainJob):
            with large_imports():
                from trunkline.train.pretrain import pretrain

            pretrain(job)
        else:
            from trunkline.trial.pair import run_pair

            run_pair(job)
