"""A fine-tuned model's files, as Transformers and peft load them, and the model from them again.

A LoRA run of a pretrained model stores its adapter alone, with a note of where its base lay.
"""

from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from trunkline.base.errors import InputError
from trunkline.base.folders import WORK
from trunkline.inputs.files import Digests
from trunkline.inputs.models import folder_source
from trunkline.spec.files import WEIGHTS, Folder
from trunkline.spec.recipes import FinetuneRecipe, FolderSource, HubSource
from trunkline.store.entries import read_json, write_json
from trunkline.train.models import lora
from trunkline.train.models.chat_files import copy_tokenizer
from trunkline.train.parallel.tensors import in_files, save_tensors
from trunkline.train.pretrained import Loading, Origin
from trunkline.train.ranks import Ranks

ADAPTER, ADAPTER_FILE, BASE = "adapter", "adapter_model.safetensors", "base.json"


@torch.no_grad()
def write_merged(model: Any, origin: Origin, ranks: Ranks, folder: Path) -> None:
    """Write the weights, with LoRA merged in. All ranks gather them, and the first writes."""
    if lora.is_adapted(model.get_output_embeddings()):
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
    if ranks.first:
        write_model(lora.merged(model), model, origin, folder)
    else:
        deque(lora.merged(model), maxlen=0)


def write_model(
    weights: Iterable[tuple[str, Tensor]], model: Any, origin: Origin, folder: Path
) -> None:
    places: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(in_files(weights), 1):
        file = f"model-{number:05d}.safetensors"
        save_tensors(tensors, folder / file, format="pt")
        places |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    write_json(folder / "model.safetensors.index.json", index)
    model.config.dtype = torch.float32
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    origin.copy_generation_config(folder)


@torch.no_grad()
def write_weights(
    model: Any, recipe: FinetuneRecipe, origin: Origin, ranks: Ranks, folder: Path
) -> None:
    if not recipe.stores_only_its_adapter:
        write_merged(model, origin, ranks, folder)
    elif ranks.first:
        write_json(folder / BASE, {"folder": origin.folder and str(origin.folder.path)})
    if ranks.first and origin.exported and not recipe.tokenizer:
        copy_tokenizer(origin.exported, folder)
    adapter = lora.adapter_weights(model)
    if adapter and ranks.first:
        base = origin.model.hub if isinstance(origin.model, HubSource) else None
        lora.save_config(model, base, folder / ADAPTER)
        save_tensors(adapter, folder / ADAPTER / ADAPTER_FILE, format="pt")


def holds_only_an_adapter(weights: Path) -> bool:
    return (weights / BASE).is_file()


def base_folder(
    model: FolderSource, path: Path, place: str, part: tuple[str, ...] = WEIGHTS
) -> Folder:
    """Check by its content that a folder holds this base model, and describe its files."""
    found, folder = folder_source(path, part, Digests(WORK / "digests.json"))
    if found != model:
        raise InputError(
            f"{place}: {path} does not hold the model that this run started from. To say where "
            "that lies now, name it in the study, or give `trunkline export` its --base."
        )
    return folder


def adapter_origin(recipe: FinetuneRecipe, weights: Path, base: Path | None, place: str) -> Origin:
    """Locate a stored adapter's base. One from a folder is at `base`, or else where it lay."""
    folder = None
    if isinstance(recipe.model, FolderSource):
        folder = base_folder(recipe.model, base or Path(read_json(weights, BASE)["folder"]), place)
    return Origin(recipe.model, folder, place)


@torch.no_grad()
def adapted_model(recipe: FinetuneRecipe, weights: Path, origin: Origin) -> Any:
    """Load the base with a stored adapter on it, in fp32 on the host."""
    assert recipe.lora
    attention = "eager" if recipe.attention == "eager" else "sdpa"
    loading = Loading(origin, origin.config(), attention, Ranks())
    if recipe.untie_head:
        loading.untie_head()
    loading.add_lora(recipe.lora)
    model = loading.finish(torch.device("cpu"), keep=lambda _: None)
    stored = load_file(weights / ADAPTER / ADAPTER_FILE)
    for name, weight in lora.adapter_weights(model).items():
        weight.copy_(stored[name])
    return model.eval()
