"""A Transformers causal LM as GRPO's policy: whole or with LoRA, on several ranks under FSDP2.

The reference is a frozen copy, or with LoRA the actor with its adapters off. For sampling,
`PooledDecoder` is a further copy of the model, whose KV cache lies in the rollout engine's pool.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from trunkline.base.errors import InputError
from trunkline.spec.combinations import grpo_conflicts
from trunkline.spec.recipes import GrpoRecipe
from trunkline.train.loop import Batch
from trunkline.train.models import lora
from trunkline.train.objectives.log_probs import picked_log_probs
from trunkline.train.parallel.tensors import local
from trunkline.train.parallel.wrapping import leave_whole, sharder
from trunkline.train.pretrained import Loading, Origin, skeleton, without_dropout
from trunkline.train.ranks import Ranks
from trunkline.train.rl.engine import Decoder, compute_type
from trunkline.train.rl.policy import Policy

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


class _LogProbs(nn.Module):
    """A model whose forward is the log-probs of its responses.

    As the root of FSDP2 it owns the embedding and the head, so they stay tied.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, seen: Tensor, responses: Tensor) -> Tensor:
        length = responses.shape[1]
        logits = self.model(
            input_ids=tokens,
            attention_mask=seen,
            position_ids=positions_of(seen),
            use_cache=False,
            logits_to_keep=length,
        ).logits
        # A slice's backward makes a copy, so slice only for a model that has kept them all.
        logits = logits if logits.shape[1] == length else logits[:, -length:]
        return picked_log_probs(logits, responses)


class PretrainedPolicy(Policy):
    def __init__(
        self, recipe: GrpoRecipe, origin: Origin, device: torch.device, ranks: Ranks
    ) -> None:
        self.recipe, self.origin, self.device, self.ranks = recipe, origin, device, ranks
        config = origin.config().to_dict() if origin.pretrained else {}
        conflicts = list(grpo_conflicts(recipe, config))
        if conflicts:
            raise InputError(f"{origin.place}: {conflicts[0]}")
        self.actor = self._load(trained=True)
        # With LoRA, the reference is the actor without its adapters.
        self.reference = None if recipe.lora else self._load(trained=False)
        self.model = self.actor.model
        self.trainer = self.new_trainer(self.model, ranks)

    def _load(self, trained: bool) -> Any:
        recipe, ranks = self.recipe, self.ranks
        loading = Loading(self.origin, without_dropout(self.origin.config()), "sdpa", ranks)
        loading.model.requires_grad_(trained)
        if recipe.lora:
            loading.add_lora(recipe.lora)
        if trained and recipe.gradient_checkpointing:
            loading.add_checkpointing()
        shard = sharder(self.device, ranks, recipe.precision) if ranks.count > 1 else leave_whole
        scorer = _LogProbs(loading.finish(self.device, lambda layer: shard(layer, True)))
        shard(scorer, False)
        return scorer

    def log_probs(self, batch: Batch, reference: bool = False) -> Tensor:
        seen, most = batch.extras[0], batch.targets.shape[1]
        # Columns that hold nothing but padding are left out, unless the worst case is wanted.
        first, length = 0, most
        if not self.recipe.full_length:
            first, length = int((~seen.any(0)).sum()), int((batch.targets >= 0).sum(1).max())
        columns = slice(first, seen.shape[1] - most + length)
        scorer = self.reference if reference and self.reference else self.actor
        with lora.switched_off(self.model) if reference else nullcontext():
            found = scorer(batch.inputs[:, columns], seen[:, columns], batch.targets[:, :length])
        if self.ranks.count > 1 and not torch.is_grad_enabled():
            # No backward pass will come to free the root's gathered weights.
            scorer.reshard()
        return functional.pad(found, (0, most - length))

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return lora.merged(self.model)

    def held(self) -> list[Tensor]:
        scorers = filter(None, [self.actor, self.reference])
        return [local(weight) for scorer in scorers for weight in scorer.parameters()]

    def decoder(self) -> Decoder:
        model = skeleton(self.model.config, "sdpa", self.origin.place)
        return PooledDecoder(model, compute_type(self.recipe), self.device, self.origin.place)
