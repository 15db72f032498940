"""The one training loop. Pretraining, fine-tuning and GRPO differ in their batches and loss."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from trunkline.base.errors import warn
from trunkline.base.progress import Progress
from trunkline.spec.base import Precision
from trunkline.spec.parts import Optimizer
from trunkline.train.adamw import AdamW
from trunkline.train.device import autocast
from trunkline.train.ranks import Ranks

# Looking at a loss makes a GPU wait, so the loop looks only this often.
CHECK_EVERY = 50
# What torch adds to a norm before it divides by it.
CLIP_EPS = 1e-6


@dataclass(frozen=True)
class Batch:
    """A micro-batch. Targets are already shifted, and `count` of them have a loss."""

    inputs: Tensor
    targets: Tensor
    count: int
    extras: tuple[Tensor, ...] = ()


class Trainer:
    def __init__(
        self,
        model: nn.Module,
        summed_loss: Callable[[Batch], Tensor],
        optimizer: Optimizer,
        precision: Precision,
        steps: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.ranks = ranks or Ranks()
        self.model, self.summed_loss, self.precision = model, summed_loss, precision
        self.device = next(model.parameters()).device
        # What each backward pass is multiplied by, and what both passes run under.
        self.gradient_scale = 1
        self.setting: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.optimizer = AdamW(model.named_parameters(), optimizer)
        # Steps that are done, and that have been begun.
        self.step = self.attempted = 0
        # [steps, 2]: each step's loss, and its gradient's norm before clipping.
        self._history = torch.zeros(steps, 2, device=self.device)

    @property
    def history(self) -> Tensor:
        return self._history[: self.step]

    def divisors(self, batches: Sequence[Batch]) -> list[int]:
        """One for the whole step: a mean of means would overweight short micro-batches."""
        if not (count := self.ranks.total(sum(batch.count for batch in batches))):
            warn(f"step {self.step + 1} has no targets, so its loss and gradient are zero")
        return [max(1, count)] * len(batches)

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def reduce(self, loss: Tensor) -> None:
        weights = self.optimizer.weights.values()
        self.ranks.sum_([loss, *(weight.grad for weight in weights if weight.grad is not None)])

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Add up one step's gradient, and return its mean loss per target."""
        total = torch.zeros((), device=self.device)
        for done, (batch, divisor) in enumerate(zip(batches, self.divisors(batches), strict=True)):
            with self.setting(), self.accumulating(last=done + 1 == len(batches)):
                with autocast(self.device, self.precision):
                    loss = self.summed_loss(batch) / divisor
                loss.backward(torch.full_like(loss, self.gradient_scale))
            total += loss.detach()
        self.reduce(total)
        return total

    def clip(self) -> Tensor:
        """Returns the gradient's norm from before."""
        weights, limit = self.optimizer.weights.values(), self.optimizer.settings.clip
        return nn.utils.clip_grad_norm_(weights, limit, foreach=True)

    def descend(self, lr: float) -> None:
        self.optimizer.update(self.step, lr)

    def update(self, batches: Sequence[Batch], rate_factor: float = 1.0) -> None:
        self.attempted = self.step + 1
        loss = self.backward(batches)
        self._history[self.step] = torch.stack([loss, self.clip()])
        self.step += 1
        self.descend(self.optimizer.settings.lr * rate_factor)
        for weight in self.optimizer.weights.values():
            weight.grad = None

    def diverged_at(self) -> int | None:
        """The first step whose loss or gradient was not finite."""
        bad = (~self.history.isfinite().all(1)).nonzero()
        return int(bad[0]) + 1 if len(bad) else None

    def run(
        self,
        batches: Callable[[int], Sequence[Batch]],
        rate_factor: Callable[[int], float],
        detail: Callable[[], str] | None = None,
        check_every: float = CHECK_EVERY,
    ) -> Iterator[int]:
        """Train to the last step, or until the run diverges. Yields after each step."""
        steps = len(self._history)
        progress = Progress("step", steps, self.step)
        while (step := self.step + 1) <= steps:
            self.attempted = step
            self.update(batches(step), rate_factor(step))
            if step % check_every == 0 and self.diverged_at():
                return
            yield step
            if progress.due(step):
                words = detail() if detail else f"loss {float(self.history[-1, 0]):.4f}"
                progress.report(step, words)

    def state(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": value for name, value in self.model.state_dict().items()}
        return weights | self.optimizer.moments | {"history": self.history}

    def save(self, path: Path) -> None:
        save_tensors(self.state(), path)

    def load(self, path: Path) -> None:
        """The step is the length of the history, and the data's position follows from the step."""
        saved = load_file(path)
        self.step = len(saved["history"])
        self.optimizer.allocate()
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])


def save_tensors(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    # Written by Python, so that a full disk is an OSError with its usual cause.
    plain = {name: value.cpu().contiguous() for name, value in tensors.items()}
    path.write_bytes(save(plain, metadata or None))


def finite(values: Iterable[float]) -> list[float | None]:
    """JSON has no NaN."""
    return [value if math.isfinite(value) else None for value in values]
