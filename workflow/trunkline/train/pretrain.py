"""One run of a horizon sweep: take the latest state, train to the fork, save, decay, evaluate.

`Pretraining` assembles the model (`networks.py`), the optimizer, the loss and the batches that a
recipe names, whether ours or the user's, for the loop of `loop.py`. `pretrain` takes it from the
resumed state to the stored record. A decentralized method trains packed workers, and is validated
on their mean.
"""

import copy
import functools
import itertools
import platform
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trunkline.base.progress import Progress, say
from trunkline.data.mixing import Mixed
from trunkline.data.stream import windows
from trunkline.plan.architecture import mfu
from trunkline.plan.tuning import Tuning, sweep_tuning
from trunkline.spec.methods import Method
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.entries import check_entry
from trunkline.store.rates import card_key, save_rate
from trunkline.store.store import HISTORY_FILE
from trunkline.train import user_code
from trunkline.train.device import (
    autocast,
    device_name,
    free_bytes,
    host_peak_mb,
    keep_freed_memory,
    synchronize,
    to_device,
)
from trunkline.train.live_curve import LiveCurve
from trunkline.train.loop import Batch, Trainer
from trunkline.train.metrics import Metrics
from trunkline.train.models.compiling import compiled
from trunkline.train.networks import network_of
from trunkline.train.objectives import softmax
from trunkline.train.objectives.auxiliary import Auxiliary
from trunkline.train.objectives.loss import chunked_nll, plain_nll, z_term
from trunkline.train.objectives.softmax import kernel_name
from trunkline.train.optimizers import Optimizer
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.train.optimizers.named import named_optimizer
from trunkline.train.packed import PackedTrainer
from trunkline.train.parallel.tensors import read_state, save_tensors
from trunkline.train.parallel.wrapping import leave_whole, replicated, reshard, sharder
from trunkline.train.ranks import Ranks
from trunkline.train.sweep_run import Outcome, Seconds, SweepRun


def on_device(rows: NDArray[np.int64], device: torch.device) -> Tensor:
    return to_device(torch.from_numpy(rows), device)


def as_batch(tokens: Tensor) -> Batch:
    return Batch(tokens[:, :-1], tokens[:, 1:], tokens[:, 1:].numel())


class Feed:
    """Gives this rank's micro-batches for a step, on the device. For a GPU it reads ahead."""

    def __init__(
        self, samples: Mixed, recipe: PretrainRecipe, micro: int, ranks: Ranks, device: torch.device
    ) -> None:
        self.samples, self.batch_size, self.device = samples, recipe.batch_size, device
        share = recipe.batch_size // ranks.count
        self.first, self.micro = ranks.rank * share, micro
        # Worker i has rows i, i + workers, and so on. Each micro-batch is sorted by worker.
        rows = np.arange(share)
        self.order = np.lexsort((rows, rows % Method.named(recipe.method).workers, rows // micro))
        # On a CPU, a thread that reads ahead would only take the trainer's core.
        self.reader = ThreadPoolExecutor(1) if device.type == "cuda" else None
        self.next: dict[int, Future[NDArray[np.int64]]] = {}

    def _read(self, step: int) -> NDArray[np.int64]:
        position = (step - 1) * self.batch_size + self.first
        return self.samples.take(position, len(self.order))[self.order]

    def first_tokens(self, step: int) -> Tensor:
        """Give the inputs of a step's first micro-batch again."""
        return self._latest[step][0].inputs

    def __call__(self, step: int) -> list[Batch]:
        if self.reader is None:
            rows = self._read(step)
        else:
            asked = self.next.get(step) or self.reader.submit(self._read, step)
            self.next = {step + 1: self.reader.submit(self._read, step + 1)}
            rows = asked.result()
        self._latest = {step: list(map(as_batch, on_device(rows, self.device).split(self.micro)))}
        return self._latest[step]


STATE_FILE = "state.safetensors"
# Validation on the way reads at most this many tokens, and those of this many steps.
SAMPLE_TOKENS, SAMPLE_STEPS = 2**18, 4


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
    """Choose the micro-batch, the loss chunk and whether to compile, alike on all ranks.

    Compiling for a GPU needs Triton.
    """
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
        self.is_sharded = recipe.parallel == "fsdp2"
        shard = sharder(device, ranks, recipe.precision) if self.is_sharded else leave_whole
        self.network = network_of(job, device, ranks, lambda layer: shard(layer, True))
        self.model: Any = self.network.model
        # What is trained. For decentralized methods, `model` is then the workers' mean.
        self.workers: Any = self.model
        if self.method.kind != "sync":
            self.workers = copy.deepcopy(self.workers).pack(self.method.workers)
        self.forward = self.eager = self.network.forward
        self.auxiliary = Auxiliary()
        if self.tuning.compile:
            self.forward = compiled(self.eager, f"{job.rate_key} {self.tuning}")
        self.user_loss = user_code.function(job, "loss") if "loss" in recipe.functions else None
        self.scored: nn.Module = _SummedLoss(self.workers, self.summed_loss)
        if self.is_sharded:
            # Backward begins at the head, so resharding it would only add a gather.
            shard(self.scored, False)
        elif ranks.count > 1:
            self.scored = replicated(self.scored)
        self.batches = Feed(self.data.samples, recipe, self.tuning.micro_batch, ranks, device)
        self.trainer = self.new_trainer(recipe.rates.steps)
        self.metrics = Metrics(job, self.trainer, self.batches.first_tokens)
        self.trainer.around_descent = self.metrics.around_descent
        # The state after the last step, once the model holds other weights than that.
        self._last_state: dict[str, Tensor] | None = None

    def _new_optimizer(self) -> Optimizer:
        if "optimizer" in self.recipe.functions:
            return user_code.make_optimizer(self.job, self.workers)
        packed = self.workers is not self.model
        recipe = self.recipe
        return named_optimizer(
            recipe.optimizer, self.workers, recipe.vocab_size, self.job.place, packed
        )

    def new_trainer(self, steps: int) -> Trainer:
        recipe = self.recipe
        kind: Callable[..., Trainer] = Trainer
        if recipe.functions or recipe.counts:
            kind = functools.partial(user_code.SeededTrainer, recipe.seed)
        elif self.workers is not self.model:
            kind = functools.partial(PackedTrainer, self.method)
        settings = (recipe.optimizer.clip, recipe.precision, steps, self.ranks)
        trainer = kind(self.workers, self.scored, self._new_optimizer(), *settings)
        trainer.auxiliary = self.auxiliary
        if isinstance(self.scored, nn.parallel.DistributedDataParallel):
            trainer.accumulating = self.scored.no_sync
        return trainer

    def loss_of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        # Every run is judged by cross-entropy, whatever it was trained on.
        if not torch.is_grad_enabled():
            return plain_nll(logits, targets)
        if self.user_loss:
            loss = user_code.summed_loss(self.job, self.user_loss, logits, targets)
        else:
            loss = plain_nll(logits, targets)
        return loss + z_term(logits, self.recipe.z_loss) if self.recipe.z_loss else loss

    def summed_loss(self, model: Any, batch: Batch, in_chunks: bool = True) -> Tensor:
        recipe, head = self.recipe, self.network.head(model)
        # An odd shape at the end of a split is not worth compiling for.
        is_usual = batch.inputs.shape == (self.tuning.micro_batch, recipe.model.context)
        forward = self.forward if is_usual and self.tuning.compile else self.eager
        output, added = self.network.unpacked(forward(model, batch.inputs), batch)
        if in_chunks and head and recipe.loss == "chunked_nll":
            given = (
                head.weight,
                batch.targets,
                self.tuning.loss_chunk,
                getattr(head, "bias", None),
            )
            loss = chunked_nll(output, *given, count=batch.count, z_loss=recipe.z_loss)
        else:
            loss = self.loss_of_logits(head(output) if head else output, batch.targets)
        return self.auxiliary.added(loss, added, batch.count)

    @property
    def _state_file(self) -> str:
        return f"rank-{self.ranks.rank}-{STATE_FILE}" if self.is_sharded else STATE_FILE

    def _write_state(self, folder: Path) -> None:
        """Save the state from the first rank, or under FSDP2 each rank's part of it."""
        if self.ranks.first:
            self.data.check_files()
            self.metrics.write(folder)
        if self.ranks.first or self.is_sharded:
            save_tensors(self._last_state or self.trainer.state(), folder / self._state_file)

    def _read_state(self, folder: Path) -> tuple[dict[str, Tensor], Any]:
        if self.ranks.first or self.is_sharded:
            check_entry(folder, *[self._state_file] * self.is_sharded)
        return read_state(folder / self._state_file), self.metrics.read(folder)

    def resume(self) -> None:
        state = self.checkpoints.resume(self._read_state)
        if state:
            self.trainer.load(state[0])
            self.metrics.values = state[1]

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
            batch = as_batch(on_device(rows, self.device))
            if not self.is_sharded:
                return self.summed_loss(self.model, batch)
            loss = self.scored(batch)
        reshard(self.scored)
        return loss

    def validation(self) -> Iterator[tuple[Tensor | None, int]]:
        """Yield each validation batch's summed loss (None if another rank's) and its size."""
        batches, rank = self._held_out_rows(self.data.validation_targets), self.ranks.rank
        while group := list(itertools.islice(batches, self.ranks.count)):
            # Under FSDP2 a rank that has no batch still has to lend the others its shards.
            takes_part = rank < len(group) or self.is_sharded
            loss = self._held_out_loss(group[rank % len(group)]) if takes_part else None
            for number, rows in enumerate(group):
                yield loss if number == rank else None, rows[:, 1:].size

    def sample_loss(self) -> float:
        """Compute the loss on the start of the validation split, without affecting training.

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
        """Return the mean validation loss in nats, and the number of its targets."""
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
        """Evaluate the trained model, or report the step at which it diverged."""
        step = self.trainer.diverged_at()
        if step:
            # The loop notices a few steps late, and how many depends on when it looked.
            self.trainer.step = step
            outcome = Outcome(status="diverged", loss=None, diverged_at=step)
        else:
            self._swap_in_averages()
            if not self.is_sharded:
                # A part whose output starts at zero shows only now what it sees.
                self.network.check()
            outcome = self.judged(*self.evaluate())
        if self.recipe.loss == "chunked_nll":
            outcome["loss_kernel"] = kernel_name(self.device)
        if self.device.type == "cuda" or self.recipe.compile:
            outcome["used"] = self.tuning._asdict()
        return outcome

    def final_weights(self) -> dict[str, Tensor]:
        """Gather the weights for the first rank. All ranks call this."""
        named = (item for item in self.network.weights() if self.ranks.first)
        return {name: weight.cpu() if self.is_sharded else weight for name, weight in named}

    def write_history(self, folder: Path) -> None:
        save_tensors(self.trainer.histories, folder / HISTORY_FILE)
        self.metrics.write(folder)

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

    With the attempt's `folder`, its curve is logged there for the dashboards while it trains.
    """
    run.resume()
    curve = (
        LiveCurve(run.recipe, run.trainer, run.sample_loss, folder, run.metrics.values)
        if folder
        else None
    )
    began = time.monotonic()
    run.train(curve)
    synchronize(run.device)
    trained = time.monotonic()
    outcome = run.outcome()
    seconds = Seconds(train_seconds=trained - began, evaluation_seconds=time.monotonic() - trained)
    if curve:
        seconds["train_seconds"] -= curve.seconds
        curve.close(outcome["loss"])
    weights = run.final_weights()
    if not run.ranks.first:
        return
    completed = outcome["status"] == "completed"
    write_weights = functools.partial(run.network.write, weights) if completed else None
    run.keep(outcome, seconds, write_weights, run.write_history)
    if not completed:
        say(f"diverged at step {outcome['diverged_at']}")
        return
    speed = run.steps_per_second(seconds)
    if speed:
        run.measured(speed, seconds["evaluation_seconds"], "a run")
    say(f"loss {outcome['loss']:.6f}")
