"""LoRA through peft, which is imported only where a recipe has it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trunkline.base.errors import InputError
from trunkline.spec.parts import Lora
from trunkline.train.tensors import whole

ADAPTER = "default"
# GPT-2's name for a linear layer that keeps its weight transposed.
TRANSPOSED = "Conv1D"


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "reset_lora_parameters")


def inject(model: Any, lora: Lora, place: str) -> None:
    """Add adapters to the model, and freeze all its other weights.

    The targets are checked here, since peft lets a misspelt one pass.
    """
    from peft import LoraConfig, inject_adapter_in_model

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
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets),
        fan_in_fan_out=all(kinds[name] == TRANSPOSED for name in chosen),
        task_type="CAUSAL_LM",
    )
    inject_adapter_in_model(config, model, ADAPTER)


def initialize(modules: Iterable[Any]) -> None:
    for module in filter(_is_adapted, modules):
        module.reset_lora_parameters(ADAPTER, True)


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Run the model without its adapters, by setting their scale to zero.

    Peft's own switch also freezes them, which FSDP2 would not see undone.
    """
    layers: list[Any] = list(filter(_is_adapted, model.modules()))
    try:
        for layer in layers:
            layer.set_scale(ADAPTER, 0)
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def merged(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each weight once, under its name in the model without adapters, and with them added in."""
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
    """The adapters' weights, under the names that they have in peft's file."""
    return {
        f"base_model.model.{name.replace(f'.{ADAPTER}.', '.')}": whole(weight)
        for name, weight in model.named_parameters()
        if ".lora_" in name
    }


def save_config(model: Any, base: str | None, folder: Path) -> None:
    config = model.peft_config[ADAPTER]
    config.base_model_name_or_path, config.inference_mode = base, True
    config.save_pretrained(folder)
