"""A Transformers causal LM in training, with its plain or chunked loss.

`load_model` builds it with a fine-tune's attention, LoRA and checkpointing, and `Scored` makes its
forward pass the summed loss. Pretraining shares `outputs` and the checks. Transformers has hundreds
of architectures, and one that ignores an argument does so silently. So the model is first tried on
a few tokens, to check what the chunked loss, packing and Ulysses take for granted.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import is_flash_attn_2_available

from trunkline.base.errors import InputError
from trunkline.data.rows import IGNORED
from trunkline.spec.combinations import conflicts, head_changes
from trunkline.spec.recipes import FinetuneRecipe
from trunkline.train.loop import Batch
from trunkline.train.models.experts import follow_autocast
from trunkline.train.objectives.auxiliary import Auxiliary, Output
from trunkline.train.objectives.loss import chunked_nll, plain_nll
from trunkline.train.parallel import ulysses
from trunkline.train.pretrained import Loading, Origin, usual_attention, without_dropout
from trunkline.train.ranks import Ranks

# Checking that a model does what a recipe takes for granted.

TOKENS = torch.tensor([[3, 4, 5, 6], [7, 8, 5, 6]])
POSITIONS = torch.arange(4).expand(2, 4)


def _same(a: Tensor, b: Tensor) -> bool:
    """Say whether two outputs differ by no more than another batch shape would make them."""
    limit = 1e-4 if a.dtype == torch.float32 else 4 * torch.finfo(a.dtype).eps
    return bool((a.float() - b.float()).norm() <= limit * a.float().norm())


def _hidden(model: PreTrainedModel, tokens: Tensor, positions: Tensor, **more: Any) -> Tensor:
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    return model.base_model(**inputs, **more)[0]


@torch.no_grad()
def head_fault(model: PreTrainedModel) -> str | None:
    """Say why a head is no bare linear map, which the chunked loss could go around."""
    causes, head = head_changes(model.config.to_dict()), model.eval().get_output_embeddings()
    if type(head) is not nn.Linear:
        causes.append("its head is not a plain linear layer")
    elif not causes:
        logits = model(TOKENS, use_cache=False).logits
        by_head = head(model.base_model(TOKENS, use_cache=False)[0])
        same_shape = by_head.shape == logits.shape
        if not (same_shape and torch.allclose(logits.float(), by_head.float(), atol=1e-5)):
            causes.append("its logits are not its head's output")
    return causes[0] if causes else None


def check_head(model: PreTrainedModel, place: str) -> None:
    cause = head_fault(model)
    if cause:
        raise InputError(f'{place}: this model cannot use "loss: chunked_nll": {cause}')


@torch.no_grad()
def check_packing(model: PreTrainedModel, place: str) -> None:
    """Refuse a model in which packed documents see each other."""
    # The two rows differ in their first document, and share their second.
    first, second = _hidden(model, TOKENS, POSITIONS % 2)[:, 2:]
    if not _same(first, second):
        raise InputError(
            f'{place}: this model cannot use "packing": it lets packed documents see each other'
        )


@torch.no_grad()
def check_ulysses(model: PreTrainedModel, place: str) -> None:
    """Refuse a model whose positions meet outside attention.

    With attention that mixes nothing, a slice of a row must come out as in the whole row.
    """
    unsupported = []

    def without_mixing(
        module: Any, query: Tensor, _: Tensor, value: Tensor, *rest: Any, **given: Any
    ) -> Any:
        extras = (given.get(name) for name in ("s_aux", "position_bias"))
        unsupported.append(ulysses.ARGUMENT not in given or any(x is not None for x in extras))
        # The query too, since that is where rotary positions show.
        shared = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return (shared + query[..., :1]).transpose(1, 2).contiguous(), None

    usual, marked = ALL_ATTENTION_FUNCTIONS["sdpa"], {ulysses.ARGUMENT: True}
    ALL_ATTENTION_FUNCTIONS["sdpa"] = without_mixing
    try:
        whole = _hidden(model, TOKENS, POSITIONS, **marked)[:, 2:]
        part = _hidden(model, TOKENS[:, 2:], POSITIONS[:, 2:], **marked)
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = usual
    if not unsupported or any(unsupported) or not _same(whole, part):
        raise InputError(
            f'{place}: this model cannot use "ulysses": its positions meet in more than plain '
            "attention"
        )


# Loading the model, and its loss.

KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "math": SDPBackend.MATH}
# An older FSDP2 wants one type for all weights of a layer, frozen or not.
SHARDS_MIXED_TYPES = torch.__version__ >= "2.13"


def attention_kernel(recipe: FinetuneRecipe) -> AbstractContextManager[Any]:
    """Select the recipe's kernel. Backward needs it too, as checkpointed layers run again."""
    return sdpa_kernel(KERNELS[recipe.attention]) if recipe.attention in KERNELS else nullcontext()


def _probe(recipe: FinetuneRecipe, model: PreTrainedModel, place: str) -> None:
    if recipe.loss == "chunked_nll":
        check_head(model, place)
    if recipe.packing:
        check_packing(model, place)
    if recipe.ulysses > 1:
        check_ulysses(model, place)


def _attention(recipe: FinetuneRecipe, config: Any, place: str) -> str:
    """Choose the attention that Transformers builds the model with, or refuse the recipe's."""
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
    """Load the recipe's model. What it trains is in fp32, whatever the checkpoint's type.

    `keep` gets each layer once it is filled, and may shard it. A pair's result is its memory, so
    `in_a_pair` a frozen base stays in fp32, as it is in stored pairs.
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
    model = loading.finish(device, keep)
    follow_autocast(model)
    return model


def _no_loss(logits: Tensor, *_: Any, **__: Any) -> Tensor:
    return logits.new_zeros((), dtype=torch.float32)


def outputs(model: Any, as_states: bool, targets: Tensor | None = None, **inputs: Any) -> Output:
    """Compute a model's last hidden states or its logits, and what it adds to its loss.

    That is whatever its own code adds when given `labels`, so its cross-entropy is set to zero.
    With `targets`, the padding after a row's last one has no part in it.
    """
    if not getattr(model.config.get_text_config(), "output_router_logits", False):
        return (model.base_model(**inputs)[0] if as_states else model(**inputs).logits), None
    states = []

    def keep(_module: nn.Module, _inputs: Any, output: Any) -> None:
        states.append(output[0])
        if targets is not None and getattr(output, "router_logits", None):
            is_early = (targets != IGNORED).flip(1).cumsum(1).flip(1) > 0
            real = functional.pad(is_early[:, :-1], (1, 0), value=True).flatten()
            of_layers = (each.reshape(len(real), -1)[real] for each in output.router_logits)
            output.router_logits = tuple(of_layers)

    with model.base_model.register_forward_hook(keep):
        model.loss_function = _no_loss
        try:
            found = model(**inputs, labels=inputs["input_ids"], logits_to_keep=int(as_states))
        finally:
            del model._loss_function
    return states[0] if as_states else found.logits, found.loss


class Scored(nn.Module):
    """A model whose forward is its summed loss.

    As the root of FSDP2 it owns the embedding and the head, so they stay tied, and the chunked loss
    reads a weight that has been gathered once.
    """

    def __init__(self, model: PreTrainedModel, recipe: FinetuneRecipe, hits: Tensor) -> None:
        super().__init__()
        self.auxiliary = Auxiliary()
        # `hits` counts the targets that no other token is likelier than.
        self.model, self.recipe, self.hits = model, recipe, hits

    def forward(
        self, tokens: Tensor, targets: Tensor, positions: Tensor, count: int, **more: Any
    ) -> Tensor:
        # Transformers keeps packed documents apart only with positions, no mask and no cache.
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False, **more}
        output, added = outputs(self.model, self.recipe.loss != "nll", targets, **inputs)
        if self.recipe.loss == "nll":
            loss = plain_nll(output, targets, self.hits)
        else:
            head, chunk = self.model.get_output_embeddings(), self.recipe.loss_chunk
            loss = chunked_nll(output, head.weight, targets, chunk, head.bias, count, self.hits)
        return self.auxiliary.added(loss, added, count)


def summed_loss(scored: nn.Module, recipe: FinetuneRecipe, group: Any, batch: Batch) -> Tensor:
    """Sum a batch's loss. Its extras are its positions, and for Ulysses the whole rows'."""
    parts = [batch.inputs, batch.targets, batch.extras[0]]
    one_row = recipe.packing and recipe.attention == "flash_attention_2"
    if recipe.ulysses > 1:
        split = ulysses.Split(group, batch.extras[1], recipe.packing, one_row)
        return scored(*parts, batch.count, **{ulysses.ARGUMENT: split})
    return scored(*(part.reshape(1, -1) if one_row else part for part in parts), batch.count)
