"""Mixtures of experts, which keep the matrices of all their experts in one weight of three axes."""

from typing import Any

import torch
from torch import nn


def _own_stacks(module: nn.Module) -> list[str]:
    if isinstance(module, nn.modules.conv._ConvNd):
        return []
    own = module.named_parameters(recurse=False)
    return [
        name
        for name, weight in own
        if weight.dim() == 3 and min(weight.shape[1:]) > 1 < len(weight)
    ]


def stacks(model: nn.Module) -> set[int]:
    """Find the ids of the weights that hold a matrix for each expert."""
    modules = model.modules()
    return {id(module._parameters[name]) for module in modules for name in _own_stacks(module)}


def _cast(module: nn.Module, _: Any) -> None:
    for name in _own_stacks(module):
        weight = module._parameters[name]
        assert weight is not None
        if torch.is_autocast_enabled(weight.device.type):
            # An instance's own attribute hides the parameter of that name.
            vars(module)[name] = weight.to(torch.get_autocast_dtype(weight.device.type))


def _uncast(module: nn.Module, *_: Any) -> None:
    for name in _own_stacks(module):
        vars(module).pop(name, None)


def follow_autocast(model: nn.Module) -> None:
    """Have Transformers' experts multiplied in autocast's type, which grouped products ignore."""
    theirs = (each for each in model.modules() if type(each).__module__.startswith("transformers."))
    for module in filter(_own_stacks, theirs):
        module.register_forward_pre_hook(_cast)
        module.register_forward_hook(_uncast, always_call=True)
