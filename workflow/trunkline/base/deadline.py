"""Whether a cluster job should save its work and stop.

Slurm's warning is SIGURG, since USR1 and TERM would kill the Snakemake that the job runs in. The
signal can be lost, or come before anyone listens, so a clock backs it up.
"""

import os
import signal
import time

# In the environment, so that a job's child processes have it too.
VARIABLE = "TRUNKLINE_DEADLINE"


def set_deadline(seconds: float) -> None:
    os.environ[VARIABLE] = repr(time.time() + seconds)


def heed_warnings() -> None:
    signal.signal(signal.SIGURG, lambda *_: set_deadline(0))


def time_is_up() -> bool:
    return VARIABLE in os.environ and time.time() >= float(os.environ[VARIABLE])
