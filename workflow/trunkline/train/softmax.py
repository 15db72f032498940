"""Cross-entropy of rows of logits, in place: by the Triton kernel where it runs, else by torch."""

import functools

import torch
from torch import Tensor

from trunkline.base.errors import first_line, warn


@functools.cache
def has_kernel(device: torch.device) -> bool:
    """Whether the Triton kernel runs on this device.

    It is tried, since Triton also needs a C compiler and Python's headers, which many nodes lack.
    """
    if device.type != "cuda":
        return False
    logits = torch.zeros(1, 2, device=device)
    targets = torch.zeros(1, dtype=torch.int64, device=device)
    try:
        from trunkline.train import softmax_kernel

        softmax_kernel.cross_entropy_(logits, targets, with_gradient=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warn(f"Triton does not run here, so the loss takes its slower path: {first_line(error)}")
        return False
    return True


def kernel_name(device: torch.device) -> str:
    """What a run's record calls the path that its softmax took."""
    return "triton" if has_kernel(device) else "plain"


def cross_entropy_(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    """Each row's loss, and whether no other token is likelier than its target.

    The logits are used up. With `with_gradient`, they become the gradient of the summed losses.
    """
    if has_kernel(logits.device):
        from trunkline.train import softmax_kernel

        return softmax_kernel.cross_entropy_(logits, targets, with_gradient)
    # In fp32 this is the same tensor, and all that follows happens in place.
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = targets[..., None]
    wide -= wide.amax(-1, keepdim=True)
    picked = wide.gather(-1, labels)
    total = wide.exp_().sum(-1, keepdim=True)
    if with_gradient:
        # The softmax, less one at the target.
        wide.div_(total).scatter_add_(-1, labels, torch.full_like(picked, -1.0))
        logits.copy_(wide)
    return (total.log() - picked).squeeze(-1), (picked == 0).squeeze(-1)
