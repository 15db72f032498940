"""Whether a job should save its work and stop: its time is nearly up, or the user pressed Ctrl-C.

A cluster job sets its deadline by the end that Slurm gives it. Slurm's warning, SIGURG, brings it
forward where it arrives, but under cgroups a signal reaches only a step's top process. (USR1 and
TERM would kill the Snakemake that the job runs in.) A job passes SIGURG on to its own ranks.
"""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# In the environment, so that a job's child processes have it too.
VARIABLE = "TRUNKLINE_DEADLINE"
END_VARIABLE, SQUEUE_SECONDS = "SLURM_JOB_END_TIME", 30
# In a launch's folder. It is there from the start, since NFS would remember that it was not, and
# the head writes into it when the user presses Ctrl-C.
STOP_FILE = "stop"

# Set once the user has asked this job to stop.
stop_requested = threading.Event()


def parse_seconds(text: str) -> int | None:
    """Convert Slurm's [days-][hours:]minutes:seconds to seconds, and "infinite" to None."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not found:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def slurm_seconds_left() -> float | None:
    """Find the time until Slurm ends this job. Before Slurm 23, only squeue tells it."""
    end, job = os.environ.get(END_VARIABLE, ""), os.environ.get("SLURM_JOB_ID")
    if end.isdecimal():
        return int(end) - time.time()
    if job:
        with suppress(OSError, subprocess.TimeoutExpired):
            query = ["squeue", "--noheader", "--jobs", job, "--format", "%L"]
            done = subprocess.run(query, capture_output=True, text=True, timeout=SQUEUE_SECONDS)
            return parse_seconds(done.stdout.strip())
    return None


def set_deadline(seconds: float) -> None:
    os.environ[VARIABLE] = repr(time.time() + seconds)


def heed_warnings() -> None:
    """Make SIGURG, the warning that time is nearly up, move the deadline to now."""
    signal.signal(signal.SIGURG, lambda *_: set_deadline(0))


def time_is_up() -> bool:
    is_past = VARIABLE in os.environ and time.time() >= float(os.environ[VARIABLE])
    return is_past or stop_requested.is_set()


def _on_ctrl_c(*_: object) -> None:
    if stop_requested.is_set():
        raise KeyboardInterrupt
    stop_requested.set()


def defers_ctrl_c() -> bool:
    return signal.getsignal(signal.SIGINT) is _on_ctrl_c


@contextmanager
def saving_on_ctrl_c() -> Iterator[None]:
    """Let a first Ctrl-C stop a run as its deadline would, and a second stop it at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, _on_ctrl_c)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
