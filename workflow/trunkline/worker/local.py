"""The body of a job without Slurm: one trunk's runs in turn, on GPUs that no other job has.

Jobs on one workstation share its GPUs through a lock file for each card. A job waits until it holds
as many as it has ranks, and hides the others from its processes. On a cluster Slurm shares out the
GPUs, and `task.py` is the body of a job.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import Timeout

from trunkline.base.cards import VISIBLE, visible_cards
from trunkline.base.errors import StoppedError
from trunkline.base.locks import flock
from trunkline.base.progress import say
from trunkline.spec.jobs import read_job
from trunkline.store.roots import launch_lock
from trunkline.store.store import Store
from trunkline.worker.runner import run_job

POLL_SECONDS = 0.2


def _take(count: int, total: int, folder: Path, held: ExitStack) -> list[int]:
    """Lock `count` of the `total` cards as they come free, and return their numbers."""
    taken: list[int] = []
    # One job gathers at a time, or two could each hold half of what they need for ever.
    with flock(folder / "cards.lock"):
        while True:
            for number in sorted(set(range(total)) - set(taken)):
                with suppress(Timeout):
                    held.enter_context(flock(folder / f"card-{number}.lock", seconds=0))
                    taken.append(number)
                if len(taken) == count:
                    return sorted(taken)
            time.sleep(POLL_SECONDS)


@contextmanager
def free_cards(count: int, folder: Path) -> Iterator[None]:
    """Wait until this many GPUs are free, and let this process and its children see only those.

    A GPU is taken by a lock in `folder`, which the system frees when its holder dies.
    """
    cards = visible_cards()
    with ExitStack() as held:
        # With too few, opening the device says what is missing.
        if len(cards) >= count:
            numbers = _take(count, len(cards), folder, held)
            os.environ[VISIBLE] = ",".join(cards[number] for number in numbers)
            say(f"on GPU {os.environ[VISIBLE]}")
        yield


def run_on_this_machine(job_files: list[Path], log: Path | None) -> None:
    """Do the jobs, and stop at the first that fails, since each continues the one before."""
    first, *later = job_files
    job = read_job(first)
    if job.root and not Store(job.store).is_locked(launch_lock(job.root)):
        raise StoppedError("the workflow was killed before this job began")
    # A pair has the machine to itself, and a user's command in it may want every card.
    shares_cards = job.SHARES_THE_MACHINE and job.device == "cuda"
    with free_cards(job.ranks, first.parent) if shares_cards else nullcontext():
        run_job(first, log)
        for job_file in later:
            if log:
                _link_log(log, first.stem, job_file.stem)
            run_job(job_file, log)


def _link_log(log: Path, first: str, identity: str) -> None:
    """Let the log, which is named for the first run, be found by a later run's identity too."""
    # A retry finds the link there, and some file systems have no links.
    with suppress(OSError):
        log.with_name(log.name.replace(first, identity)).symlink_to(log.name)
