"""One rank's process: `python -m trunkline.worker.rank JOB_FILE FOLDER RANK LOCAL_RANK`."""

import sys
from pathlib import Path

import torch

from trunkline.base.errors import InputError
from trunkline.base.processes import child_process, silence
from trunkline.spec.jobs import PretrainJob, read_job
from trunkline.train.compiling import share_kernels
from trunkline.train.device import open_device
from trunkline.train.pilot import pilot
from trunkline.train.pretrain import Pretraining, pretrain
from trunkline.train.process_group import joined
from trunkline.train.user_code import from_snapshot


def train_here(job: PretrainJob, folder: Path, rank: int = 0, local_rank: int = 0) -> None:
    recipe = job.recipe
    if recipe.compile:
        share_kernels()
    device = open_device(recipe.device, job.threads, job.place, recipe.deterministic, local_rank)
    with (
        from_snapshot(job),
        joined(rank, recipe.world_size, device, folder / "rendezvous") as ranks,
    ):
        try:
            run = Pretraining(job, device, ranks)
            if job.pilot:
                pilot(run)
            else:
                pretrain(run, folder if job.is_shown_live else None)
        except torch.OutOfMemoryError:
            raise InputError(
                f"{job.place}: a micro_batch of {recipe.micro_batch} does not fit this GPU's "
                "memory. Lower it."
            ) from None


def main(job_file: str, folder: str, rank: str, local_rank: str) -> None:
    with child_process(Path(folder)):
        job = read_job(Path(job_file))
        assert isinstance(job, PretrainJob)
        if int(rank):
            silence()
        train_here(job, Path(folder), int(rank), int(local_rank))


if __name__ == "__main__":
    main(*sys.argv[1:])
