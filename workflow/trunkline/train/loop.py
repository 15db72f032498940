"""The one training loop. Pretraining, fine-tuning and GRPO differ in their batches and loss.

A step adds up the gradients of its micro-batches, as a mean over the targets of all ranks, clips
them, and calls the optimizer. Losses and gradient norms stay on the device, so that a GPU seldom
waits for the host. `run` yields after each step, where its caller can save, validate or log.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.base.errors import warn
from trunkline.base.progress import Progress
from trunkline.spec.base import Precision
from trunkline.train.device import autocast
from trunkline.train.objectives.auxiliary import Auxiliary
from trunkline.train.optimizers import Optimizer
from trunkline.train.parallel.tensors import is_sharded, local
from trunkline.train.ranks import Ranks

# Looking at a loss makes a GPU wait, so the loop looks only this often.
CHECK_EVERY = 50
# What torch adds to a norm before it divides by it.
CLIP_EPS = 1e-6

AUX_LOSS = "aux_loss"

Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Batch:
    """A micro-batch. Targets are already shifted, and `count` of them have a loss."""

    inputs: Tensor
    targets: Tensor
    count: int
    extras: tuple[Tensor, ...] = ()


class Trainer:
    """Trains `model` for `steps` steps.

    On several ranks, `summed_loss` runs through torch's DDP or FSDP2. Either averages the ranks'
    gradients while the backward pass is still going on.
    """

    def __init__(
        self,
        model: nn.Module,
        summed_loss: Callable[[Batch], Tensor],
        optimizer: Optimizer,
        max_norm: float,
        precision: Precision,
        steps: int,
        ranks: Ranks | None = None,
    ) -> None:
        self.model, self.summed_loss, self.optimizer = model, summed_loss, optimizer
        self.max_norm, self.precision, self.ranks = max_norm, precision, ranks or Ranks()
        self.device = next(model.parameters()).device
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        # What both passes of every micro-batch run under, and of all but a step's last.
        self.around_passes: Context = nullcontext
        self.accumulating: Context = nullcontext
        # Steps that are done, and that have been begun.
        self.step = self.attempted = 0
        self._history = torch.zeros(steps, 2, device=self.device)
        # Where `summed_loss` leaves a model's auxiliary loss, and each step's if there is any.
        self.auxiliary = Auxiliary()
        self._added: Tensor | None = None
        # Called around the optimizer's step, while the gradients are there.
        self.around_descent: Context = nullcontext

    @property
    def history(self) -> Tensor:
        """[steps done, 2]: each step's loss, and its gradient's norm before clipping."""
        return self._history[: self.step]

    @property
    def histories(self) -> dict[str, Tensor]:
        """All that has been kept of each step, by name."""
        named = dict(zip(("loss", "grad_norm"), self.history.T, strict=True))
        return named if self._added is None else named | {AUX_LOSS: self._added[: self.step]}

    def _keep_auxiliary(self, values: Tensor, at: int | slice) -> None:
        if self._added is None:
            self._added = self._history.new_zeros(len(self._history))
        self._added[at] = values

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def divisors(self, batches: Sequence[Batch]) -> list[int]:
        """Give the divisor of each micro-batch's summed loss: the targets of the whole step.

        A mean of means would overweight short micro-batches.
        """
        count = self.ranks.total(sum(batch.count for batch in batches))
        if not count:
            warn(f"step {self.step + 1} has no targets, so its loss and gradient are zero")
        return [max(1, count)] * len(batches)

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Add up one step's gradient, and return its mean loss per target."""
        total = torch.zeros((), device=self.device)
        divisors = self.divisors(batches)
        for number, batch in enumerate(batches):
            is_last = number == len(batches) - 1
            with self.around_passes(), nullcontext() if is_last else self.accumulating():
                with autocast(self.device, self.precision):
                    loss = self.summed_loss(batch) / divisors[number]
                # The ranks' gradients will be averaged, and we need their sum.
                loss.backward(torch.full_like(loss, self.ranks.count))
            total += loss.detach()
        self.ranks.sum_(total)
        return total

    def clip(self) -> Tensor:
        """Cut the gradient to `max_norm`, and return its norm from before."""
        if not any(map(is_sharded, self.weights.values())):
            return nn.utils.clip_grad_norm_(self.weights.values(), self.max_norm, foreach=True)
        shards = [local(gradient) for gradient in self.gradients()]
        square = nn.utils.get_total_norm(shards, foreach=True).square().to(self.device)
        self.ranks.sum_(square)
        norm = square.sqrt()
        factor = (self.max_norm / (norm + CLIP_EPS)).clamp(max=1.0)
        for shard in shards:
            shard.mul_(factor)
        return norm

    def descend(self, lr_factor: float) -> None:
        self.optimizer.step(lr_factor)

    def update(self, batches: Sequence[Batch], lr_factor: float = 1.0) -> None:
        """Take one step."""
        self.attempted = self.step + 1
        self.auxiliary.take()
        loss = self.backward(batches)
        norm, added = self.clip(), self.auxiliary.take()
        if added is not None:
            self._keep_auxiliary(added, self.step)
        self._history[self.step] = torch.stack([loss, norm])
        self.step += 1
        with self.around_descent():
            self.descend(lr_factor)
        for weight in self.weights.values():
            weight.grad = None

    def diverged_at(self) -> int | None:
        """Find the first step whose loss or gradient was not finite."""
        bad = (~self.history.isfinite().all(1)).nonzero()
        return int(bad[0]) + 1 if len(bad) else None

    def run(
        self,
        batches: Callable[[int], Sequence[Batch]],
        lr_factor: Callable[[int], float],
        detail: Callable[[], str] | None = None,
        check_every: float = CHECK_EVERY,
    ) -> Iterator[int]:
        """Train to the last step, or until the run diverges. Yields after each step."""
        steps = len(self._history)
        progress = Progress("step", steps, self.step)
        for step in range(self.step + 1, steps + 1):
            self.attempted = step
            self.update(batches(step), lr_factor(step))
            if step % check_every == 0 and self.diverged_at():
                return
            yield step
            if progress.due(step):
                words = detail() if detail else f"loss {float(self.history[-1, 0]):.4f}"
                progress.report(step, words)

    def _weights_and_history(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": local(w) for name, w in self.model.state_dict().items()}
        return weights | {"history": self.history}

    def state(self) -> dict[str, Tensor]:
        """Give all that it needs to go on. Under FSDP2, that is this rank's part."""
        added = {} if self._added is None else {AUX_LOSS: self._added[: self.step]}
        return self._weights_and_history() | added | self.optimizer.state()

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Go on from a state. Its history's length is the step, which gives the data's position."""
        self.step = len(state["history"])
        for name, tensor in self._weights_and_history().items():
            tensor.copy_(state[name])
        if AUX_LOSS in state:
            self._keep_auxiliary(state[AUX_LOSS], slice(self.step))
        self.optimizer.load(state, self.step)


def finite(values: Iterable[float]) -> list[float | None]:
    """Replace each value that is not finite with None, since JSON has no NaN."""
    return [value if math.isfinite(value) else None for value in values]
