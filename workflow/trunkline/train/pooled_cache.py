"""A Transformers model for the rollout engine, with its keys and values in the engine's pool."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from trunkline.base.errors import InputError
from trunkline.train.engine import Decoder

# Prompts go through the model in groups of about this many tokens, as they do in vLLM.
PREFILL_TOKENS = 8192


def positions_of(seen: Tensor) -> Tensor:
    return (seen.cumsum(1) - 1).clamp(min=0)


class _PooledLayer(DynamicLayer):
    def __init__(self, room: Tensor, filled: int, place: str) -> None:
        super().__init__()
        self.room, self.place, self.is_initialized = room, place, True
        self.keys, self.values = room[..., :filled, :]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.keys.shape[2]
        free = self.room[..., start : start + keys.shape[2], :]
        if not keys.shape == values.shape == free.shape[1:]:
            raise InputError(f"{self.place}: this model's keys and values do not fit the pool")
        free[0], free[1] = keys, values
        self.keys, self.values = self.room[..., : start + keys.shape[2], :]
        return self.keys, self.values


class PooledDecoder(Decoder):
    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, device: torch.device, place: str
    ) -> None:
        config = model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 0)
        if not heads:
            raise InputError(f"{place}: this model has no attention, so no keys for the pool")
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        heads = getattr(config, "num_key_value_heads", None) or heads
        super().__init__(model, dtype, device, (config.num_hidden_layers, heads, width))
        self.place = place

    def logits(self, tokens: Tensor, seen: Tensor, cache: Tensor, start: int) -> Tensor:
        rows = max(1, PREFILL_TOKENS // tokens.shape[1])
        groups = zip(tokens.split(rows), seen.split(rows), cache.split(rows, 2), strict=True)
        return torch.cat([self._group(*group, start) for group in groups])

    def _group(self, tokens: Tensor, seen: Tensor, cache: Tensor, start: int) -> Tensor:
        layers = [_PooledLayer(room, start, self.place) for room in cache]
        output = self.model(
            input_ids=tokens,
            attention_mask=seen,
            position_ids=positions_of(seen)[:, start:],
            cache=Cache(layers=layers),
            use_cache=True,
            logits_to_keep=1,
        )
        if layers[0].get_seq_length() != seen.shape[1]:
            raise InputError(f"{self.place}: this model does not keep its keys in the pool")
        return output.logits[:, -1]
