"""Lines for a job's log, so that `tail -f` shows how far a long job has come."""

import json
import os
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

REPORT_SECONDS = 5.0
# Names a file for the latest report, which `trunkline status` reads.
FILE_VARIABLE = "TRUNKLINE_PROGRESS"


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
        left = (self.total - done) / rate if rate > 0 else None if done < self.total else 0.0
        parts = [f"{self.unit} {done:,}/{self.total:,}", detail, f"{rate:,.1f}/s", time_left(left)]
        say("  ".join(part for part in parts if part))
        if name := os.environ.get(FILE_VARIABLE):
            at = {
                "unit": self.unit,
                "done": done,
                "total": self.total,
                "seconds_left": left,
            }
            with suppress(OSError):
                Path(f"{name}.new").write_text(json.dumps(at))
                Path(f"{name}.new").replace(name)
