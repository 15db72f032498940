"""The log-probability of each sampled token, from logits that are held only once.

Logits are among GRPO's largest tensors, and torch's `log_softmax` would copy them. Here the
backward pass overwrites them with their gradient: by the Triton kernel where that runs, and else
one sequence at a time.
"""

from typing import Any

import torch
from torch import Tensor

from trunkline.train.objectives.softmax import has_kernel, takes_kernel


def picked_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the targets' log-probs: [rows, length] in fp32, zero for a negative target.

    The backward pass overwrites the logits, [rows, length, vocabulary], with their gradient.
    """
    if has_kernel(logits.device) and takes_kernel(logits := logits.contiguous()):
        return _ByKernel.apply(logits, targets)
    return _RowByRow.apply(logits, targets.clamp(min=0)) * (targets >= 0)


class _ByKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        from trunkline.train.objectives.softmax_kernel import cross_entropy_

        ctx.save_for_backward(logits, targets)
        losses, _ = cross_entropy_(logits, targets, with_gradient=False)
        return -losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        from trunkline.train.objectives.softmax_kernel import cross_entropy_

        logits, targets = ctx.saved_tensors
        cross_entropy_(logits, targets, with_gradient=True, scales=-gradients)
        return logits, None


class _RowByRow(torch.autograd.Function):
    """Only one row's logits are ever in fp32."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        totals = torch.stack([row.float().logsumexp(-1) for row in logits])
        ctx.save_for_backward(logits, targets, totals)
        return logits.gather(-1, targets[..., None]).squeeze(-1).float() - totals

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        logits, targets, totals = ctx.saved_tensors
        for row, target, total, gradient in zip(logits, targets, totals, gradients, strict=True):
            # One at the target, less the softmax.
            change = (row.float() - total[:, None]).exp_().mul_(-gradient[:, None])
            row.copy_(change.scatter_add_(-1, target[:, None], gradient[:, None]))
        return logits, None
