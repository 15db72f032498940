"""A model's auxiliary loss, such as the one that balances experts: trained on, and not reported.

It is a mean over a micro-batch, with its weight already in it.
"""

from typing import Any

import torch
from torch import Tensor, nn

# What a model gives: logits or hidden states, and its auxiliary loss if it has one.
Output = tuple[Any, Tensor | None]


def with_auxiliary(output: Any, model: nn.Module) -> Output:
    """Take apart what a user's module returns: one tensor, a pair, or `logits` and `aux_loss`."""
    if isinstance(output, tuple) and not hasattr(output, "logits") and len(output) == 2:
        is_a_loss = output[1] is None or (isinstance(output[1], Tensor) and output[1].numel() == 1)
        return output if is_a_loss else (output, None)
    added = getattr(output, "aux_loss", None)
    # Transformers' models return theirs before it is weighted.
    weights = (getattr(module, "router_aux_loss_coef", None) for module in model.modules())
    if isinstance(added, Tensor):
        return output.logits, added * next((w for w in weights if w is not None), 1)
    return getattr(output, "logits", output), None


class Auxiliary:
    """Adds it to the gradient of a summed loss, and keeps its mean over a step's micro-batches."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._targets = 0

    def added(self, summed: Tensor, auxiliary: Tensor | None, targets: int) -> Tensor:
        if auxiliary is None or not torch.is_grad_enabled():
            return summed
        term = targets * auxiliary.float().sum()
        self._sum = term.detach() if self._sum is None else self._sum + term.detach()
        self._targets += targets
        return summed + (term - term.detach())

    def take(self) -> Tensor | None:
        """Give the mean since the last call, on this rank."""
        mean = None if self._sum is None else self._sum / max(1, self._targets)
        self._sum, self._targets = None, 0
        return mean
