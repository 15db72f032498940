"""LoRA through peft, which is imported only where a recipe has it.

Adapters are injected into the model itself, with no wrapper around it. They can be switched off,
which gives GRPO its reference model, merged into the base weights, or saved in peft's format. To
save memory, `narrowed` lets the frozen base be held in bf16 wherever that changes no number.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trunkline.base.errors import InputError
from trunkline.spec.parts import Lora
from trunkline.train.parallel.tensors import whole

# Holding LoRA's frozen weights in bf16, with the numbers that they would give in fp32.
#
# Autocast rounds a linear layer's weight to bf16 at every use, so it can as well be rounded once.
# Any other weight is used as it is. It is held in bf16 only if the checkpoint has it so, and its
# module then sees it in fp32 for the time of each call. Under FSDP2 all weights are gathered in
# bf16 anyway, and nothing has to be done.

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


# The adapters.

ADAPTER = "default"
# GPT-2's name for a linear layer that keeps its weight transposed.
TRANSPOSED = "Conv1D"


def is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "reset_lora_parameters")


def config_for(model: Any, lora: Lora, place: str) -> Any:
    """Make peft's config. The targets are checked here, since peft lets a misspelt one pass."""
    from peft import LoraConfig

    kinds = {
        name: type(module).__name__
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or type(module).__name__ == TRANSPOSED
    }
    chosen = set()
    for target in lora.targets:
        found = {name for name in kinds if f".{name}".endswith(f".{target}")}
        if not found:
            known = ", ".join(sorted({name.rpartition(".")[2] for name in kinds}))
            raise InputError(
                f'{place}: this model has no linear layer "{target}" for lora.targets. '
                f"It has {known}."
            )
        chosen |= found
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets),
        fan_in_fan_out=all(kinds[name] == TRANSPOSED for name in chosen),
        task_type="CAUSAL_LM",
    )


def inject(model: Any, lora: Lora, place: str) -> None:
    """Add adapters to the model, and freeze all its other weights."""
    from peft import inject_adapter_in_model

    inject_adapter_in_model(config_for(model, lora, place), model, ADAPTER)
    # Peft takes some names of linear layers to mean the stacked weights of a mixture too.
    for name in (name for name, each in model.named_modules() if hasattr(each, "parameter_name")):
        raise InputError(
            f"{place}: lora.targets reach the experts or the router in {name}, which are no linear "
            "layers. Name only those of the attention, or fine-tune the whole model."
        )


def initialize(modules: Iterable[Any]) -> None:
    for module in filter(is_adapted, modules):
        module.reset_lora_parameters(ADAPTER, True)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Run the model without its adapters, by setting their scale to zero.

    Peft's own switch also freezes them, which FSDP2 would not see undone.
    """
    layers: list[Any] = list(filter(is_adapted, model.modules()))
    try:
        for layer in layers:
            layer.set_scale(ADAPTER, 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def merged(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight once, with its adapter added in, under its name in the base model."""
    seen: set[int] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if ".lora_" in name:
            continue
        owner, adapted, kind = name.partition(".base_layer.")
        if kind == "weight":
            layer: Any = model.get_submodule(owner)
            down, up = whole(layer.lora_A[ADAPTER].weight), whole(layer.lora_B[ADAPTER].weight)
            change = layer.scaling[ADAPTER] * up @ down
            yield f"{owner}.{kind}", whole(tensor) + (change.T if layer.fan_in_fan_out else change)
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            yield f"{owner}.{kind}" if adapted else name, whole(tensor)


def adapter_weights(model: nn.Module) -> dict[str, Tensor]:
    """Gather the adapters' weights, under the names that they have in peft's file."""
    return {
        f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}": whole(weight)
        for name, weight in model.named_parameters()
        if ".lora_" in name
    }


def save_config(model: Any, base: str | None, folder: Path) -> None:
    config = model.peft_config[ADAPTER]
    config.base_model_name_or_path, config.inference_mode = base, True
    config.save_pretrained(folder)
