"""Keeping fp32 attention with grouped keys away from torch's quadratic kernel.

On a GPU, only the kernels for half precision share a key among several queries. In fp32 torch falls
back to one that holds every score. Given a key for each query head, it takes the efficient one.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


@contextmanager
def ungrouped(module: Any, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a key and a value for each query head, while the layer acts as if ungrouped."""
    groups = getattr(module, "num_key_value_groups", 1)
    module.num_key_value_groups = 1
    try:
        yield key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    finally:
        module.num_key_value_groups = groups


def _attend(
    inner: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *rest: Any,
    **options: Any,
) -> Any:
    in_fp32 = value.dtype == torch.float32 and not torch.is_autocast_enabled("cuda")
    # With a mask, Transformers makes the copies itself.
    shares_keys = key.shape[1] < query.shape[1] and attention_mask is None
    if not (query.is_cuda and in_fp32 and shares_keys):
        return inner(module, query, key, value, attention_mask, *rest, **options)
    with ungrouped(module, key, value) as (keys, values):
        return inner(module, query, keys, values, None, *rest, **options)


@functools.cache
def wrap_attention() -> None:
    """Put this before Transformers' `sdpa` attention, once in a process."""
    ALL_ATTENTION_FUNCTIONS["sdpa"] = functools.partial(_attend, ALL_ATTENTION_FUNCTIONS["sdpa"])
