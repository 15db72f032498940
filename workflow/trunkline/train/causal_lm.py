"""A Transformers causal LM under a fine-tuning recipe, with its plain or chunked loss."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from trunkline.base.errors import InputError
from trunkline.spec.combinations import conflicts
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.train import probes, ulysses
from trunkline.train.loop import Batch
from trunkline.train.loss import chunked_nll, plain_nll
from trunkline.train.pretrained import Loading, Origin, usual_attention, without_dropout
from trunkline.train.ranks import Ranks

KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH}
# An older FSDP2 wants one type for all weights of a layer, frozen or not.
SHARDS_MIXED_TYPES = torch.__version__ >= "2.13"


def attention_kernel(recipe: FinetuneRecipe) -> AbstractContextManager[Any]:
    """The recipe's kernel. The backward pass needs it too, since checkpointed layers run again."""
    return sdpa_kernel(KERNELS[recipe.attention]) if recipe.attention in KERNELS else nullcontext()


def _probe(recipe: FinetuneRecipe, model: PreTrainedModel, place: str) -> None:
    if recipe.loss == "chunked_nll":
        probes.check_head(model, place)
    if recipe.packing:
        probes.check_packing(model, place)
    if recipe.ulysses > 1:
        probes.check_ulysses(model, place)


def _attention(recipe: FinetuneRecipe, config: Any, place: str) -> str:
    """The attention that Transformers is to build the model with."""
    if recipe.attention == "flash_attention_2" and not is_flash_attn_2_available():
        # Transformers would fetch other code from the Hub, which no identity holds.
        raise InputError(
            f'{place}: "attention: flash_attention_2" needs the flash-attn package, built for this '
            'GPU. Install it, or use torch\'s own kernel with "attention: flash".'
        )
    if recipe.attention not in ("sdpa", *KERNELS):
        return recipe.attention
    if usual_attention(config) == "eager" and (recipe.attention in KERNELS or recipe.ulysses > 1):
        key = (
            f"ulysses: {recipe.ulysses}" if recipe.ulysses > 1 else f"attention: {recipe.attention}"
        )
        raise InputError(
            f'{place}: {config.model_type} cannot use torch\'s attention kernels, which "{key}" '
            'needs. Leave that out, and it gets "attention: eager".'
        )
    return "sdpa"


def load_model(
    recipe: FinetuneRecipe,
    origin: Origin,
    device: torch.device,
    ranks: Ranks,
    keep: Callable[[nn.Module], object],
    in_a_pair: bool = False,
) -> PreTrainedModel:
    """The recipe's model. What it trains is in fp32, whatever the checkpoint's type.

    A pair's result is its memory, so there a frozen base is in fp32 as it is in stored pairs.
    """
    config, place = origin.config(), origin.place
    found = list(conflicts(recipe, config.to_dict()))
    if found:
        raise InputError(f"{place}: {found[0]}")
    attention = _attention(recipe, config, place)
    loading = Loading(
        origin, config if recipe.dropout else without_dropout(config), attention, ranks
    )
    if loading.source:
        _probe(recipe, loading.source, place)
    if recipe.ulysses > 1:
        ulysses.wrap_attention(attention)
    if recipe.untie_head:
        loading.untie_head()
    if recipe.lora:
        loading.add_lora(recipe.lora)
    if (
        recipe.loss == "chunked_nll"
        and type(loading.model.get_output_embeddings()) is not nn.Linear
    ):
        raise InputError(
            f"{place}: the chunked loss goes around the head, so LoRA cannot target it"
        )
    is_sharded = recipe.parallel == "fsdp2"
    if recipe.freezes_in_bf16 and not in_a_pair and (SHARDS_MIXED_TYPES or not is_sharded):
        loading.narrow_frozen_weights(is_sharded)
    if recipe.gradient_checkpointing:
        loading.add_checkpointing()
    return loading.finish(device, keep)


class Scored(nn.Module):
    """A model whose forward is its summed loss.

    As the root of FSDP2 it owns the embedding and the head, so they stay tied, and the chunked loss
    reads a weight that has been gathered once.
    """

    def __init__(self, model: PreTrainedModel, recipe: FinetuneRecipe, hits: Tensor) -> None:
        super().__init__()
        # `hits` counts the targets that no other token is likelier than.
        self.model, self.recipe, self.hits = model, recipe, hits

    def forward(
        self, tokens: Tensor, targets: Tensor, positions: Tensor, count: int, **more: Any
    ) -> Tensor:
        # Transformers keeps packed documents apart only with positions, no mask and no cache.
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False, **more}
        if self.recipe.loss == "nll":
            return plain_nll(self.model(**inputs).logits, targets, self.hits)
        head, chunk = self.model.get_output_embeddings(), self.recipe.loss_chunk
        hidden = self.model.base_model(**inputs)[0]
        return chunked_nll(hidden, head.weight, targets, chunk, head.bias, count, self.hits)


def summed_loss(scored: nn.Module, recipe: FinetuneRecipe, group: Any, batch: Batch) -> Tensor:
    """A batch's loss. Its extras are its positions, and under Ulysses those of the whole rows."""
    parts = [batch.inputs, batch.targets, batch.extras[0]]
    one_row = recipe.packing and recipe.attention == "flash_attention_2"
    if recipe.ulysses > 1:
        split = ulysses.Split(group, batch.extras[1], recipe.packing, one_row)
        return scored(*parts, batch.count, **{ulysses.ARGUMENT: split})
    return scored(*(part.reshape(1, -1) if one_row else part for part in parts), batch.count)
