"""Trying a model on a few tokens, to see that it does what a recipe takes for granted.

Transformers has hundreds of architectures, and one that ignores an argument does so silently.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from trunkline.base.errors import InputError
from trunkline.spec.combinations import head_changes
from trunkline.train import ulysses

TOKENS = torch.tensor([[3, 4, 5, 6], [7, 8, 5, 6]])
POSITIONS = torch.arange(4).expand(2, 4)


def _same(a: Tensor, b: Tensor) -> bool:
    """Whether two outputs differ by no more than a batch of another shape would make them."""
    limit = 1e-4 if a.dtype == torch.float32 else 4 * torch.finfo(a.dtype).eps
    return bool((a.float() - b.float()).norm() <= limit * a.float().norm())


def _hidden(model: PreTrainedModel, tokens: Tensor, positions: Tensor, **more: Any) -> Tensor:
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    return model.base_model(**inputs, **more)[0]


@torch.no_grad()
def check_head(model: PreTrainedModel, place: str) -> None:
    """Refuse a head that is no bare linear map, since the chunked loss goes around it."""
    causes, head = head_changes(model.config.to_dict()), model.eval().get_output_embeddings()
    if type(head) is not nn.Linear:
        causes.append("its head is not a plain linear layer")
    elif not causes:
        logits = model(TOKENS, use_cache=False).logits
        by_head = head(model.base_model(TOKENS, use_cache=False)[0])
        same_shape = by_head.shape == logits.shape
        if not (same_shape and torch.allclose(logits.float(), by_head.float(), atol=1e-5)):
            causes.append("its logits are not its head's output")
    if causes:
        raise InputError(f'{place}: this model cannot use "loss: chunked_nll": {causes[0]}')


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
