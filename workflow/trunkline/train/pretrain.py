"""One run of a horizon sweep: take the latest state, train to the fork, save, decay, evaluate."""

import math
import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.data.stream import Samples, map_tokens, windows
from trunkline.errors import InputError, warn
from trunkline.plan.jobs import PretrainJob
from trunkline.progress import Progress, say
from trunkline.store.entries import DamagedEntryError, check_entry, remove_entry
from trunkline.store.prepared import require_prepared
from trunkline.store.states import RunStates
from trunkline.store.store import Store
from trunkline.train.device import autocast, device_name, open_device
from trunkline.train.llama import Llama
from trunkline.train.loop import Batch, Trainer, save_tensors
from trunkline.train.loss import chunked_nll, plain_nll

STATE_FILE = "state.safetensors"
# A run can blow up and stay finite. Ending at twice the loss of a uniform guess counts too.
DIVERGED_OVER_UNIFORM = 2.0


class Pretraining:
    def __init__(self, job: PretrainJob) -> None:
        self.job, self.recipe = job, job.recipe
        recipe = job.recipe
        self.store = Store(job.store)
        self.states = RunStates(self.store, recipe)
        self.device = open_device(recipe.device, job.threads, job.place, recipe.deterministic)
        self.data, meta = require_prepared(self.store, recipe.data.identity)
        self.samples = Samples(map_tokens(self.data, "train"), recipe.model.context, recipe.seed)
        if not self.samples.count:
            raise InputError(f"{job.place}.data: the corpus is too small to fill one context")
        self.model = Llama(recipe.model, meta["vocab_size"]).initialize(recipe.seed).to(self.device)
        built = sum(weight.numel() for weight in self.model.parameters())
        if built != recipe.parameters:
            raise InputError(
                f"{job.place}: the model has {built:,} parameters with this tokenizer, "
                f"and the recipe says {recipe.parameters:,}"
            )
        self.trainer = Trainer(
            self.model, self.summed_loss, recipe.optimizer, recipe.precision, recipe.wsd.steps
        )

    def summed_loss(self, batch: Batch) -> Tensor:
        hidden, head = self.model(batch.inputs), self.model.embed_tokens
        if self.recipe.loss == "nll":
            return plain_nll(head(hidden), batch.targets)
        return chunked_nll(hidden, head.weight, batch.targets, self.recipe.loss_chunk, masked=False)

    def _batch(self, rows: NDArray[np.int64]) -> Batch:
        tokens = torch.from_numpy(rows).to(self.device, non_blocking=True)
        return Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:].numel())

    def batches(self, step: int) -> list[Batch]:
        size, micro = self.recipe.batch_size, self.recipe.micro_batch
        rows = self.samples.take((step - 1) * size, size)
        return [self._batch(rows[first : first + micro]) for first in range(0, size, micro)]

    def resume(self) -> None:
        for state in self.states.usable():
            try:
                check_entry(state.path)
                self.trainer.load(state.path / STATE_FILE)
            except (DamagedEntryError, FileNotFoundError) as error:
                warn(f"{error}. Going back to an earlier state.")
                remove_entry(state.path)
            else:
                say(f"continuing from step {state.step:,}")
                return

    def train(self) -> None:
        wsd, trainer = self.recipe.wsd, self.trainer
        saved = time.monotonic()
        for step in trainer.run(self.batches, wsd.factor):
            if step == wsd.fork or time.monotonic() - saved >= self.job.checkpoint_seconds:
                if trainer.diverged_at():
                    return
                with self.states.new(step) as folder:
                    trainer.save(folder / STATE_FILE)
                saved = time.monotonic()

    @torch.no_grad()
    def evaluate(self) -> tuple[float, int]:
        """Mean cross-entropy in nats over the whole validation split, and its number of targets."""
        tokens = map_tokens(self.data, "validation")
        progress = Progress("validation tokens", len(tokens) - 1)
        total, count = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for rows in windows(tokens, self.recipe.model.context, self.recipe.micro_batch):
            batch = self._batch(rows)
            with autocast(self.device, self.recipe.precision):
                total += self.summed_loss(batch)
            count += batch.count
            progress.report(count)
        return float(total) / count, count

    def outcome(self) -> dict[str, Any]:
        if step := self.trainer.diverged_at():
            # The loop notices a few steps late, and how many depends on when it looked.
            self.trainer.step = step
            return {"status": "diverged", "loss": None, "diverged_at": step}
        loss, count = self.evaluate()
        if loss <= DIVERGED_OVER_UNIFORM * math.log(self.recipe.vocab_size):
            return {"status": "completed", "loss": loss, "validation_tokens": count}
        return {"status": "diverged", "loss": None, "diverged_at": self.trainer.step}


def pretrain(job: PretrainJob) -> None:
    """Train the job's recipe and store it. The caller holds the run's lock."""
    run, recipe = Pretraining(job), job.recipe
    run.resume()
    start, began = run.trainer.step, time.monotonic()
    run.train()
    trained = time.monotonic()
    result = run.outcome() | {
        "tokens": recipe.tokens,
        "start_tokens": start * recipe.batch_tokens,
        "passes": recipe.wsd.steps * recipe.batch_size / run.samples.count,
        "threads": job.threads,
        "train_seconds": trained - began,
        "evaluation_seconds": time.monotonic() - trained,
    }
    completed = result["status"] == "completed"
    name = device_name(run.device)
    with run.store.new_run(recipe.identity, recipe.plain(), result, name) as folder:
        loss, norm = run.trainer.history.T.clone()
        save_tensors(
            {"loss": loss.clone(), "grad_norm": norm.clone()}, folder / "history.safetensors"
        )
        if completed:
            save_tensors(run.model.state_dict(), folder / "weights.safetensors")
    run.states.finish()
    say(f"loss {result['loss']:.6f}" if completed else f"diverged at step {result['diverged_at']}")
