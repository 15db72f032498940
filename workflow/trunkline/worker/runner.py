"""Doing one job, unless the store already has its result.

This is what every job goes through: it takes the lock of its identity, looks in the store again,
records the attempt for `trunkline status`, and heeds Ctrl-C. The work is left to the job's runner.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from trunkline.base import deadline, steering
from trunkline.base.errors import OutOfTimeError, StoppedError
from trunkline.base.progress import say
from trunkline.spec.jobs import Job, read_job
from trunkline.spec.scoring_jobs import ScoringJob
from trunkline.store.attempts import Attempt, recording
from trunkline.worker.runners import runner_of

STOPPED = "stopped by Ctrl-C"


def run_job(job_file: Path, log: Path | None = None, nodes: int = 1) -> bool:
    """Do the job in a file, and say whether there was anything to do."""
    job = read_job(job_file)
    runner, identity = runner_of(job), job.identity
    store = runner.store
    store.create()
    steering.apply(job.steering)
    say(f"{job.label} ({identity[:12]})")
    if deadline.stop_requested.is_set():
        raise StoppedError(STOPPED)
    # Before the lock too: on NFS a retry can come for a job that did finish.
    if not runner.is_done():
        with store.lock(identity):
            store.settle(identity)
            # Another workflow, or a job that outlived its head process, may have finished it.
            if not runner.is_done():
                name = str(log.absolute()) if log else None
                needs = runner.uses(), job.holds, job.root, job.section
                attempt = Attempt(identity, job.label, job.device, job.devices, name, *needs)
                with recording(store, attempt) as folder:
                    _try_functions(job, runner.trials())
                    with _stoppable(job), runner.charging(folder):
                        runner.carry_out(job_file, folder, nodes)
                if runner.is_done():
                    store.retire_lock(identity)
                return True
    say("already in the store")
    return False


def _try_functions(job: Job, trials: list[ScoringJob]) -> None:
    for trial in trials:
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
        step = runner_of(job).saved_step()
        raise StoppedError(f"{STOPPED}: saved at step {step:,}" if step else STOPPED) from None
