"""Ulysses sequence parallelism, which splits each row over several ranks.

A rank holds a slice of each row. Only attention needs whole rows, so before it an all-to-all
exchange gives each rank the whole rows of some heads, and after it another undoes that. This wraps
Transformers' attention function, and leaves the model's own code as it is.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from trunkline.train.grouped_keys import ungrouped

# The argument of a model's forward that carries a `Split` to its attention layers.
ARGUMENT = "ulysses_split"


@dataclass(frozen=True)
class Split:
    group: distributed.ProcessGroup
    # [rows, length] of the whole rows. They restart with each packed document.
    positions: Tensor
    packed: bool
    # The flash-attn package finds packed documents only in a batch of one row.
    one_row: bool


class _Exchange(torch.autograd.Function):
    """Cut one axis into a piece for each rank, and join the pieces received along another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, cut: int, join: int, group: Any) -> Tensor:
        ctx.back = (join, cut, group)
        sent = torch.stack(tensor.chunk(group.size(), cut)).contiguous()
        received = torch.empty_like(sent)
        distributed.all_to_all_single(received, sent, group=group)
        return torch.cat(received.unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.back), None, None, None


def _mask(split: Split, window: int | None) -> Tensor | None:
    """Build the mask, [rows, 1, query, key], or None where attention is plainly causal."""
    length = split.positions.shape[1]
    if not split.packed and (window or length) >= length:
        return None
    at = torch.arange(length, device=split.positions.device)
    reach = split.positions.clamp(max=(window or length) - 1)
    return ((at <= at[:, None]) & (at >= (at - reach)[..., None]))[:, None]


def _attend(
    inner: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
    **options: Any,
) -> Any:
    """Attend across ranks: from [rows, heads, slice, size] to [rows, slice, heads, size]."""
    split = options.pop(ARGUMENT, None)
    if split is None:
        return inner(module, query, key, value, *rest, **options)
    if key.shape[1] % split.group.size() == 0:
        return _attend_to_whole_rows(inner, module, (query, key, value), split, options)
    # There are too few keys to share out.
    with ungrouped(module, key, value) as (keys, values):
        return _attend_to_whole_rows(inner, module, (query, keys, values), split, options)


def _attend_to_whole_rows(
    inner: Callable[..., Any],
    module: Any,
    slices: tuple[Tensor, Tensor, Tensor],
    split: Split,
    options: dict[str, Any],
) -> Any:
    whole = [_Exchange.apply(tensor, 1, 2, split.group) for tensor in slices]
    # Transformers made its mask and positions for the slice.
    options.pop("attention_mask", None)
    options["position_ids"] = split.positions
    if split.one_row:
        whole = [tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in whole]
        options["position_ids"] = split.positions.reshape(1, -1)
    takes_no_mask = "flash" in module.config._attn_implementation
    mask = None if takes_no_mask else _mask(split, options.get("sliding_window"))
    output, _ = inner(module, *whole, mask, **options)
    output = output.reshape(*split.positions.shape, *output.shape[2:])
    return _Exchange.apply(output, 1, 2, split.group), None


@functools.cache
def wrap_attention(name: str) -> None:
    """Put Ulysses before an attention of Transformers'. A call without a `Split` goes through."""
    ALL_ATTENTION_FUNCTIONS[name] = functools.partial(_attend, ALL_ATTENTION_FUNCTIONS[name])
