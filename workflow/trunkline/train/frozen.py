"""Holding LoRA's frozen weights in bf16, with the numbers that they would give in fp32.

Autocast rounds a linear layer's weight to bf16 at every use, so it can as well be rounded once.
Any other weight is used as it is. It is held in bf16 only if the checkpoint has it so, and its
module then sees it in fp32 for the time of each call. Under FSDP2 all weights are gathered in bf16
anyway, and nothing has to be done.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.train.lora import TRANSPOSED

# Some models choose their experts outside autocast, with these weights unrounded.
ROUTER = re.compile(r"(^|[._])(gate|router)($|\.)")


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == TRANSPOSED


def _widen(module: nn.Module, _: Any) -> None:
    for name, weight in module.named_parameters(recurse=False):
        if not (_is_linear(module) and torch.is_autocast_enabled(weight.device.type)):
            # An instance's own attribute hides the parameter of that name.
            vars(module)[name] = weight.float()


def _narrow_again(module: nn.Module, *_: Any) -> None:
    for name, _weight in module.named_parameters(recurse=False):
        vars(module).pop(name, None)


def _widened_rows(_module: nn.Module, _inputs: Any, rows: Tensor) -> Tensor:
    return rows.float()


def narrowed(model: nn.Module, is_exact: bool, are_gathered_narrow: bool) -> set[int]:
    """Prepare a model for frozen weights in bf16, and return the ids of those that may be.

    `is_exact` says that the checkpoint is in bf16, so that no weight is changed by rounding.
    """
    frozen = {id(weight) for weight in model.parameters() if not weight.requires_grad}
    if are_gathered_narrow:
        return frozen
    for name, module in model.named_modules() if not is_exact else ():
        is_rounded = _is_linear(module) and not ROUTER.search(name)
        own = module.parameters(recurse=False)
        frozen -= {id(weight) for weight in own if weight.dim() < 2 or not is_rounded}
    for module in model.modules():
        if frozen.isdisjoint(map(id, module.parameters(recurse=False))):
            continue
        if type(module) is nn.Embedding:
            # Only the rows that are looked up, and not the whole table.
            module.register_forward_hook(_widened_rows)
        else:
            module.register_forward_pre_hook(_widen)
            module.register_forward_hook(_narrow_again, always_call=True)
    return frozen
