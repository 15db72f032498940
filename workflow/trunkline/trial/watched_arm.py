"""A rank whose rewards are the user's code: `python -m trunkline.trial.watched_arm`.

It takes the arguments of `arm.py`, and runs that in a child whose files are watched. So with
several ranks, the watch is on each rank's own node.
"""

import sys
import tempfile
from pathlib import Path

from trunkline.base.processes import child_process, supervise
from trunkline.data.fetch import pinned_cache
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.trial.folder import read_trial
from trunkline.watch.judge import Judge
from trunkline.watch.watcher import Watcher


def main(folder: Path, rank: str, local_rank: str) -> None:
    with child_process(folder):
        job = read_trial(folder).job
        assert isinstance(job, FinetuneJob) and job.snapshot
        command = [sys.executable, "-m", "trunkline.trial.arm", str(folder), rank, local_rank]
        name = f"rank {rank}" if job.ranks > 1 else "the run"
        with Watcher(Judge(job.snapshot, job, [folder.parent]).answer) as watcher:
            cache = pinned_cache(job.listed_models, Path(tempfile.mkdtemp(dir=folder)))
            child = (command, watcher.variables(cache))
            supervise({name: child}, folder, job.place, watcher.enter_child)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
