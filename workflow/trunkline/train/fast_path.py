"""Checking a sweep's fast path against the plain one, on the card that is about to use it.

The fast path is the compiled model with the chunked loss and its Triton kernel. The plain path is
eager torch with its own cross-entropy. Both take the loss and the gradient of the run's first
micro-batch. How far the plain path at the run's precision lies from the plain path in fp32 tells
what rounding can do. A fast path that lies much further off, or fails, is left for a slower one.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trunkline.base.errors import InputError, TrunklineError, first_line, warn
from trunkline.base.progress import say
from trunkline.plan.tuning import splits_freely
from trunkline.spec.base import Precision
from trunkline.train.device import autocast, device_name
from trunkline.train.loop import Batch
from trunkline.train.objectives import softmax
from trunkline.train.pretrain import Pretraining, left_as_it_was

# The plain path takes the rows in so many pieces, and so many logits at once, to fit where the
# fast one does.
PIECES, LOGITS = 8, 2**25
# A gap may be this many times the plain path's own, plus a share of the value. In fp32 that share
# leaves room for TF32 products.
NOISE_FACTOR = 4
LOSS_SHARE = {"fp32": 1e-4, "bf16": 1e-3}
GRADIENT_SHARE = {"fp32": 3e-3, "bf16": 2e-2}
# A weight whose gradient is next to nothing is judged by this share of the whole gradient.
SMALLEST_SHARE = 1e-2


class Pass(NamedTuple):
    """A summed loss, and the gradient of each weight on the host."""

    loss: float
    gradients: dict[str, Tensor]

    def gaps(self, other: "Pass") -> dict[str, float]:
        return {
            name: float((g - other.gradients[name]).norm()) for name, g in self.gradients.items()
        }


def _pass(run: Pretraining, losses: Iterator[Tensor], precision: Precision, seed: int) -> Pass:
    """Add up these losses and their gradients, and leave the model as it was.

    Each pass has its own `seed`, so that a user's dropout counts as noise and not as a fault.
    """
    weights, total = run.trainer.weights, 0.0
    is_a_users = not splits_freely(run.recipe)
    try:
        with left_as_it_was(run.model, run.device) if is_a_users else nullcontext():
            if is_a_users:
                torch.manual_seed(seed)
            while True:
                with autocast(run.device, precision):
                    loss = next(losses, None)
                if loss is None:
                    break
                loss.backward()
                total += float(loss.detach())
        gradients = {
            name: torch.zeros(w.shape) if w.grad is None else w.grad.to("cpu", copy=True)
            for name, w in weights.items()
        }
        return Pass(total, gradients)
    finally:
        for weight in weights.values():
            weight.grad = None


def _plain_losses(run: Pretraining, batch: Batch) -> Iterator[Tensor]:
    model, recipe = run.workers, run.recipe
    head = run.network.head(model)
    if not (splits_freely(recipe) and head):
        yield run.summed_loss(model, batch, in_chunks=False)
        return

    def of_positions(hidden: Tensor, targets: Tensor) -> Tensor:
        return run.loss_of_logits(head(hidden), targets)

    # Each piece has as many rows of each worker, in their order.
    inputs, targets = (
        [
            piece.flatten(0, 1)
            for piece in part.unflatten(0, (run.method.workers, -1)).chunk(PIECES, 1)
        ]
        for part in (batch.inputs, batch.targets)
    )
    for tokens, labels in zip(inputs, targets, strict=True):
        positions = max(1, LOGITS // (len(tokens) * recipe.vocab_size))
        hidden = run.eager(model, tokens)[0].split(positions, 1)
        parts = zip(hidden, labels.split(positions, 1), strict=True)
        losses = [checkpoint(of_positions, *part, use_reentrant=False) for part in parts]
        yield torch.stack(losses).sum()


class Reference:
    """The plain path's loss and gradient in fp32, and the limits for any other path's gaps."""

    def __init__(self, run: Pretraining, batch: Batch) -> None:
        precision = run.recipe.precision
        self.exact = exact = _pass(run, _plain_losses(run, batch), "fp32", seed=0)
        rounded = _pass(run, _plain_losses(run, batch), precision, seed=1)
        noise = exact.gaps(rounded)
        norms = {name: float(gradient.norm()) for name, gradient in exact.gradients.items()}
        whole = sum(norm**2 for norm in norms.values()) ** 0.5
        self.limits = {
            name: NOISE_FACTOR * noise[name]
            + GRADIENT_SHARE[precision] * max(norm, SMALLEST_SHARE * whole)
            for name, norm in norms.items()
        }
        # One pair of losses can be close by chance, so the gradient's noise counts here too.
        relative_noise = sum(gap**2 for gap in noise.values()) ** 0.5 / (whole or 1)
        self.loss_limit = NOISE_FACTOR * abs(exact.loss - rounded.loss)
        self.loss_limit += (LOSS_SHARE[precision] + relative_noise / 10) * abs(exact.loss)

    def fault(self, found: Pass) -> str | None:
        """Describe where a pass lies too far from the plain path. A NaN is always too far."""
        if not abs(found.loss - self.exact.loss) <= self.loss_limit:
            return f"a summed loss of {found.loss:.6g} for {self.exact.loss:.6g}"
        gaps = self.exact.gaps(found)
        wrong = (name for name, limit in self.limits.items() if not gaps[name] <= limit)
        return next((f"another gradient for {name}" for name in wrong), None)


def _reference(run: Pretraining, batch: Batch) -> Reference | None:
    try:
        return Reference(run, batch)
    except torch.OutOfMemoryError:
        if splits_freely(run.recipe):
            raise
    warn("the plain path does not fit this card, so the compiled model is not compared with it")
    return None


def _fault(run: Pretraining, batch: Batch, reference: Reference | None) -> str | None:
    """Try the path that the run is set to take, and describe its fault on any rank."""
    fault = None
    try:
        # As in a step, since DDP changes the compiled graph, but with no sum over the ranks.
        with run.trainer.accumulating():
            found = _pass(run, map(run.scored, [batch]), run.recipe.precision, seed=2)
        difference = reference.fault(found) if reference else None
        fault = difference and f"gives {difference}"
    except (TrunklineError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A compiler fails in many ways, and the plain path has just run.
        fault = f"does not run ({first_line(error)})"
    elsewhere = run.ranks.total(fault is not None)
    return fault or ("fails on another rank" if elsewhere else None)


def _name(compiles: bool, has_kernel: bool) -> str:
    parts = ["the compiled model"] * compiles + ["the Triton kernel"] * has_kernel
    return " with ".join(parts) or "the chunked loss"


def settle_fast_path(run: Pretraining) -> None:
    """Leave a run on the fastest path that agrees with the plain one. All ranks call this."""
    device, compiles = run.device, run.tuning.compile
    is_chunked = run.recipe.loss == "chunked_nll" and device.type == "cuda"
    # A sharded model takes its passes only through the ranks' hooks, and is never compiled.
    if run.is_sharded or not (compiles or is_chunked):
        return
    batch = run.batches(1)[0]
    run.tuning = run.tuning._replace(compile=False)
    reference = _reference(run, batch)
    takes_kernel = is_chunked and softmax.kernel_name(device) == "triton"
    kernels = [True, False] if run.ranks.total(takes_kernel) else [False]
    was_distrusted = device in softmax.distrusted
    paths = [(each, kernel) for kernel in kernels for each in dict.fromkeys([compiles, False])]
    for path in paths:
        run.tuning = run.tuning._replace(compile=path[0])
        if takes_kernel and not path[1]:
            softmax.distrusted.add(device)
        if path == (False, False) and not is_chunked:
            return
        fault = _fault(run, batch, reference)
        if not fault:
            if device in softmax.distrusted and not (was_distrusted or run.fallback):
                run.fallback = "the Triton kernel gives wrong values"
            kernel = is_chunked and softmax.kernel_name(device) == "triton"
            if reference:
                say(f"{_name(path[0], kernel)} agrees with the plain path")
            return
        warn(f"on {device_name(device)}, {_name(*path)} {fault}, so a slower path is taken")
        run.fallback = run.fallback or f"{_name(*path)} {fault}"
    raise InputError(
        f"{run.job.place}: on {device_name(device)} the chunked loss {fault}. "
        'Check the card and the build of torch, or use "loss: nll".'
    )
