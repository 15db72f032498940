"""One run of a horizon sweep: take the latest state, train to the fork, save, decay, evaluate."""

import copy
import functools
import math
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from trunkline.data.documents import check_unchanged
from trunkline.data.stream import Samples, Stream, file_part, windows
from trunkline.deadline import time_is_up
from trunkline.errors import InputError, OutOfTimeError, StalledError, warn
from trunkline.plan.jobs import PretrainJob, samples_to_prepare
from trunkline.progress import Progress, say
from trunkline.spec.methods import Method
from trunkline.store.entries import DamagedEntryError, check_entry, new_entry, remove_entry
from trunkline.store.prepared import require_prepared
from trunkline.store.rates import STEPS_FOR_A_RATE, save_rate
from trunkline.store.states import RunStates
from trunkline.store.store import HISTORY_FILE, WEIGHTS_FILE, Store
from trunkline.train.device import autocast, compiled, device_name, host_peak_mb, synchronize
from trunkline.train.feed import Feed, as_batch, on_device
from trunkline.train.llama import Llama
from trunkline.train.loop import Batch, Trainer, save_tensors
from trunkline.train.loss import chunked_nll, plain_nll
from trunkline.train.packed import PackedTrainer
from trunkline.train.ranks import Ranks

STATE_FILE = "state.safetensors"
# A run can blow up and stay finite. Ending at twice the loss of a uniform guess counts too.
DIVERGED_OVER_UNIFORM = 2.0


class Pretraining:
    def __init__(self, job: PretrainJob, device: torch.device, ranks: Ranks) -> None:
        self.job, self.device, self.ranks = job, device, ranks
        self.recipe = recipe = job.recipe
        self.store = Store(job.store)
        self.states = RunStates(self.store, recipe)
        self.method = Method.named(recipe.method)
        self._open_data()
        self.model = Llama(recipe.model, recipe.vocab_size).initialize(recipe.seed).to(device)
        built = sum(weight.numel() for weight in self.model.parameters())
        if built != recipe.parameters:
            raise InputError(
                f"{job.place}: the model has {built:,} parameters, "
                f"and the recipe says {recipe.parameters:,}"
            )
        # What is trained. For decentralized methods, `model` is then the workers' mean.
        self.workers = self.model
        if self.method.kind != "sync":
            self.workers = copy.deepcopy(self.model).pack(self.method.workers)
        self.forward = compiled(Llama.forward) if recipe.compile else Llama.forward
        self.batches = Feed(self.samples, recipe, ranks, device)
        self.trainer = self.new_trainer(recipe.rates.steps)
        self.start = self._saved_step = 0
        self._saved_at = time.monotonic()

    def _open_data(self) -> None:
        recipe, files = self.recipe, self.job.token_files
        context = recipe.model.context
        needed = samples_to_prepare(recipe.tokens // context) * context + 1
        self.data, self.meta = require_prepared(self.store, recipe.data.identity, needed)
        if self.meta["vocab_size"] != recipe.vocab_size:
            raise InputError(
                f"{self.job.place}: the tokenizer has {self.meta['vocab_size']} tokens, "
                f"and the recipe says {recipe.vocab_size}"
            )
        self._check_files()
        train, self.held_out = (
            Stream(list(map(file_part, files[name])))
            if files
            else Stream.prepared(self.data, self.meta, name)
            for name in ("train", "validation")
        )
        self.samples = Samples(train, context, recipe.seed)
        if not self.samples.count:
            raise InputError(f"{self.job.place}.data: the corpus is too small to fill one context")
        self.validation_targets = min(len(self.held_out) - 1, recipe.evaluation_tokens or 2**63)

    def _check_files(self) -> None:
        """A user's tokens are read in place, so they are checked before anything is stored."""
        check_unchanged([file for files in self.job.token_files.values() for file in files])

    def new_trainer(self, steps: int) -> Trainer:
        loss, recipe = functools.partial(self.summed_loss, self.workers), self.recipe
        parts = (self.workers, loss, recipe.optimizer, recipe.precision, steps, self.ranks)
        return Trainer(*parts) if self.workers is self.model else PackedTrainer(self.method, *parts)

    def summed_loss(self, model: Llama, batch: Batch) -> Tensor:
        recipe, head = self.recipe, model.embed_tokens
        # An odd shape at the end of a split is not worth compiling for.
        usual = batch.inputs.shape == (recipe.micro_batch, recipe.model.context)
        hidden = (self.forward if usual else Llama.forward)(model, batch.inputs)
        if recipe.loss == "nll":
            return plain_nll(head(hidden), batch.targets)
        return chunked_nll(hidden, head.weight, batch.targets, recipe.loss_chunk, masked=False)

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
                self._check_files()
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
            self.model.load_state_dict({name: own.mean(0) for name, own in weights.items()})
        recipe = self.recipe
        cut = windows(
            self.held_out, recipe.model.context, recipe.micro_batch, self.validation_targets
        )
        for number, rows in enumerate(cut):
            loss = None
            if number % self.ranks.count == self.ranks.rank:
                with torch.no_grad(), autocast(self.device, self.recipe.precision):
                    loss = self.summed_loss(self.model, as_batch(on_device(rows, self.device)))
            yield loss, rows[:, 1:].size

    def evaluate(self) -> tuple[float, int]:
        """Mean cross-entropy in nats over the validation split, and its number of targets."""
        progress = Progress("validation tokens", self.validation_targets)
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
        if loss <= DIVERGED_OVER_UNIFORM * math.log(self.recipe.vocab_size):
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
        self._check_files()
        # An attempt that died before its result may have left weights, which need not be these.
        remove_entry(weights := self.store.weights_path(identity))
        if result["status"] == "completed" and self.job.keep.weights != "none":
            with new_entry(weights) as folder:
                save_tensors(self.model.state_dict(), folder / WEIGHTS_FILE)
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
    passes = recipe.rates.steps * recipe.batch_size / run.samples.count
    result: dict[str, Any] = run.outcome() | {
        "tokens": recipe.tokens,
        "start_tokens": run.start * recipe.batch_tokens,
        # Less than one, and not known, where only the start of the corpus has been prepared.
        "passes": passes if run.meta["complete"] else None,
        "threads": run.job.threads,
        "train_seconds": trained - began,
        "evaluation_seconds": time.monotonic() - trained,
    }
    if not run.ranks.first:
        return
    run.keep(result)
    if result["status"] != "completed":
        say(f"diverged at step {result['diverged_at']}")
        return
    if (steps := recipe.rates.steps - run.start) >= STEPS_FOR_A_RATE:
        run.save_rate(steps / result["train_seconds"], result["evaluation_seconds"], "a run")
    say(f"loss {result['loss']:.6f}")
