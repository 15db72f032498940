"""The Triton kernel that turns rows of logits into their losses and, in place, their gradient.

A program takes one row. Its arithmetic is fp32 in registers, so no wide copy of the logits is ever
in the card's memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.train.parallel.tensors import padded_width

# A row of up to this many logits stays in registers, and is read once.
WHOLE_ROW = 32_768
# A longer one is read twice, in blocks of this size.
BLOCK = 8192
LOGITS_FOR_A_WARP = 1024


@triton.jit
def _load_block(
    row: tl.tensor, columns: tl.tensor, vocab_size: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    # A mask that ends in the middle of 16 bytes makes every load of the row a narrow one.
    block = tl.load(row + columns, mask=columns < width, other=-float("inf")).to(tl.float32)
    if width > vocab_size:
        block = tl.where(columns < vocab_size, block, -float("inf"))
    return block


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    losses: tl.tensor,
    hits: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    with_gradient: tl.constexpr,
) -> None:
    # 64 bits, since a chunk can hold more than 2^31 logits.
    number = tl.program_id(0).to(tl.int64)
    row = logits + number * row_stride
    target = tl.load(targets + number).to(tl.int32)
    counted = target >= 0
    picked = tl.load(row + target, mask=counted, other=0.0).to(tl.float32)

    # The largest logit, and the sum of exp(logit - largest), kept up to date block by block.
    columns = tl.arange(0, block)
    values = _load_block(row, columns, vocab_size, width)
    largest = tl.max(values, 0)
    weights = tl.exp(values - largest)
    total = tl.sum(weights, 0)
    for start in range(block, vocab_size, block):
        values = _load_block(row, start + columns, vocab_size, width)
        new_largest = tl.maximum(largest, tl.max(values, 0))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(values - new_largest), 0)
        largest = new_largest
    tl.store(losses + number, tl.where(counted, tl.log(total) + (largest - picked), 0.0))
    tl.store(hits + number, counted & (picked >= largest))

    if with_gradient:
        scale = counted.to(tl.float32)
        if scales is not None:
            scale *= tl.load(scales + number)
        # Every thread has read the target's logit before any overwrites it.
        tl.debug_barrier()
        # Last block first, since that is the likeliest to be in the cache still.
        for back in range(tl.cdiv(vocab_size, block)):
            at = (tl.cdiv(vocab_size, block) - 1 - back) * block + columns
            if vocab_size > block:
                weights = tl.exp(_load_block(row, at, vocab_size, width) - largest)
            gradient = weights * (scale / total) - tl.where(at == target, scale, 0.0)
            tl.store(row + at, gradient, mask=at < width)


def launch_shape(vocab_size: int) -> tuple[int, int]:
    """Choose the number of logits in a block, and of the warps that share it."""
    block = triton.next_power_of_2(vocab_size) if vocab_size <= WHOLE_ROW else BLOCK
    return block, max(1, block // LOGITS_FOR_A_WARP)


def _usable_width(rows: Tensor) -> int:
    """Give the length of a row with its padding, if every row has that, and else without."""
    count, vocab_size = rows.shape
    width = padded_width(vocab_size)
    room = rows.untyped_storage().nbytes() // rows.element_size() - rows.storage_offset()
    return width if rows.stride(0) == width and room >= count * width else vocab_size


def cross_entropy_(
    logits: Tensor, targets: Tensor, with_gradient: bool, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute each row's loss, and whether no other token is likelier than its target.

    With `with_gradient`, the logits become the gradient of the losses, each times its row's scale.
    A row with a negative target has no loss and no gradient. Padding between rows is overwritten.
    """
    vocab_size = logits.shape[-1]
    rows = logits.view(-1, vocab_size)
    assert rows.stride(1) == 1, "a row's logits lie side by side"
    losses = logits.new_empty(targets.shape, dtype=torch.float32)
    hits = logits.new_empty(targets.shape, dtype=torch.bool)
    block, warps = launch_shape(vocab_size)
    cross_entropy_kernel[(len(rows),)](
        rows,
        targets.contiguous(),
        None if scales is None else scales.contiguous(),
        losses,
        hits,
        rows.stride(0),
        vocab_size,
        _usable_width(rows),
        block,
        with_gradient,
        num_warps=warps,
    )
    if with_gradient:
        # So that autograd complains if something still needs the old values.
        torch.autograd.graph.increment_version(logits)
    return losses, hits
