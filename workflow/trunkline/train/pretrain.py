"""One run of a horizon sweep: take the latest state, train to the fork, save, decay, evaluate."""

import copy
import functools
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import InputError, OutOfTimeError, StalledError, warn
from trunkline.base.progress import Progress, say
from trunkline.data.run_data import RunData
from trunkline.data.stream import windows
from trunkline.spec.jobs import PretrainJob
from trunkline.spec.methods import Method
from trunkline.spec.parts import PretrainModel
from trunkline.store.entries import DamagedEntryError, check_entry, new_entry, remove_entry
from trunkline.store.rates import STEPS_FOR_A_RATE, save_rate
from trunkline.store.states import RunStates
from trunkline.store.store import HISTORY_FILE, WEIGHTS_FILE, Store
from trunkline.train import own
from trunkline.train.compiling import compiled
from trunkline.train.device import (
    autocast,
    device_name,
    host_peak_mb,
    keep_freed_memory,
    synchronize,
)
from trunkline.train.feed import Feed, as_batch, on_device
from trunkline.train.llama import Llama
from trunkline.train.loop import Batch, Trainer, save_tensors
from trunkline.train.loss import chunked_nll, plain_nll
from trunkline.train.packed import PackedTrainer
from trunkline.train.ranks import Ranks
from trunkline.train.softmax import kernel_name

STATE_FILE = "state.safetensors"


class Pretraining:
    def __init__(self, job: PretrainJob, device: torch.device, ranks: Ranks) -> None:
        self.job, self.device, self.ranks = job, device, ranks
        self.recipe = recipe = job.recipe
        self.store = Store(job.store)
        self.states = RunStates(self.store, recipe)
        self.method = Method.named(recipe.method)
        self.data = RunData(job)
        if device.type == "cpu":
            keep_freed_memory()
        self.model: Any
        if isinstance(recipe.model, PretrainModel):
            self.model = Llama(recipe.model, recipe.vocab_size).initialize(recipe.seed).to(device)
        else:
            self.model = own.own_model(job).to(device)
        built = sum(weight.numel() for weight in self.model.parameters())
        if built != recipe.parameters:
            raise InputError(
                f"{job.place}: the model has {built:,} parameters, "
                f'and the recipe says {recipe.parameters:,}. Give it "parameters: {built}".'
            )
        # What is trained. For decentralized methods, `model` is then the workers' mean.
        self.workers = self.model
        if self.method.kind != "sync":
            self.workers = copy.deepcopy(self.model).pack(self.method.workers)
        self.eager = Llama.forward if isinstance(self.model, Llama) else torch.nn.Module.__call__
        self.forward = self.eager
        if recipe.compile:
            # A user's classes are imported anew for each run, so no earlier graph can serve.
            key = job.rate_key if isinstance(self.model, Llama) else recipe.identity
            self.forward = compiled(self.eager, key)
        self.own_loss = own.own_function(job, "loss") if "loss" in recipe.functions else None
        self.batches = Feed(self.data.samples, recipe, ranks, device)
        self.trainer = self.new_trainer(recipe.rates.steps)
        self.start = self._saved_step = 0
        self._saved_at = time.monotonic()

    def new_trainer(self, steps: int) -> Trainer:
        loss, recipe = functools.partial(self.summed_loss, self.workers), self.recipe
        parts = (self.workers, loss, recipe.optimizer, recipe.precision, steps, self.ranks)
        if recipe.functions:
            return own.OwnTrainer(self.job, *parts)
        return Trainer(*parts) if self.workers is self.model else PackedTrainer(self.method, *parts)

    def summed_loss(self, model: Any, batch: Batch) -> Tensor:
        recipe = self.recipe
        # An odd shape at the end of a split is not worth compiling for.
        usual = batch.inputs.shape == (recipe.micro_batch, recipe.model.context)
        output = (self.forward if usual else self.eager)(model, batch.inputs)
        if recipe.loss == "chunked_nll":
            head = model.embed_tokens.weight
            return chunked_nll(output, head, batch.targets, recipe.loss_chunk, count=batch.count)
        ours = "model" not in recipe.functions
        logits = model.embed_tokens(output) if ours else own.logits_of(self.job, output, batch)
        # Every run is judged by cross-entropy, whatever it was trained on.
        if self.own_loss and torch.is_grad_enabled():
            return own.summed_own_loss(self.job, self.own_loss, logits, batch.targets)
        return plain_nll(logits, batch.targets)

    def _load_latest(self) -> str:
        for state in self.states.usable():
            try:
                check_entry(state.path)
                self.trainer.load(state.path / STATE_FILE)
                say(f"continuing from step {state.step:,}")
                return str(state.path)
            except (DamagedEntryError, FileNotFoundError) as error:
                cause = str(error)
            except SafetensorError:
                cause = f"{state.path / STATE_FILE} is damaged: it is no state"
            warn(f"{cause}. Going back to an earlier state.")
            remove_entry(state.path)
        return ""

    def resume(self) -> None:
        chosen = self.ranks.from_first(self._load_latest() if self.ranks.first else "")
        if chosen and not self.ranks.first:
            self.trainer.load(Path(chosen, STATE_FILE))
        self.start = self._saved_step = self.trainer.step
        self._saved_at = time.monotonic()

    def checkpoint(self) -> None:
        """Save at the fork, at intervals, and when time is up. In that case, stop."""
        step, stop = self.trainer.step, self.ranks.total(time_is_up())
        overdue = time.monotonic() - self._saved_at >= self.job.checkpoint_seconds
        due = stop or overdue or step == self.states.fork
        if due and self.ranks.first and step > self._saved_step:
            if not self.trainer.diverged_at():
                self.data.check_files()
                with self.states.new(step) as folder:
                    self.trainer.save(folder / STATE_FILE)
            self._saved_step, self._saved_at = step, time.monotonic()
        # Nobody leaves before the save is done, since the first rank to leave ends them all.
        if stop and self.ranks.total(1):
            if step == self.start:
                raise StalledError(f"{self.job.place}: the job's time was too short to evaluate")
            raise OutOfTimeError(f"the job's time is nearly up: saved at step {step:,}")

    def train(self) -> None:
        for _ in self.trainer.run(self.batches, self.recipe.rates.factor):
            self.checkpoint()

    def validation(self) -> Iterator[tuple[Tensor | None, int]]:
        """For each micro-batch of the split: its summed loss if it is this rank's, and its size."""
        if self.workers is not self.model:
            weights = self.workers.state_dict()
            self.model.load_state_dict({name: each.mean(0) for name, each in weights.items()})
        recipe = self.recipe
        self.model.eval()
        cut = windows(
            self.data.held_out,
            recipe.model.context,
            recipe.micro_batch,
            self.data.validation_targets,
        )
        for number, rows in enumerate(cut):
            loss = None
            if number % self.ranks.count == self.ranks.rank:
                with torch.no_grad(), autocast(self.device, self.recipe.precision):
                    loss = self.summed_loss(self.model, as_batch(on_device(rows, self.device)))
            yield loss, rows[:, 1:].size

    def evaluate(self) -> tuple[float, int]:
        """Mean cross-entropy in nats over the validation split, and its number of targets."""
        progress = Progress("validation tokens", self.data.validation_targets)
        total, count = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for number, (loss, size) in enumerate(self.validation(), 1):
            total += 0.0 if loss is None else loss
            progress.report(count := count + size)
            if number % self.ranks.count == 0 and count < progress.total:
                self.checkpoint()
        self.ranks.sum_([total])
        return float(total) / count, count

    def outcome(self) -> dict[str, Any]:
        if step := self.trainer.diverged_at():
            # The loop notices a few steps late, and how many depends on when it looked.
            self.trainer.step = step
            return {"status": "diverged", "loss": None, "diverged_at": step}
        loss, count = self.evaluate()
        if self.recipe.is_sound(loss):
            return {"status": "completed", "loss": loss, "validation_tokens": count}
        return {"status": "diverged", "loss": None, "diverged_at": self.trainer.step}

    def save_rate(self, steps_per_second: float, evaluation_seconds: float, by: str) -> None:
        measured = {
            "tokens_per_second": steps_per_second * self.recipe.batch_tokens,
            "evaluation_seconds": evaluation_seconds,
            "memory_mb": host_peak_mb(),
            "source": f"measured by {by} on {platform.node()} ({device_name(self.device)})",
        }
        save_rate(self.store, self.job.rate_key, measured)

    def keep(self, result: dict[str, Any]) -> None:
        identity, name = self.recipe.identity, device_name(self.device)
        if self.recipe.loss == "chunked_nll":
            result["loss_kernel"] = kernel_name(self.device)
        self.data.check_files()
        # An attempt that died before its result may have left weights, which need not be these.
        remove_entry(weights := self.store.weights_path(identity))
        if result["status"] == "completed" and self.job.keep.weights != "none":
            with new_entry(weights) as folder:
                copies = {
                    key: value.cpu().clone() for key, value in self.model.state_dict().items()
                }
                save_tensors(copies, folder / WEIGHTS_FILE)
        with self.store.new_run(identity, self.recipe.plain(), result, name) as folder:
            loss, norm = (column.clone() for column in self.trainer.history.T)
            save_tensors({"loss": loss, "grad_norm": norm}, folder / HISTORY_FILE)
        self.states.finish(self.job.keep.states, self.job.ends_chain)


def pretrain(run: Pretraining) -> None:
    """Train the recipe and store it. The caller holds the run's lock."""
    recipe = run.recipe
    run.resume()
    began = time.monotonic()
    run.train()
    synchronize(run.device)
    trained = time.monotonic()
    result: dict[str, Any] = (
        run.outcome()
        | run.data.counts(run.start)
        | {
            "train_seconds": trained - began,
            "evaluation_seconds": time.monotonic() - trained,
        }
    )
    if not run.ranks.first:
        return
    run.keep(result)
    if result["status"] != "completed":
        say(f"diverged at step {result['diverged_at']}")
        return
    if (steps := recipe.rates.steps - run.start) >= STEPS_FOR_A_RATE:
        run.save_rate(steps / result["train_seconds"], result["evaluation_seconds"], "a run")
    say(f"loss {result['loss']:.6f}")
