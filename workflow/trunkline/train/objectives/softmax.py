"""Cross-entropy of rows of logits, in place: by the Triton kernel where it runs, else by torch.

Triton compiles the kernel anew for each card, vocabulary and type. So before its first use with
these, it is tried against torch's own cross-entropy, and a card on which it errs goes without it.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.base.errors import first_line, warn

TRIAL_ROWS, TRIAL_SD = 8, 4.0
# The kernel computes in fp32, and rounds only the gradient to the logits' type.
LOSS_TOLERANCE = 1e-4

# The cards on which the kernel has given a wrong result, or does not agree with the plain path.
distrusted: set[torch.device] = set()


def triton_failure(device: torch.device) -> str | None:
    """Say why Triton fails here, if it does. It needs a C compiler and Python's headers."""
    logits = torch.zeros(1, 2, device=device)
    targets = torch.zeros(1, dtype=torch.int64, device=device)
    try:
        from trunkline.train.objectives import softmax_kernel

        softmax_kernel.cross_entropy_(logits, targets, with_gradient=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return first_line(error)
    return None


@functools.cache
def has_kernel(device: torch.device) -> bool:
    """Say whether the Triton kernel runs on this device, and warn once if a GPU lacks it."""
    if device.type != "cuda":
        return False
    failure = triton_failure(device)
    if failure:
        warn(f"Triton does not run here, so the loss takes its slower path: {failure}")
    return not failure


@functools.cache
def kernel_is_right(device: torch.device, vocab_size: int, stride: int, dtype: torch.dtype) -> bool:
    """Compare the kernel with torch's losses and gradient, on random rows of this layout."""
    from trunkline.train.objectives import softmax_kernel

    generator = torch.Generator().manual_seed(0)
    drawn = (TRIAL_SD * torch.randn(TRIAL_ROWS, stride, generator=generator)).to(dtype)
    targets = torch.linspace(0, vocab_size - 1, TRIAL_ROWS).long()
    exact = drawn[:, :vocab_size].double()
    expected = functional.cross_entropy(exact, targets, reduction="none")
    gradient = exact.softmax(1)
    gradient[range(TRIAL_ROWS), targets] -= 1
    rounding = 4 * torch.finfo(dtype).eps + LOSS_TOLERANCE
    for with_gradient in (False, True):
        logits = drawn.to(device, copy=True)[:, :vocab_size]
        losses, _ = softmax_kernel.cross_entropy_(logits, targets.to(device), with_gradient)
        if not torch.allclose(losses.cpu().double(), expected, LOSS_TOLERANCE, LOSS_TOLERANCE):
            return False
    return torch.allclose(logits.cpu().double(), gradient, rtol=rounding, atol=1e-6)


def takes_kernel(logits: Tensor) -> bool:
    """Say whether these logits can go through the kernel, which is checked for their layout."""
    device = logits.device
    if device in distrusted or not has_kernel(device):
        return False
    if not kernel_is_right(device, logits.shape[-1], logits.stride(-2), logits.dtype):
        warn("the Triton kernel gives wrong values here, so the loss takes its slower path")
        distrusted.add(device)
    return device not in distrusted


def kernel_name(device: torch.device) -> str:
    """Name the path that the softmax takes on this device, for a run's record."""
    return "triton" if has_kernel(device) and device not in distrusted else "plain"


def cross_entropy_(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    """Compute each row's loss, and whether no other token is likelier than its target.

    The logits are used up. With `with_gradient`, they become the gradient of the summed losses.
    """
    if takes_kernel(logits):
        from trunkline.train.objectives import softmax_kernel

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
