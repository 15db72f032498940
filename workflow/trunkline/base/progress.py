"""Lines for a job's log, so that `tail -f` shows how far a long job has come.

`Progress` prints a count, a rate and the time left, at most every few seconds. It also writes its
latest report to a file of the job's attempt, where `trunkline status` reads it.
"""

import json
import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from typing_extensions import TypedDict

REPORT_SECONDS = 5.0
# Names a file for the latest report, which `trunkline status` reads.
FILE_VARIABLE = "TRUNKLINE_PROGRESS"


class Report(TypedDict):
    """How far a job has come."""

    unit: str
    done: int
    total: int
    seconds_left: float | None


def say(message: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {message}", flush=True)


def time_left(seconds: float | None) -> str:
    if seconds is None or seconds > timedelta.max.total_seconds() / 2:
        return "time left unknown"
    return f"{timedelta(seconds=round(seconds))} left"


class Progress:
    """Counts from `start` to `total`, with a line at most every few seconds and one at the end."""

    def __init__(self, unit: str, total: int, start: int = 0) -> None:
        self.unit, self.total, self.start = unit, total, start
        self.began = self.reported = time.monotonic()

    def due(self, done: int) -> bool:
        return done == self.total or time.monotonic() - self.reported >= REPORT_SECONDS

    def report(self, done: int, detail: str = "") -> None:
        if not self.due(done):
            return
        self.reported = time.monotonic()
        rate = (done - self.start) / max(self.reported - self.began, 1e-9)
        left = self._seconds_left(done, rate)
        parts = [f"{self.unit} {done:,}/{self.total:,}", detail, f"{rate:,.1f}/s", time_left(left)]
        say("  ".join(part for part in parts if part))
        _publish(Report(unit=self.unit, done=done, total=self.total, seconds_left=left))

    def publish(self, done: int) -> None:
        """Write the count at which the work has ended to the file that `status` reads."""
        _publish(Report(unit=self.unit, done=done, total=self.total, seconds_left=None))

    def _seconds_left(self, done: int, rate: float) -> float | None:
        if rate > 0:
            return (self.total - done) / rate
        return None if done < self.total else 0.0


def _publish(report: Report) -> None:
    """Replace the attempt's file with this report, in one step."""
    name = os.environ.get(FILE_VARIABLE)
    if not name:
        return
    draft = Path(f"{name}.new")
    with suppress(OSError):
        draft.write_text(json.dumps(report))
        draft.replace(name)
