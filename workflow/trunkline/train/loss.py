"""Summed cross-entropy from hidden states and the head's weight: plain, or in chunks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.data.rows import IGNORED


def plain_nll(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


def chunked_nll(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    chunk: int,
    bias: Tensor | None = None,
    masked: bool = True,
) -> Tensor:
    """Equals `plain_nll(linear(hidden, weight, bias), targets)`, holding `chunk` rows of logits.

    Pass `masked=False` where no target is ignored: finding the others makes a GPU wait.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    if masked:
        kept = (targets != IGNORED).nonzero().squeeze(1)
        hidden, targets = hidden.index_select(0, kept), targets[kept]
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    training = torch.is_grad_enabled()
    with torch.autocast(kind, enabled=False):
        return _Chunked.apply(hidden, weight, bias, targets, chunk, dtype, training)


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
    ) -> Tensor:
        d_hidden, d_weight, d_bias = ctx.gradients = [
            torch.zeros_like(tensor) if tensor is not None and training and needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        head = weight.to(dtype)
        wide = torch.promote_types(dtype, torch.float32)
        buffer = head.new_empty(min(chunk, len(hidden)), len(head))
        losses = hidden.new_empty(len(hidden), dtype=wide)
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            x, labels = hidden[rows].to(dtype), targets[rows, None]
            narrow = torch.mm(x, head.T, out=buffer[: len(x)])
            # In fp32 this is the buffer itself, and all that follows happens in place.
            logits = narrow.to(wide)
            if bias is not None:
                logits += bias
            logits -= logits.amax(1, keepdim=True)
            picked = logits.gather(1, labels)
            total = logits.exp_().sum(1, keepdim=True)
            losses[rows] = (total.log() - picked).squeeze(1)
            if not training:
                continue
            # The gradient of the logits: the softmax, less one at the target.
            logits.div_(total).scatter_add_(1, labels, torch.full_like(picked, -1.0))
            d_logits = narrow.copy_(logits)
            if d_hidden is not None:
                d_hidden[rows] = d_logits @ head
            if d_weight is not None and d_weight.dtype == dtype:
                d_weight.addmm_(d_logits.T, x)
            elif d_weight is not None:
                d_weight += d_logits.T @ x
            if d_bias is not None:
                d_bias += logits.sum(0)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and given away, so there is never a second copy of the head's gradient.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("the chunked loss can be differentiated only once")
        scaled = [None if gradient is None else gradient.mul_(scale) for gradient in gradients]
        return (*scaled, None, None, None, None)
