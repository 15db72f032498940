"""Takes one gradient of each job in a folder, on real ranks: `python on_ranks.py FOLDER RANKS`."""

import functools
import re
import sys
from pathlib import Path

import peft  # noqa: F401  Imported once, before the ranks fork.
import torch
from torch import distributed

from trunkline.base.processes import child_process, supervise
from trunkline.spec.jobs import read_job
from trunkline.train.device import open_device
from trunkline.train.models import lora
from trunkline.train.parallel.process_group import joined
from trunkline.train.parallel.tensors import whole
from trunkline.train.pretrained import Loading
from trunkline.trial.finetune_arm import open_run

ANONYMOUS = []


def note_memory():
    ANONYMOUS.append(int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]))


def watched(fill):
    """Memory is highest when a part has just been filled, before it is sharded."""
    return lambda *arguments: (fill(*arguments), note_memory())


def observe(job, ranks, device):
    run = open_run(job, job.recipe, device, ranks)
    ANONYMOUS.clear()
    note_memory()
    trainer = run.new_trainer(2)
    loading_kib = ranks.gathered([max(ANONYMOUS) - ANONYMOUS[0]])[:, 0]
    if job.recipe.lora:
        # Half of the adapters start at zero, which leaves the other half no gradient.
        trainer.update(run.batches(2))
    adapters = lora.adapter_weights(trainer.model)
    batches, world = run.batches(1), distributed.group.WORLD._get_backend(device)
    before = world._get_sequence_number_for_group()
    loss = trainer.backward(batches)
    collectives = world._get_sequence_number_for_group() - before
    weights = trainer.weights
    gradients = {name: whole(weight.grad).cpu().clone() for name, weight in weights.items()}
    norm = trainer.clip()
    return {
        "loss": loss.cpu(),
        "gradients": gradients,
        "norm": norm.cpu(),
        "clipped": torch.cat([whole(weight.grad).flatten() for weight in weights.values()]).cpu(),
        "adapters": {name: weight.cpu() for name, weight in adapters.items()},
        "collectives": collectives,
        "counts": torch.tensor(ranks.gathered([batch.count for batch in batches])),
        "loading_kib": torch.tensor(loading_kib),
    }


def rank_main(folder, rank, count):
    with child_process(folder):
        jobs = {path: read_job(path) for path in sorted(folder.glob("*.job"))}
        device = open_device(next(iter(jobs.values())).device, 1, "", index=rank)
        with joined(rank, count, device, folder / "rendezvous") as ranks:
            for path, job in jobs.items():
                found = observe(job, ranks, device)
                if ranks.first:
                    torch.save(found, path.with_suffix(".pt"))


if __name__ == "__main__":
    Loading._fill = watched(Loading._fill)
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    ranks = {f"rank {n}": functools.partial(rank_main, folder, n, count) for n in range(count)}
    supervise(ranks, folder, "")
