"""A fine-tuned model's files, as Transformers and peft load them."""

from pathlib import Path
from typing import Any

import torch

from trunkline.spec.recipes import HubSource
from trunkline.store.entries import write_json
from trunkline.train import lora
from trunkline.train.pretrained import Origin
from trunkline.train.ranks import Ranks
from trunkline.train.tensors import in_files, save_tensors


@torch.no_grad()
def write_weights(model: Any, origin: Origin, ranks: Ranks, folder: Path) -> None:
    """Write the weights with LoRA merged in, and the adapter beside them.

    All ranks gather one tensor at a time, and the first writes.
    """
    places: dict[str, str] = {}
    size = 0
    to_write = (named for named in lora.merged(model) if ranks.first)
    for number, tensors in enumerate(in_files(to_write), 1):
        file = f"model-{number:05d}.safetensors"
        save_tensors(tensors, folder / file, format="pt")
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    adapter = lora.adapter_weights(model)
    if not ranks.first:
        return
    index = {"metadata": {"total_size": size}, "weight_map": places}
    write_json(folder / "model.safetensors.index.json", index)
    model.config.dtype = torch.float32
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if adapter:
        base = origin.model.hub if isinstance(origin.model, HubSource) else None
        lora.save_config(model, base, folder / "adapter")
        save_tensors(adapter, folder / "adapter" / "adapter_model.safetensors", format="pt")
    origin.copy_generation_config(folder)
