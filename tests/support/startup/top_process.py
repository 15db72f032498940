"""Stand between Slurm and a step's task, so that signals behave as under proctrack/cgroup.

There a warning reaches only a step's top process, and the end of the job reaches all. The first
start is slow, as on a busy file system, and notes when Slurm will end the job.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

SLOW_START_SECONDS = 15

note, *command = sys.argv[1:]
if not Path(note).exists():
    query = ["squeue", "--noheader", "--format=%e", "--jobs", os.environ["SLURM_JOB_ID"]]
    Path(note).write_bytes(
        subprocess.check_output(query, env=os.environ | {"SLURM_TIME_FORMAT": "%s"})
    )
    time.sleep(SLOW_START_SECONDS)
task = subprocess.Popen(command, start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: os.killpg(task.pid, signal.SIGKILL))
sys.exit(task.wait())
