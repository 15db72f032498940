"""Charging an attempt to its sweep's budget, and stopping it when that is used up."""

import json
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trunkline.base import deadline
from trunkline.base.errors import OutOfTimeError, TrunklineError
from trunkline.spec.jobs import Job, PretrainJob, ScoringJob
from trunkline.store.attempts import HEARTBEAT_SECONDS
from trunkline.store.entries import write_json
from trunkline.store.ledger import LedgerEntry, entries, ledger_path
from trunkline.store.states import RunStates
from trunkline.store.store import Store
from trunkline.worker.divergence import diverged_on_trunk


class Charge:
    def __init__(self, job: PretrainJob, progress: Path) -> None:
        assert job.allowance
        self.job, self.allowance, self.progress = job, job.allowance, progress
        self.store, self.began = Store(job.store), time.monotonic()
        self.path = ledger_path(self.store, job.allowance.ledger) / f"{uuid.uuid4().hex}.json"
        self.start = self.reached = self._saved_step()
        trains = not (job.pilot or diverged_on_trunk(job))
        self.steps = job.recipe.rates.steps if trains else self.start

    def _saved_step(self) -> int:
        return max(
            (state.step for state in RunStates(self.store, self.job.recipe).usable()), default=0
        )

    def spent(self) -> float:
        unit = self.allowance.budget.unit
        return float(sum(entry[unit] for entry in entries(self.store, self.allowance.ledger)))

    def write(self, failed: bool | None = None, finished: bool = False) -> None:
        with suppress(OSError, ValueError):
            at = json.loads(self.progress.read_text())
            self.reached = max(self.reached, at["done"] if at["unit"] == "step" else self.steps)
        self.reached = min(
            self.steps, self.steps if finished else max(self.reached, self._saved_step())
        )
        entry = {"identity": self.job.identity, "pilot": self.job.pilot, "failed": failed}
        tokens = (self.reached - self.start) * self.job.recipe.batch_tokens
        hours = self.job.devices * (time.monotonic() - self.began) / 3600
        write_json(self.path, entry | {"tokens": tokens, "gpu_hours": hours})


@contextmanager
def _charging_hours(job: ScoringJob) -> Iterator[None]:
    """Charge the time of scoring. It is never stopped, since its run has been paid for."""
    assert job.allowance
    began, failed = time.monotonic(), True
    try:
        yield
        failed = False
    finally:
        hours = job.devices * (time.monotonic() - began) / 3600
        entry = LedgerEntry(identity=job.run, pilot=False, failed=failed, tokens=0, gpu_hours=hours)
        ledger = ledger_path(Store(job.store), job.allowance.ledger)
        with suppress(TrunklineError):
            write_json(ledger / f"{uuid.uuid4().hex}.json", entry)


@contextmanager
def charging(job: Job, attempt: Path) -> Iterator[None]:
    if isinstance(job, ScoringJob) and job.allowance:
        with _charging_hours(job):
            yield
        return
    if not (isinstance(job, PretrainJob) and job.allowance):
        yield
        return
    charge = Charge(job, attempt / "progress.json")
    budget, ended = job.allowance.budget, threading.Event()
    needed = (charge.steps - charge.start) * job.recipe.batch_tokens if budget.tokens else 0
    spent = charge.spent()
    if spent + needed > budget.amount:
        raise job.allowance.used_up(job.place, spent)

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with suppress(TrunklineError):
                charge.write()
            if charge.spent() > budget.amount:
                # As at the end of a job's time, the run saves and stops.
                deadline.set_deadline(0)

    charge.write()
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    failed, finished = True, False
    try:
        yield
        failed, finished = False, True
    except OutOfTimeError:
        failed = False
        spent = charge.spent()
        if spent > budget.amount:
            raise job.allowance.used_up(job.place, spent) from None
        raise
    finally:
        ended.set()
        heart.join()
        with suppress(TrunklineError):
            charge.write(failed, finished)
