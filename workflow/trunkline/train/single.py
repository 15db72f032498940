"""A fine-tune without a partner: it saves its state in shards, resumes, and keeps its weights."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.base.errors import InputError
from trunkline.spec.jobs import FinetuneJob
from trunkline.store import steplog
from trunkline.store.entries import (
    CHECKSUMS,
    check_entry,
    new_entry,
    read_json,
    write_json,
)
from trunkline.store.steplog import Step
from trunkline.store.store import Store
from trunkline.train.checkpoints import Checkpoints, written_together
from trunkline.train.device import device_name
from trunkline.train.finetune import Finetuning
from trunkline.train.finetuned_weights import write_weights
from trunkline.train.tensors import in_files, local, read_state, save_tensors

STEPS = "steps.json"


class RankState(NamedTuple):
    """One rank's part of a saved state."""

    shards: dict[str, Tensor]
    generators: dict[str, Tensor]
    steps: list[Step]


class SingleRun:
    def __init__(self, run: Finetuning, job: FinetuneJob) -> None:
        self.run, self.job, self.ranks = run, job, run.ranks
        self.trainer = run.new_trainer(run.recipe.steps)
        self.checkpoints = Checkpoints(job, run.ranks, device_name(run.device))
        self.steps: list[Step] = []
        # Replicas hold the same weights, so only the first saves them.
        self.owner = self.ranks.rank if run.recipe.parallel == "fsdp2" else 0

    def _trained(self) -> dict[str, Tensor]:
        """What training changes in the model. Frozen weights come from its source again."""
        trainer = self.trainer
        weights = {f"model.{name}": local(w).detach() for name, w in trainer.weights.items()}
        buffers = {f"buffer.{name}": value for name, value in trainer.model.named_buffers()}
        return weights | buffers

    def _generators(self) -> dict[str, torch.Generator]:
        generators = {"cpu": torch.default_generator}
        if self.run.device.type == "cuda":
            generators["cuda"] = torch.cuda.default_generators[self.run.device.index]
        return generators

    def _write_state(self, folder: Path) -> None:
        rank = self.ranks.rank
        if rank == self.owner:
            shards = self._trained() | self.trainer.optimizer.state()
            for number, tensors in enumerate(in_files(shards.items())):
                save_tensors(tensors, folder / f"shard-{rank}-{number}.safetensors")
        generators = {name: source.get_state() for name, source in self._generators().items()}
        save_tensors(generators, folder / f"random-{rank}.safetensors")
        if self.ranks.first:
            write_json(folder / STEPS, [vars(step) for step in self.steps])

    def _read_state(self, folder: Path) -> RankState:
        """Read this rank's files. Each rank checks only those, since a state can be very large."""
        generators = f"random-{self.ranks.rank}.safetensors"
        check_entry(folder, generators)
        shards: dict[str, Tensor] = {}
        for name in json.loads((folder / CHECKSUMS).read_text()):
            if name.startswith(f"shard-{self.owner}-"):
                check_entry(folder, name)
                shards |= read_state(folder / name)
        steps = [Step(**step) for step in read_json(folder, STEPS)]
        return RankState(shards, read_state(folder / generators), steps)

    def resume(self) -> None:
        state = self.checkpoints.resume(self._read_state)
        if state is None:
            return
        for name, tensor in self._trained().items():
            tensor.copy_(state.shards[name])
        for name, source in self._generators().items():
            source.set_state(state.generators[name])
        self.steps = state.steps
        self.trainer.step = len(state.steps)
        self.trainer.optimizer.load(state.shards, self.trainer.step)

    def train(self, folder: Path) -> None:
        for step in self.run.steps(self.trainer):
            self.steps.append(step)
            if self.ranks.first:
                steplog.append(folder, step)
            if not step.diverged:
                self.checkpoints.after_step(step.step, self._write_state)


def run_single(run: Finetuning, job: FinetuneJob, folder: Path) -> dict[str, Any]:
    """Train the job's recipe, keep its weights, and return the result for its record."""
    try:
        single = SingleRun(run, job)
        single.resume()
        single.train(folder)
    except torch.OutOfMemoryError:
        raise InputError(
            f"{job.place}: this does not fit the GPU's memory. Lower batch_size and raise "
            'accumulation, or use "loss: chunked_nll", "lora", or more ranks of "parallel: fsdp2".'
        ) from None
    result = steplog.as_result(single.steps)
    weights = Store(job.store).weights_path(job.identity)
    if run.ranks.first:
        Store(job.store).make_way(job.identity)
    if result["status"] == "completed" and job.keep.weights != "none":
        with written_together(new_entry(weights), run.ranks) as entry:
            write_weights(single.trainer.model, run.origin, run.ranks, entry)
    sizes = {"rows": run.rows.counts, "sequences": len(run.rows)}
    resumed = {"resumed_from": single.checkpoints.start or None}
    return {**result, **sizes, **resumed, "earlier": single.checkpoints.earlier}
