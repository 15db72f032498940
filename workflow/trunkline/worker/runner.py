"""Doing one job, unless the store already has its result."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from trunkline.base import deadline, steering
from trunkline.base.errors import OutOfTimeError, RanOutError, StoppedError
from trunkline.base.processes import empty_mailbox, module_command
from trunkline.base.progress import say
from trunkline.base.spawn import RENDEZVOUS, Spawn
from trunkline.base.startup import large_module, release_memory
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
    write_job,
)
from trunkline.store.attempts import Attempt, recording
from trunkline.store.evaluations import known_overlap, lacks_weights_for
from trunkline.store.prepared import prepared_meta
from trunkline.store.states import RunStates
from trunkline.store.store import Store
from trunkline.worker.charging import charging
from trunkline.worker.divergence import diverged_on_trunk, inherit_divergence

STOPPED = "stopped by Ctrl-C"


def run_job(job_file: Path, log: Path | None = None, nodes: int = 1) -> bool:
    """Do the job in a file, and say whether there was anything to do."""
    job = read_job(job_file)
    store, identity = Store(job.store), job.identity
    store.create()
    steering.apply(job.steering)
    say(f"{job.label} ({identity[:12]})")
    if deadline.stop_requested.is_set():
        raise StoppedError(STOPPED)
    # Before the lock too: on NFS a retry can come for a job that did finish.
    if not _is_done(store, job):
        with store.lock(identity):
            store.settle(identity)
            # Another workflow, or a job that outlived its head process, may have finished it.
            if not _is_done(store, job):
                name = str(log.absolute()) if log else None
                needs = job.uses, job.holds, job.root, job.section
                attempt = Attempt(identity, job.label, job.device, job.devices, name, *needs)
                with recording(store, attempt) as folder:
                    _try_functions(job)
                    with _stoppable(job), charging(job, folder):
                        _carry_out(job, job_file, folder, nodes)
                if _is_done(store, job):
                    store.retire_lock(identity)
                return True
    say("already in the store")
    return False


def _try_functions(job: Job) -> None:
    for trial in job.trials if isinstance(job, PretrainJob | FinetuneJob) else ():
        from trunkline.worker.scoring import try_out

        with _stoppable(trial):
            try_out(trial.model_copy(update={"root": job.root, "section": job.section}))


@contextmanager
def _stoppable(job: Job) -> Iterator[None]:
    """Let Ctrl-C stop a job. One that can save a state does that first."""
    try:
        with deadline.saving_on_ctrl_c() if job.saves_when_told else nullcontext():
            yield
    except KeyboardInterrupt:
        raise StoppedError(STOPPED) from None
    except OutOfTimeError:
        if not deadline.stop_requested.is_set():
            raise
        states = []
        if isinstance(job, PretrainJob | FinetuneJob):
            states = RunStates(Store(job.store), job.recipe).usable()
        saved = f": saved at step {states[0].step:,}" if states else ""
        raise StoppedError(STOPPED + saved) from None


def is_stored(job: Job) -> bool:
    """Whether this machine sees all that a job, which has ended well, has put into the store."""
    store = Store(job.store)
    if isinstance(job, DataJob):
        return job.is_a_step or job.satisfied_by(prepared_meta(store, job.identity))
    if isinstance(job, CheckJob):
        return all(known_overlap(store, identity) is not None for identity in job.evaluations)
    return isinstance(job, FetchJob) or getattr(job, "pilot", False) or _is_done(store, job)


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
        _pretrain(job, job_file, folder, nodes)


def _pretrain(job: PretrainJob, job_file: Path, folder: Path, nodes: int) -> None:
    """Train a sweep's run. If a card runs out of memory, all ranks start again with fewer rows."""
    if job.hub_models:
        from trunkline.data.fetch import fetch_models

        fetch_models(job)
    while True:
        try:
            with following(job, job.label, job.identity, job.recipe.plain(), folder / points.FILE):
                _start_ranks(job, job_file, folder, nodes)
            return
        except RanOutError as error:
            job = job.model_copy(update=json.loads(str(error)))
        finally:
            release_memory()
        say(f"out of memory, so trying again with at most {job.most_rows} rows in a pass")
        empty_mailbox(folder)
        for name in (RENDEZVOUS, points.FILE):
            (folder / name).unlink(missing_ok=True)
        job_file = folder / "job.json"
        write_job(job_file, job)


def _start_ranks(job: PretrainJob, job_file: Path, folder: Path, nodes: int) -> None:
    if job.ranks > 1:
        module = "trunkline.worker.watched_rank" if job.snapshot else "trunkline.worker.rank"
        command = module_command(module, job_file.absolute(), folder)
        Spawn(command, job.ranks, job.threads, {}, job.place, nodes).run(folder)
    elif job.snapshot:
        from trunkline.worker.watched_rank import train_watched

        train_watched(job, job_file, folder)
    else:
        large_module("trunkline.worker.rank").train_here(job, folder)
