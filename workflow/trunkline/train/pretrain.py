"""One run of a horizon sweep: take the latest state, train to the fork, save, decay, evaluate."""

import copy
import functools
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trunkline.base.errors import InputError
from trunkline.base.progress import Progress, say
from trunkline.data.stream import windows
from trunkline.plan.tuning import Tuning, sweep_tuning
from trunkline.plan.utilization import mfu
from trunkline.spec.jobs import PretrainJob
from trunkline.spec.methods import Method
from trunkline.spec.parts import PretrainModel
from trunkline.store.entries import check_entry
from trunkline.store.rates import card_key, save_rate
from trunkline.store.store import HISTORY_FILE, WEIGHTS_FILE
from trunkline.train import softmax, user_code
from trunkline.train.compiling import compiled
from trunkline.train.device import (
    autocast,
    device_name,
    free_bytes,
    host_peak_mb,
    keep_freed_memory,
    synchronize,
)
from trunkline.train.feed import Feed, as_batch, on_device
from trunkline.train.live_curve import LiveCurve
from trunkline.train.llama import Llama
from trunkline.train.loop import Batch, Trainer
from trunkline.train.loss import chunked_nll, plain_nll, z_term
from trunkline.train.optimizers import Optimizer
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.train.optimizers.named import named_optimizer
from trunkline.train.packed import PackedTrainer
from trunkline.train.parallel import replicated
from trunkline.train.ranks import Ranks
from trunkline.train.softmax import kernel_name
from trunkline.train.sweep_run import Outcome, Seconds, SweepRun
from trunkline.train.tensors import read_state, save_tensors

STATE_FILE = "state.safetensors"
# Validation on the way reads at most this many tokens, and those of this many steps.
SAMPLE_TOKENS, SAMPLE_STEPS = 2**18, 4


def _new_model(job: PretrainJob) -> Any:
    recipe = job.recipe
    model: nn.Module
    if isinstance(recipe.model, PretrainModel):
        model = Llama(recipe.model, recipe.vocab_size).initialize(recipe.seed)
    else:
        model = user_code.make_model(job)
    built = sum(weight.numel() for weight in model.parameters())
    if built != recipe.parameters:
        raise InputError(
            f"{job.place}: the model has {built:,} parameters, "
            f'and the recipe says {recipe.parameters:,}. Give it "parameters: {built}".'
        )
    return model


@contextmanager
def left_as_it_was(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Restore the random generators, and a model's modes and buffers, which a user's may change."""
    modes = {module: module.training for module in model.modules()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
        for name, saved in buffers.items():
            owner, _, attribute = name.rpartition(".")
            now = model.get_buffer(name)
            if now.shape == saved.shape:
                now.copy_(saved)
            else:
                setattr(model.get_submodule(owner), attribute, saved)


def choose_tuning(job: PretrainJob, device: torch.device, ranks: Ranks) -> Tuning:
    """What all ranks train with. Compiling for a GPU needs Triton."""
    lacks_triton = ranks.total("compile" in job.choices and not softmax.has_kernel(device))
    return sweep_tuning(job, free_bytes(device, ranks), can_compile=not lacks_triton)


class _SummedLoss(nn.Module):
    """A model whose forward is its summed loss, so that DDP sees the head's gradient too."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Batch) -> Tensor:
        return self.loss(self.model, batch)


class Pretraining(SweepRun):
    def __init__(
        self, job: PretrainJob, device: torch.device, ranks: Ranks, tuning: Tuning | None = None
    ) -> None:
        super().__init__(job, ranks, device_name(device))
        recipe = job.recipe
        self.tuning = tuning or choose_tuning(job, device, ranks)
        # Why it has left the fast path, if it has.
        self.fallback: str | None = None
        self.device, self.method = device, Method.named(recipe.method)
        if device.type == "cpu":
            keep_freed_memory()
        self.model: Any = _new_model(job).to(device)
        # What is trained. For decentralized methods, `model` is then the workers' mean.
        self.workers: Any = self.model
        if self.method.kind != "sync":
            self.workers = copy.deepcopy(self.workers).pack(self.method.workers)
        self.eager = Llama.forward if isinstance(self.model, Llama) else nn.Module.__call__
        self.forward = self.eager
        if self.tuning.compile:
            self.forward = compiled(self.eager, f"{job.rate_key} {self.tuning}")
        self.user_loss = user_code.function(job, "loss") if "loss" in recipe.functions else None
        self.scored: nn.Module = _SummedLoss(self.workers, self.summed_loss)
        if ranks.count > 1:
            self.scored = replicated(self.scored)
        self.batches = Feed(self.data.samples, recipe, self.tuning.micro_batch, ranks, device)
        self.trainer = self.new_trainer(recipe.rates.steps)
        # The state after the last step, once the model holds other weights than that.
        self._last_state: dict[str, Tensor] | None = None

    def _new_optimizer(self) -> Optimizer:
        if "optimizer" in self.recipe.functions:
            return user_code.make_optimizer(self.job, self.workers)
        packed = self.workers is not self.model
        return named_optimizer(self.recipe, self.workers, packed, self.job.place)

    def new_trainer(self, steps: int) -> Trainer:
        recipe = self.recipe
        kind: Callable[..., Trainer] = Trainer
        if recipe.functions:
            kind = functools.partial(user_code.SeededTrainer, recipe.seed)
        elif self.workers is not self.model:
            kind = functools.partial(PackedTrainer, self.method)
        settings = (recipe.optimizer.clip, recipe.precision, steps, self.ranks)
        trainer = kind(self.workers, self.scored, self._new_optimizer(), *settings)
        if isinstance(self.scored, nn.parallel.DistributedDataParallel):
            trainer.accumulating = self.scored.no_sync
        return trainer

    def summed_loss(self, model: Any, batch: Batch) -> Tensor:
        recipe = self.recipe
        # An odd shape at the end of a split is not worth compiling for.
        is_usual = batch.inputs.shape == (self.tuning.micro_batch, recipe.model.context)
        forward = self.forward if is_usual and self.tuning.compile else self.eager
        output = forward(model, batch.inputs)
        if recipe.loss == "chunked_nll":
            head, chunk = model.head.weight, self.tuning.loss_chunk
            return chunked_nll(
                output, head, batch.targets, chunk, count=batch.count, z_loss=recipe.z_loss
            )
        if "model" in recipe.functions:
            logits = user_code.logits_of(self.job, output, batch)
        else:
            logits = model.head(output)
        # Every run is judged by cross-entropy, whatever it was trained on.
        if not torch.is_grad_enabled():
            return plain_nll(logits, batch.targets)
        if self.user_loss:
            loss = user_code.summed_loss(self.job, self.user_loss, logits, batch.targets)
        else:
            loss = plain_nll(logits, batch.targets)
        return loss + z_term(logits, recipe.z_loss) if recipe.z_loss else loss

    def _write_state(self, folder: Path) -> None:
        """Every rank has the same state, so the first saves it."""
        if self.ranks.first:
            self.data.check_files()
            save_tensors(self._last_state or self.trainer.state(), folder / STATE_FILE)

    def _read_state(self, folder: Path) -> dict[str, Tensor]:
        if self.ranks.first:
            check_entry(folder)
        return read_state(folder / STATE_FILE)

    def resume(self) -> None:
        state = self.checkpoints.resume(self._read_state)
        if state:
            self.trainer.load(state)

    def checkpoint(self) -> None:
        self.checkpoints.after_step(self.trainer.step, self._write_state, self.trainer.diverged_at)

    def train(self, curve: LiveCurve | None = None) -> None:
        for _ in self.trainer.run(self.batches, self.recipe.rates.factor):
            self.checkpoint()
            if curve:
                curve.after_step()

    def _held_out_rows(self, targets: int) -> Iterator[NDArray[np.int64]]:
        """Make the model ready to be validated, and cut the split's start into micro-batches."""
        if self.workers is not self.model:
            weights = self.workers.state_dict()
            self.model.load_state_dict({name: each.mean(0) for name, each in weights.items()})
        self.model.eval()
        context = self.recipe.model.context
        return windows(self.data.held_out, context, self.tuning.micro_batch, targets)

    def _held_out_loss(self, rows: NDArray[np.int64]) -> Tensor:
        with torch.no_grad(), autocast(self.device, self.recipe.precision):
            return self.summed_loss(self.model, as_batch(on_device(rows, self.device)))

    def validation(self) -> Iterator[tuple[Tensor | None, int]]:
        """For each micro-batch of the split: its summed loss if it is this rank's, and its size."""
        for number, rows in enumerate(self._held_out_rows(self.data.validation_targets)):
            is_ours = number % self.ranks.count == self.ranks.rank
            yield self._held_out_loss(rows) if is_ours else None, rows[:, 1:].size

    def sample_loss(self) -> float:
        """The loss on the start of the validation split. Training can go on as if it never ran.

        Every rank takes all of it, so that none waits for another that has failed.
        """
        targets = min(self.data.validation_targets, SAMPLE_TOKENS, self.sample_limit)
        with left_as_it_was(self.model, self.device):
            return float(sum(map(self._held_out_loss, self._held_out_rows(targets)))) / targets

    @property
    def sample_limit(self) -> int:
        """The tokens of a few steps on one rank, so that validating costs a small run little."""
        return SAMPLE_STEPS * self.recipe.batch_tokens // self.ranks.count

    def evaluate(self) -> tuple[float, int]:
        """Mean cross-entropy in nats over the validation split, and its number of targets."""
        progress = Progress("validation tokens", self.data.validation_targets)
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        count = 0
        for number, (loss, size) in enumerate(self.validation(), 1):
            if loss is not None:
                total += loss
            count += size
            progress.report(count)
            if number % self.ranks.count == 0 and count < progress.total:
                self.checkpoint()
        self.ranks.sum_(total)
        return float(total) / count, count

    def _swap_in_averages(self) -> None:
        """Take a schedule-free optimizer's final weights. A save still holds those it trains."""
        optimizer = self.trainer.optimizer
        if not (isinstance(optimizer, TorchOptimizers) and optimizer.averaging):
            return
        if self.checkpoints.saved_step < self.trainer.step:
            state = self.trainer.state()
            self._last_state = {name: value.to("cpu", copy=True) for name, value in state.items()}
        optimizer.swap_in_averages()

    def outcome(self) -> Outcome:
        step = self.trainer.diverged_at()
        if step:
            # The loop notices a few steps late, and how many depends on when it looked.
            self.trainer.step = step
            outcome = Outcome(status="diverged", loss=None, diverged_at=step)
        else:
            self._swap_in_averages()
            outcome = self.judged(*self.evaluate())
        if self.recipe.loss == "chunked_nll":
            outcome["loss_kernel"] = kernel_name(self.device)
        if self.device.type == "cuda" or self.recipe.compile:
            outcome["used"] = self.tuning._asdict()
        return outcome

    def write_weights(self, folder: Path) -> None:
        save_tensors(self.model.state_dict(), folder / WEIGHTS_FILE)

    def write_history(self, folder: Path) -> None:
        loss, norm = self.trainer.history.T
        save_tensors({"loss": loss, "grad_norm": norm}, folder / HISTORY_FILE)

    def measured(self, steps_per_second: float, evaluation_seconds: float, by: str) -> None:
        """Save the speed that a run or a pilot has measured here."""
        name = device_name(self.device)
        source = f"measured by {by} on {platform.node()} ({name})"
        share = mfu(self.recipe, steps_per_second * self.recipe.batch_tokens, name)
        if share:
            source += f", at {share:.0%} of the card's peak"
        if self.device.type == "cuda":
            save_rate(self.store, card_key(self.job.hardware), {"name": name})
        if self.fallback:
            source += f", off the fast path since {self.fallback}"
        self.save_rate(steps_per_second, evaluation_seconds, host_peak_mb(), source)


def pretrain(run: Pretraining, folder: Path | None = None) -> None:
    """Train the recipe and store it. The caller holds the run's lock.

    With the attempt's `folder`, its curve is handed over there while it trains.
    """
    run.resume()
    curve = LiveCurve(run.recipe, run.trainer, run.sample_loss, folder) if folder else None
    began = time.monotonic()
    run.train(curve)
    synchronize(run.device)
    trained = time.monotonic()
    outcome = run.outcome()
    seconds = Seconds(train_seconds=trained - began, evaluation_seconds=time.monotonic() - trained)
    if curve:
        seconds["train_seconds"] -= curve.seconds
        curve.close(outcome["loss"])
    if not run.ranks.first:
        return
    completed = outcome["status"] == "completed"
    write_weights = run.write_weights if completed else None
    run.keep(outcome, seconds, write_weights, run.write_history)
    if not completed:
        say(f"diverged at step {outcome['diverged_at']}")
        return
    speed = run.steps_per_second(seconds)
    if speed:
        run.measured(speed, seconds["evaluation_seconds"], "a run")
    say(f"loss {outcome['loss']:.6f}")
