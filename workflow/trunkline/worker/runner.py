"""Doing one job, unless the store already has its result."""

import gc
from pathlib import Path

from trunkline.base import steering
from trunkline.base.processes import module_command
from trunkline.base.progress import say
from trunkline.base.spawn import Spawn
from trunkline.base.startup import large_module
from trunkline.live import points
from trunkline.live.following import following
from trunkline.spec.jobs import (
    CheckJob,
    DataJob,
    FetchJob,
    FinetuneJob,
    Job,
    PairJob,
    PretrainJob,
    ScoringJob,
    read_job,
)
from trunkline.store.attempts import Attempt, recording
from trunkline.store.evaluations import lacks_weights_for
from trunkline.store.store import Store
from trunkline.worker.charging import charging
from trunkline.worker.divergence import diverged_on_trunk, inherit_divergence


def run_job(job_file: Path, log: Path | None = None, nodes: int = 1) -> bool:
    """Do the job in a file, and say whether there was anything to do."""
    job = read_job(job_file)
    store, identity = Store(job.store), job.identity
    store.create()
    steering.apply(job.steering)
    say(f"{job.label} ({identity[:12]})")
    # Before the lock too: on NFS a retry can come for a job that did finish.
    if not _is_done(store, job):
        with store.lock(identity):
            # Another workflow, or a job that outlived its head process, may have finished it.
            if not _is_done(store, job):
                name = str(log.absolute()) if log else None
                attempt = Attempt(identity, job.label, job.device, job.devices, name, job.uses)
                with recording(store, attempt) as folder, charging(job, folder):
                    _carry_out(job, job_file, folder, nodes)
                return True
    say("already in the store")
    return False


def _is_done(store: Store, job: Job) -> bool:
    if isinstance(job, ScoringJob):
        from trunkline.worker.scoring import is_scored

        return is_scored(job)
    if isinstance(job, PretrainJob | FinetuneJob) and job.again_for and store.has(job.identity):
        return not lacks_weights_for(store, job.identity, job.again_for)
    return store.has(job.identity)


def _carry_out(job: Job, job_file: Path, folder: Path, nodes: int) -> None:
    if isinstance(job, DataJob):
        from trunkline.data.prepare import prepare

        prepare(job)
    elif isinstance(job, FetchJob):
        from trunkline.data.fetch import fetch

        fetch(job)
    elif isinstance(job, CheckJob):
        from trunkline.evaluate.check import check

        check(job)
    elif isinstance(job, ScoringJob):
        from trunkline.worker.scoring import run_scoring

        run_scoring(job, job_file, folder)
    elif isinstance(job, PairJob):
        from trunkline.trial.jobs import run_pair

        run_pair(job, folder, nodes)
    elif isinstance(job, FinetuneJob):
        from trunkline.trial.jobs import run_finetune

        run_finetune(job, folder, nodes)
    elif diverged_on_trunk(job):
        inherit_divergence(job)
    elif job.recipe.trainer:
        from trunkline.worker.trainer_command import run_command

        run_command(job, folder)
    else:
        with following(job, job.label, job.identity, job.recipe.plain(), folder / points.FILE):
            _pretrain(job, job_file, folder, nodes)


def _pretrain(job: PretrainJob, job_file: Path, folder: Path, nodes: int) -> None:
    if job.ranks > 1:
        module = "trunkline.worker.watched_rank" if job.snapshot else "trunkline.worker.rank"
        command = module_command(module, job_file.absolute(), folder)
        Spawn(command, job.ranks, job.threads, {}, job.place, nodes).run(folder)
    elif job.snapshot:
        from trunkline.worker.watched_rank import train_watched

        train_watched(job, job_file, folder)
    else:
        rank = large_module("trunkline.worker.rank")
        # The run before and its trainer hold each other, so only a collection frees their memory.
        gc.collect()
        rank.train_here(job, folder)
