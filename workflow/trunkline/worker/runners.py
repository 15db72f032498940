"""How each kind of job is carried out. A job names its runner in `RUNNER`.

`worker/runner.py` does what all jobs have in common, such as the lock and the record of the
attempt, and leaves the rest to the runner. A runner imports its libraries only when it starts to
work, so that a job which finds its result in the store loads none of them.
"""

import pkgutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, TypeVar

from trunkline.spec.data_jobs import DataJob, FetchJob
from trunkline.spec.jobs import Job
from trunkline.spec.scoring_jobs import CheckJob, ScoringJob
from trunkline.spec.training_jobs import FinetuneJob, PairJob, RunJob
from trunkline.store.evaluations import known_overlap, lacks_weights_for
from trunkline.store.prepared import prepared_meta
from trunkline.store.states import RunStates
from trunkline.store.steplog import longer_run
from trunkline.store.store import Store
from trunkline.worker.charging import Charge, charging_hours, charging_steps

JobT = TypeVar("JobT", bound=Job)
RunJobT = TypeVar("RunJobT", bound=RunJob)


class Runner(Generic[JobT]):
    def __init__(self, job: JobT) -> None:
        self.job, self.store = job, Store(job.store)

    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        """Do the work and store its result. `folder` is scratch space that all nodes see."""
        raise NotImplementedError

    def is_done(self) -> bool:
        """Say whether the store has its result, so that the job need not start."""
        return self.store.has(self.job.identity)

    def is_stored(self) -> bool:
        """Say whether this machine sees all that the job, which has ended well, has stored."""
        return self.is_done()

    def uses(self) -> list[str]:
        """List the data and the owners of states that `gc` must leave while it runs."""
        return self.job.uses

    def trials(self) -> list[ScoringJob]:
        """List the user's evaluations that are to be tried before it starts."""
        return []

    def saved_step(self) -> int:
        """Find the step from which another attempt would go on."""
        return 0

    def charging(self, folder: Path) -> AbstractContextManager[None]:
        """Charge what happens inside to the job's budget, if it has one."""
        return nullcontext()


def runner_of(job: Job) -> Runner[Any]:
    runner: Runner[Any] = pkgutil.resolve_name(job.RUNNER)(job)
    return runner


class FetchRunner(Runner[FetchJob]):
    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        from trunkline.data.fetch import fetch

        fetch(self.job)

    def is_stored(self) -> bool:
        return True


class DataRunner(Runner[DataJob]):
    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        from trunkline.data.prepare import prepare

        prepare(self.job)

    def is_stored(self) -> bool:
        job = self.job
        return job.is_a_step or job.satisfied_by(prepared_meta(self.store, job.identity))


class CheckRunner(Runner[CheckJob]):
    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        from trunkline.evaluate.check import check

        check(self.job)

    def is_stored(self) -> bool:
        return all(known_overlap(self.store, key) is not None for key in self.job.evaluations)


class ScoringRunner(Runner[ScoringJob]):
    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        from trunkline.worker.scoring import run_scoring

        run_scoring(self.job, job_file, folder)

    def is_done(self) -> bool:
        from trunkline.worker.scoring import is_scored

        return is_scored(self.job)

    def charging(self, folder: Path) -> AbstractContextManager[None]:
        return charging_hours(self.job) if self.job.allowance else nullcontext()


class PairRunner(Runner[PairJob]):
    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        from trunkline.trial.jobs import run_pair

        run_pair(self.job, folder, nodes)


class RunRunner(Runner[RunJobT]):
    """What the runs of all sweeps share: saved states, a budget, and training again for weights."""

    def is_done(self) -> bool:
        job, is_stored = self.job, super().is_done()
        if is_stored and job.again_for:
            return not lacks_weights_for(self.store, job.identity, job.again_for)
        return is_stored

    def is_stored(self) -> bool:
        return self.job.pilot or self.is_done()

    def uses(self) -> list[str]:
        return [*RunStates(self.store, self.job.recipe).owners, *self.job.uses]

    def trials(self) -> list[ScoringJob]:
        return self.job.trials

    def saved_step(self) -> int:
        steps = (state.step for state in RunStates(self.store, self.job.recipe).usable())
        return max((step for step in steps if step <= self.job.last_step), default=0)

    def last_step(self) -> int:
        """Find the step up to which it trains. That is 0 if its result needs no training."""
        return 0 if self.job.pilot else self.job.last_step

    def charging(self, folder: Path) -> AbstractContextManager[None]:
        if not self.job.allowance:
            return nullcontext()
        return charging_steps(Charge(self.job, folder, self.saved_step, self.last_step))


class FinetuneRunner(RunRunner[FinetuneJob]):
    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        from trunkline.trial.jobs import run_finetune

        run_finetune(self.job, folder, nodes)

    def last_step(self) -> int:
        job = self.job
        if job.keep.weights == "none" and longer_run(self.store, job.recipe):
            return 0
        if self.store.has(job.identity):
            # It may have diverged, and with epochs the plan knew only a bound.
            return len(self.store.read(job.identity).result["losses"])
        return job.last_step
