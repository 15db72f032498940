"""Hold a run after a step, so that a test can bring about a fault there and need not race it.

The gate is a folder, and `tests.support.starts.Gate` is the test's side of it.
"""

import os
import time
from pathlib import Path

from trunkline.base.deadline import time_is_up
from trunkline.base.progress import Progress

POLL_SECONDS = 0.02


def wait_at(gate, step):
    """Until the test opens the gate, or the job's time is up."""
    closed = Path(gate, f"closed-{step}")
    if not closed.exists():
        return
    Path(gate, f"held-{step}-{os.getpid()}").touch()
    while closed.exists() and not time_is_up():
        time.sleep(POLL_SECONDS)


def install(gate):
    """The loop asks whether a report is due after each step, and after any save of that step."""
    due = Progress.due

    def due_after_the_gate(progress, done):
        if progress.unit == "step":
            wait_at(gate, done)
        return due(progress, done)

    Progress.due = due_after_the_gate
