"""A single fine-tune: it validates, saves its state, resumes, and keeps its weights.

The arms of a pair do none of that. A state holds only what training changes, with the optimizer's
state and the random generators. If the run validates, it keeps a copy of the weights from the step
with the lowest validation loss, and those are the ones that are stored.
"""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trunkline.base.errors import InputError, RanOutError
from trunkline.base.progress import say
from trunkline.plan.tuning import smaller
from trunkline.spec.training_jobs import FinetuneJob
from trunkline.store import steplog
from trunkline.store.entries import (
    CHECKSUMS,
    check_entry,
    new_entry,
    read_json,
    write_json,
)
from trunkline.store.steplog import Step, best_validation, long_row_words
from trunkline.store.store import Store
from trunkline.train.checkpoints import Checkpoints, written_together
from trunkline.train.device import device_name
from trunkline.train.finetune import Finetuning
from trunkline.train.finetuned_weights import write_weights
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.train.parallel.tensors import in_files, local, read_state, save_tensors

# Before the names of the best step's weights in a saved state.
PREFIX = "best."


class BestStep:
    """A fine-tune's validation losses, and its weights from the step with the lowest."""

    def __init__(self, trained: Callable[[], dict[str, Tensor]]) -> None:
        """`trained` gives this rank's part of what training changes."""
        self._trained = trained
        # By step. The loss at step 0 is the base model's.
        self.losses: dict[int, float | None] = {}
        self._weights: dict[str, Tensor] = {}

    def as_result(self) -> dict[str, Any]:
        return {"steps": list(self.losses), "losses": list(self.losses.values())}

    def add(self, step: int, loss: float) -> None:
        self.losses[step] = loss if math.isfinite(loss) else None
        best = best_validation(self.as_result())
        if not (best and best.step == step):
            return
        # One by one, so that the host never holds two copies of the model.
        for name, tensor in self._trained().items():
            self._weights[name] = tensor.to("cpu", copy=True)

    def state(self) -> dict[str, Tensor]:
        return {PREFIX + name: tensor for name, tensor in self._weights.items()}

    def load(self, tensors: Mapping[str, Tensor], result: Mapping[str, Any]) -> None:
        self.losses = dict(zip(result["steps"], result["losses"], strict=True))
        own = (name for name in tensors if name.startswith(PREFIX))
        self._weights = {name.removeprefix(PREFIX): tensors[name].clone() for name in own}

    @torch.no_grad()
    def restore(self) -> None:
        """Put the best step's weights back into the model."""
        for name, tensor in self._trained().items() if self._weights else ():
            tensor.copy_(self._weights[name])


STEPS, VALIDATION = "steps.json", "validation.json"


class RankState(NamedTuple):
    """One rank's part of a saved state."""

    shards: dict[str, Tensor]
    generators: dict[str, Tensor]
    steps: list[Step]
    validation: dict[str, Any] | None


class SingleRun:
    def __init__(self, run: Finetuning, job: FinetuneJob) -> None:
        self.run, self.job, self.ranks = run, job, run.ranks
        self.trainer = run.new_trainer(run.recipe.last_step(run.planned_steps))
        self.checkpoints = Checkpoints(job, run.ranks, device_name(run.device))
        if run.recipe.stop_after:
            states = self.checkpoints.states
            states.last_step = states.fork = run.recipe.last_step(run.planned_steps)
        self.validated = run.recipe.validated_steps(run.planned_steps)
        self.best = BestStep(self._trained)
        self.steps: list[Step] = []
        # Replicas hold the same weights, so only the first saves them.
        self.owner = self.ranks.rank if run.recipe.parallel == "fsdp2" else 0

    def _trained(self) -> dict[str, Tensor]:
        """Collect the tensors that training changes. Frozen weights are not saved."""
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
            shards = self._trained() | self.trainer.optimizer.state() | self.best.state()
            for number, tensors in enumerate(in_files(shards.items())):
                save_tensors(tensors, folder / f"shard-{rank}-{number}.safetensors")
        generators = {name: source.get_state() for name, source in self._generators().items()}
        save_tensors(generators, folder / f"random-{rank}.safetensors")
        if self.ranks.first:
            write_json(folder / STEPS, [vars(step) for step in self.steps])
            write_json(folder / VALIDATION, self.best.as_result())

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
        validation = read_json(folder, VALIDATION) if self.validated else None
        return RankState(shards, read_state(folder / generators), steps, validation)

    def resume(self) -> None:
        state = self.checkpoints.resume(self._read_state)
        if state is None:
            return
        for name, tensor in self._trained().items():
            tensor.copy_(state.shards[name])
        for name, source in self._generators().items():
            source.set_state(state.generators[name])
        if state.validation:
            self.best.load(state.shards, state.validation)
        self.steps = state.steps
        self.trainer.step = len(state.steps)
        self.trainer.optimizer.load(state.shards, self.trainer.step)

    def _validate(self, step: int) -> float | None:
        optimizer = self.trainer.optimizer
        with (
            optimizer.averages_swapped_in()
            if isinstance(optimizer, TorchOptimizers)
            else nullcontext()
        ):
            loss = self.run.validation_loss(self.trainer)
            self.best.add(step, loss)
        say(f"step {step:,}: validation loss {loss:.4f}")
        return self.best.losses[step]

    def train(self, folder: Path) -> None:
        if self.validated and not self.best.losses:
            self._validate(0)
        # An attempt that was killed may not have shown all that it saved.
        if self.job.is_shown_live and self.ranks.first:
            for earlier in self.steps:
                steplog.append(folder, earlier)
        for step in self.run.steps(self.trainer):
            if step.step in self.validated and not step.diverged:
                step = replace(step, val_loss=self._validate(step.step))
            self.steps.append(step)
            if self.ranks.first:
                steplog.append(folder, step)
            if not step.diverged:
                self.checkpoints.after_step(step.step, self._write_state)


def run_single(run: Finetuning, job: FinetuneJob, folder: Path) -> dict[str, Any]:
    """Train the job's recipe, keep its weights, and return the result for its record."""
    single = None
    try:
        single = SingleRun(run, job)
        single.resume()
        single.train(folder)
    except torch.OutOfMemoryError:
        rows = smaller(job, run.tuning) if single else None
        if rows:
            raise RanOutError(json.dumps({"most_rows": rows})) from None
        step = single.trainer.attempted if single else 0
        row = f" {long_row_words(step, run.longest_row(step))}" if step else ""
        lower = "Lower batch_size and raise accumulation"
        raise InputError(
            f"{job.place}: this does not fit the GPU's memory.{row} "
            f"{'Lower max_length' if run.tuning.micro_batch == 1 else lower}, or use "
            '"loss: chunked_nll", "lora", or more ranks of "parallel: fsdp2".'
        ) from None
    result = steplog.as_result(single.steps)
    if isinstance(single.trainer.optimizer, TorchOptimizers):
        single.trainer.optimizer.swap_in_averages()
    if single.validated:
        result |= {"validation": single.best.as_result(), "validation_rows": run.held_out.counts}
        single.best.restore()
        if run.recipe.stop_after and run.ranks.first:
            single.checkpoints.states.leave_the_last()
    if result["status"] == "completed" and job.keep.weights != "none":
        weights = Store(job.store).staged_weights(job.identity)
        with written_together(new_entry(weights), run.ranks) as entry:
            write_weights(single.trainer.model, run.recipe, run.origin, run.ranks, entry)
    sizes = {"rows": run.rows.counts, "sequences": len(run.rows)}
    sizes["planned_steps"] = run.planned_steps
    if run.rows.is_only_text:
        sizes["only_text"] = True
    resumed = {"resumed_from": single.checkpoints.start or None}
    if run.device.type == "cuda":
        result["used"] = run.tuning._asdict()
    return {**result, **sizes, **resumed, "earlier": single.checkpoints.earlier}
