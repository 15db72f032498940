"""One rank's process: `python -m trunkline.worker.rank JOB_FILE FOLDER RANK LOCAL_RANK`.

A rank of a pretraining job opens its device, joins the others, chooses its micro-batch, and trains.
If the GPU runs out of memory, it tells `pretraining.py` with how many rows to start again. A job
with one rank and no code of the user's calls `train_here` in its own process.
"""

import json
import sys
from pathlib import Path

import torch

from trunkline.base.errors import InputError, RanOutError
from trunkline.base.processes import child_process, silence
from trunkline.base.progress import say
from trunkline.base.spawn import RENDEZVOUS
from trunkline.plan.tuning import smaller
from trunkline.spec.jobs import read_job
from trunkline.spec.training_jobs import PretrainJob
from trunkline.train.device import open_device
from trunkline.train.fast_path import settle_fast_path
from trunkline.train.models.compiling import share_kernels
from trunkline.train.parallel.process_group import joined
from trunkline.train.pilot import pilot
from trunkline.train.pretrain import Pretraining, choose_tuning, pretrain
from trunkline.train.ranks import Ranks
from trunkline.train.user_code import from_snapshot


def _train(job: PretrainJob, device: torch.device, ranks: Ranks, folder: Path) -> None:
    tuning = choose_tuning(job, device, ranks)
    try:
        run = Pretraining(job, device, ranks, tuning)
        settle_fast_path(run)
        if job.choices:
            say(", ".join(f"{key} {value}" for key, value in run.tuning._asdict().items()))
        if job.pilot:
            pilot(run)
        else:
            pretrain(run, folder if job.is_shown_live else None)
    except torch.OutOfMemoryError:
        rows = smaller(job, tuning)
        if rows:
            raise RanOutError(json.dumps({"most_rows": rows})) from None
        advice = "Lower it."
        if "micro_batch" in job.choices:
            advice = "Use a larger card, or a smaller model or context."
        raise InputError(
            f"{job.place}: a micro_batch of {tuning.micro_batch} does not fit this GPU's memory. "
            + advice
        ) from None


def train_here(job: PretrainJob, folder: Path, rank: int = 0, local_rank: int = 0) -> None:
    recipe = job.recipe
    if job.may_compile:
        share_kernels()
    device = open_device(recipe.device, job.threads, job.place, recipe.deterministic, local_rank)
    with (
        from_snapshot(job),
        joined(rank, recipe.world_size, device, folder / RENDEZVOUS) as ranks,
    ):
        _train(job, device, ranks, folder)


def main(job_file: str, folder: str, rank: str, local_rank: str) -> None:
    with child_process(Path(folder)):
        job = read_job(Path(job_file))
        assert isinstance(job, PretrainJob)
        if int(rank):
            silence()
        train_here(job, Path(folder), int(rank), int(local_rank))


if __name__ == "__main__":
    main(*sys.argv[1:])
