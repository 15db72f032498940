"""A rank that runs a user's functions, in a process whose files are watched.

With several ranks, each starts as `python -m trunkline.worker.watched_rank`, with the arguments of
`worker.rank`. So the watch is on the rank's own node.
"""

import sys
import tempfile
from pathlib import Path

from trunkline.base.processes import child_process, module_command, supervise, thread_limits
from trunkline.data.fetch import pinned_cache
from trunkline.spec.jobs import read_job
from trunkline.spec.training_jobs import PretrainJob
from trunkline.watch.judge import Judge
from trunkline.watch.watcher import Watcher


def train_watched(
    job: PretrainJob, job_file: Path, folder: Path, rank: int = 0, local_rank: int = 0
) -> None:
    assert job.snapshot
    metrics = job.metrics_snapshot.path if job.metrics_snapshot else None
    judge = Judge(job.snapshot, job, [job_file, *filter(None, [job.start_folder, metrics])])
    command = module_command("trunkline.worker.rank", job_file.absolute(), folder, rank, local_rank)
    name = f"rank {rank}" if job.ranks > 1 else "the run"
    with Watcher(judge.answer) as watcher:
        cache = pinned_cache(job.hub_models, Path(tempfile.mkdtemp(dir=folder)))
        variables = watcher.variables(thread_limits(job.threads) | cache)
        supervise({name: (command, variables)}, folder, job.place, watcher.enter_child)


def main(job_file: str, folder: str, rank: str, local_rank: str) -> None:
    with child_process(Path(folder)):
        job = read_job(Path(job_file))
        assert isinstance(job, PretrainJob)
        train_watched(job, Path(job_file), Path(folder), int(rank), int(local_rank))


if __name__ == "__main__":
    main(*sys.argv[1:])
