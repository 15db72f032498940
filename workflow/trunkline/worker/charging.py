"""Charging an attempt to its sweep's budget, and stopping it when that is used up.

Each attempt has a file in the budget's ledger, which a thread rewrites with the steps and hours so
far. So an attempt that is killed is still charged, up to its last heartbeat.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trunkline.base import deadline
from trunkline.base.errors import OutOfTimeError, TrunklineError
from trunkline.spec.scoring_jobs import ScoringJob
from trunkline.spec.training_jobs import RunJob
from trunkline.store.attempts import HEARTBEAT_SECONDS
from trunkline.store.entries import write_json
from trunkline.store.ledger import LedgerEntry, entries, ledger_path
from trunkline.store.store import Store


class Charge:
    """One attempt's entry in the ledger."""

    def __init__(
        self,
        job: RunJob,
        attempt: Path,
        saved_step: Callable[[], int],
        last_step: Callable[[], int],
    ) -> None:
        assert job.allowance
        self.job, self.allowance, self.progress = job, job.allowance, attempt / "progress.json"
        self.store, self.began = Store(job.store), time.monotonic()
        self.path = ledger_path(self.store, job.allowance.ledger) / f"{uuid.uuid4().hex}.json"
        self._saved_step, self._last_step = saved_step, last_step
        self.start = self.reached = saved_step()
        self.steps = max(self.start, last_step())

    def spent(self) -> float:
        unit = self.allowance.budget.unit
        return float(sum(entry[unit] for entry in entries(self.store, self.allowance.ledger)))

    def write(self, failed: bool | None = None, finished: bool = False) -> None:
        """Rewrite the entry with the tokens and hours so far. `failed` is None while it runs."""
        with suppress(OSError, ValueError):
            at = json.loads(self.progress.read_text())
            self.reached = max(self.reached, at["done"] if at["unit"] == "step" else self.steps)
        self.reached = min(self.steps, max(self.reached, self._saved_step()))
        if finished:
            self.reached = max(self.start, min(self.steps, self._last_step()))
        entry = {"identity": self.job.identity, "pilot": self.job.pilot, "failed": failed}
        tokens = (self.reached - self.start) * self.job.step_tokens
        hours = self.job.devices * (time.monotonic() - self.began) / 3600
        write_json(self.path, entry | {"tokens": tokens, "gpu_hours": hours})


@contextmanager
def charging_hours(job: ScoringJob) -> Iterator[None]:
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
def charging_steps(charge: Charge) -> Iterator[None]:
    """Charge the steps and the time of training, and stop it once the budget is spent."""
    job, allowance = charge.job, charge.allowance
    budget, ended = allowance.budget, threading.Event()
    needed = (charge.steps - charge.start) * job.step_tokens if budget.tokens else 0
    spent = charge.spent()
    if spent + needed > budget.amount:
        raise allowance.used_up(job.place, spent)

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
            raise allowance.used_up(job.place, spent) from None
        raise
    finally:
        ended.set()
        heart.join()
        with suppress(TrunklineError):
            charge.write(failed, finished)
