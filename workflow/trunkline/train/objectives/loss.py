"""Summed cross-entropy: plain from the logits, or in chunks from hidden states and the head.

With a large vocabulary, the logits take much of a step's memory. `chunked_nll` makes them for a few
tokens at a time, and takes their gradient at once, in the forward pass. So it never holds them all,
and computes nothing twice.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.data.rows import IGNORED
from trunkline.train.objectives.softmax import cross_entropy_
from trunkline.train.parallel.tensors import padded_width


def plain_nll(logits: Tensor, targets: Tensor, hits: Tensor | None = None) -> Tensor:
    """Sum the cross-entropy of whole logits.

    `hits` goes up by the number of targets that no other token is likelier than.
    """
    if hits is not None:
        picked = logits.detach().gather(-1, targets.clamp(min=0)[..., None]).squeeze(-1)
        hits += ((picked >= logits.detach().amax(-1)) & (targets != IGNORED)).sum()
    return functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


def z_term(logits: Tensor, z_loss: float) -> Tensor:
    """Return zero with the gradient of the summed z-loss, so the reported loss omits it."""
    term = z_loss * logits.float().logsumexp(-1).square().sum()
    return term - term.detach()


def chunked_nll(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk: int,
    bias: Tensor | None = None,
    count: int | None = None,
    hits: Tensor | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Equals `plain_nll(linear(hidden, weight, bias), targets)`, holding `chunk` rows of logits.

    `count` is the number of targets that are not ignored. Without it, a GPU's host waits while they
    are counted. If none is ignored, `weight` can have a leading worker axis, for rows that are
    sorted by worker. `z_loss` adds `z_term`.
    """
    hidden = hidden.reshape(*weight.shape[:-2], -1, hidden.shape[-1])
    targets = targets.reshape(hidden.shape[:-1])
    if count is None:
        count = int((targets != IGNORED).sum())
    if count < targets.numel():
        kept = torch.nonzero_static(targets != IGNORED, size=count).squeeze(1)
        hidden, targets = hidden.index_select(0, kept), targets[kept]
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    training = torch.is_grad_enabled()
    with torch.autocast(kind, enabled=False):
        return _Chunked.apply(hidden, weight, bias, targets, chunk, dtype, training, hits, z_loss)


def _chunks(hidden: Tensor, chunk: int) -> Iterator[tuple[Any, ...]]:
    """Yield the index of each chunk in `hidden`: its workers, if any, and then its rows."""
    *leading, rows, _ = hidden.shape
    workers: list[tuple[Any, ...]] = [()]
    if leading and hidden.is_cuda and rows >= chunk:
        # In turn. A chunk that spans them all would add to every worker's gradient.
        workers = [(worker,) for worker in range(len(hidden))]
    elif leading:
        workers = [(slice(None),)]
        chunk = max(1, chunk // len(hidden))
    for worker in workers:
        for start in range(0, rows, chunk):
            yield *worker, slice(start, start + chunk)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, with no product in between where the device can do without."""
    add: Any = torch.addmm if total.dim() == 2 else torch.baddbmm
    if total.dtype == left.dtype:
        add(total, left, right, out=total)
    elif total.is_cuda and torch.__version__ >= "2.8":
        add(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _add_z_gradient(gradient: Tensor, labels: Tensor, scales: Tensor) -> None:
    """Add `scales` times the softmax to a gradient that is the softmax, less one at each label."""
    gradient.mul_(1 + scales).scatter_add_(-1, labels[..., None], scales.to(gradient.dtype))


class _Chunked(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand.

    That is three matmuls, as for the plain loss, and nothing is computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        chunk: int,
        dtype: torch.dtype,
        training: bool,
        hits: Tensor | None,
        z_loss: float,
    ) -> Tensor:
        head = weight.to(dtype)
        # Sums over chunks are wide even for a bf16 weight, as FSDP2 gathers it.
        wide = torch.promote_types(dtype, torch.float32)
        needed = [training and wanted for wanted in ctx.needs_input_grad]
        d_hidden = torch.empty_like(hidden) if needed[0] else None
        d_weight = torch.zeros_like(weight, dtype=wide) if needed[1] else None
        d_bias = torch.zeros_like(bias, dtype=wide) if bias is not None and needed[2] else None
        ctx.gradients = [d_hidden, d_weight, d_bias]

        vocab_size = head.shape[-2]
        row_stride = padded_width(vocab_size) if hidden.is_cuda else vocab_size
        chunks = list(_chunks(hidden, chunk))
        buffer = head.new_empty(targets[chunks[0]].numel() if chunks else 0, row_stride)
        losses = hidden.new_empty(targets.shape, dtype=wide)
        for rows in chunks:
            worker = rows[:-1]
            x, labels = hidden[rows].to(dtype), targets[rows]
            logits = buffer[: labels.numel()].view(*labels.shape, row_stride)[..., :vocab_size]
            torch.matmul(x, head[worker].mT, out=logits)
            if bias is not None:
                logits += bias
            picked = logits.gather(-1, labels[..., None]) if z_loss and training else None
            losses[rows], is_hit = cross_entropy_(logits, labels, with_gradient=training)
            if picked is not None:
                _add_z_gradient(logits, labels, 2 * z_loss * (losses[rows][..., None] + picked))
            if hits is not None:
                hits += is_hit.sum()
            # The logits are now their own gradient.
            if d_hidden is not None:
                d_hidden[rows] = logits @ head[worker]
            if d_weight is not None:
                _add_product(d_weight[worker], logits.mT, x)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=wide)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and given away, so there is never a second copy of the head's gradient.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("the chunked loss can be differentiated only once")
        scaled = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return (*scaled, None, None, None, None, None, None)
