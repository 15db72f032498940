"""Exporting a stored run as files that Transformers loads, or its adapter as those that peft loads.

Our Llama's weights get Transformers' names and config. A LoRA run that stored only its adapter is
merged into its base, and other weights are copied. The tokenizer, a fine-tune's chat template and
the run's record go beside them. An export that fails leaves the folder empty.
"""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save
from torch import Tensor

from trunkline.base.errors import InputError, naming_os_errors
from trunkline.spec.configs import llama_config, unexpressed
from trunkline.spec.parts import FreshModel, PretrainModel
from trunkline.spec.recipes import (
    RUN_RECIPES,
    FinetuneRecipe,
    PretrainRecipe,
    TrainedTokenizer,
    TransformersModel,
)
from trunkline.store.entries import CHECKSUMS, check_entry, read_json, write_json
from trunkline.store.steplog import train_stats
from trunkline.store.store import WEIGHTS_FILE, Record, Store
from trunkline.train.models.as_transformers import transformers_weights
from trunkline.train.models.chat_files import copy_tokenizer, has_learnt_turns, write_chat_files
from trunkline.train.ranks import Ranks

# Written last, since without it nothing loads the rest.
CONFIG = "config.json"


def write_tokenizer(source: Path, folder: Path, context: int) -> int:
    """Write a tokenizer as training used it, adding no token, and return its end token's id."""
    eos: int = read_json(source, "meta.json")["eos"]
    check_entry(source, "tokenizer.json")
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    unused = dict.fromkeys(("post_processor", "truncation", "padding"))
    write_json(folder / "tokenizer.json", tokenizer | unused)
    name = next(token["content"] for token in tokenizer["added_tokens"] if token["id"] == eos)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": context}
    write_json(folder / "tokenizer_config.json", settings | {"eos_token": name})
    return eos


def kept_weights(store: Store, record: Record) -> Path:
    """Find a run's weights and check their checksums, or say why it has none."""
    name, path = record.identity[:12], store.weights_path(record.identity)
    if record.recipe["kind"] not in RUN_RECIPES:
        raise InputError(
            f"{name} is a pair, and only a sweep's runs and fine-tunes keep their weights"
        )
    if record.result["status"] != "completed":
        raise InputError(f"{name} diverged, so it has no weights")
    if "stop_after" in record.recipe and not path.is_dir():
        raise InputError(f"pruning stopped {name} on the way, so it has no weights")
    if not path.is_dir():
        raise InputError(
            f'the weights of {name} were not kept. To train them anew, set "keep.weights: all" '
            f"and run `trunkline forget {name}`."
        )
    check_entry(path)
    return path


def _copy(entry: Path, folder: Path, *left_out: str) -> None:
    ignore = shutil.ignore_patterns(CHECKSUMS, *left_out)
    shutil.copytree(entry, folder, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _write_sweep_tokenizer(store: Store, recipe: PretrainRecipe, folder: Path) -> int | None:
    tokenizer = recipe.data.tokenizer
    if tokenizer is None:
        return None
    source = store.tokenizer_path(tokenizer.identity)
    if not recipe.keeps_its_tokenizer:
        return write_tokenizer(source, folder, recipe.model.context)
    check_entry(source)
    _copy(source, folder, "meta.json")
    return None


def write_llama(
    store: Store, recipe: PretrainRecipe, weights: dict[str, Tensor], folder: Path
) -> None:
    assert isinstance(recipe.model, PretrainModel)
    eos = _write_sweep_tokenizer(store, recipe, folder)
    named = transformers_weights(recipe.model, weights)
    (folder / "model.safetensors").write_bytes(save(named, {"format": "pt"}))
    write_json(folder / CONFIG, llama_config(recipe, eos))


def _export_pretrained(store: Store, record: Record, weights: Path, folder: Path) -> None:
    recipe = PretrainRecipe.model_validate(record.recipe)
    if isinstance(recipe.model, PretrainModel):
        write_llama(store, recipe, load_file(weights / WEIGHTS_FILE), folder)
    elif isinstance(recipe.model, TransformersModel):
        eos = _write_sweep_tokenizer(store, recipe, folder)
        _copy(weights, folder, CONFIG)
        ends = {} if eos is None else {"bos_token_id": eos, "eos_token_id": eos}
        write_json(folder / CONFIG, read_json(weights, CONFIG) | ends)
        if recipe.tokenizer and has_learnt_turns(store, record):
            write_chat_files(folder, True, eos)
    else:
        # Only the user's own code knows how to load these.
        _write_sweep_tokenizer(store, recipe, folder)
        _copy(weights, folder)


def write_finetuned_tokenizer(store: Store, recipe: FinetuneRecipe, folder: Path) -> int | None:
    """Write a fine-tune's tokenizer. Return its end token's id if the config lacks that."""
    tokenizer = recipe.tokenizer
    if tokenizer is None:
        copy_tokenizer(store.weights_path(recipe.identity), folder)
        return None
    source = store.tokenizer_path(tokenizer.identity)
    if isinstance(tokenizer, TrainedTokenizer):
        return write_tokenizer(source, folder, recipe.max_length)
    check_entry(source)
    _copy(source, folder, "meta.json")
    return None


def _export_finetuned(
    store: Store, record: Record, weights: Path, folder: Path, base: Path | None
) -> None:
    # Transformers takes seconds to import, which a sweep's run is spared.
    from trunkline.train import finetuned_weights as stored

    recipe = FinetuneRecipe.model_validate(record.recipe)
    eos = write_finetuned_tokenizer(store, recipe, folder)
    write_json(folder / "train_stats.json", train_stats(record))
    _copy(weights, folder, CONFIG, stored.BASE)
    if stored.holds_only_an_adapter(weights):
        origin = stored.adapter_origin(recipe, weights, base, record.identity[:12])
        stored.write_merged(stored.adapted_model(recipe, weights, origin), origin, Ranks(), folder)
    else:
        ends = {} if eos is None else {"bos_token_id": None, "eos_token_id": eos}
        write_json(folder / CONFIG, read_json(weights, CONFIG) | ends)
    # The config of random weights names a token of another tokenizer.
    own = json.loads((folder / CONFIG).read_bytes()).get("eos_token_id")
    own = [] if isinstance(recipe.model, FreshModel) else own
    write_chat_files(folder, has_learnt_turns(store, record), own)


def _export_adapter(store: Store, record: Record, weights: Path, folder: Path) -> None:
    write_finetuned_tokenizer(store, FinetuneRecipe.model_validate(record.recipe), folder)
    _copy(weights / "adapter", folder)
    write_chat_files(folder, has_learnt_turns(store, record), [])


def _refuse_unexpressed(record: Record, one_document: bool) -> None:
    if record.recipe["kind"] != "pretrain":
        return
    key = unexpressed(PretrainRecipe.model_validate(record.recipe), one_document)
    if key:
        remedy = "Its evaluations score the module itself."
        if key == "document_mask":
            remedy = "On a single document its logits are the same. For that, add --one-document."
        raise InputError(
            f'{record.identity[:12]}: no model of Transformers has its "{key}". {remedy}'
        )


def export_run(
    store: Store,
    record: Record,
    folder: Path,
    adapter: bool = False,
    base: Path | None = None,
    one_document: bool = False,
) -> list[str]:
    """Export a run into a new or empty folder, and list the names written there.

    `base` is the folder of the model that a LoRA run started from, if that has moved. With
    `one_document`, a model is written without its document mask.
    """
    weights = kept_weights(store, record)
    _refuse_unexpressed(record, one_document)
    if adapter and "lora" not in record.recipe:
        raise InputError(f"--adapter: {record.identity[:12]} is no LoRA run")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: something is there already. Name a new or empty folder.")
    try:
        with naming_os_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "trunkline.json", vars(record))
            if adapter:
                _export_adapter(store, record, weights, folder)
            elif record.recipe["kind"] == "pretrain":
                _export_pretrained(store, record, weights, folder)
            elif record.recipe["kind"] == "script":
                _copy(weights, folder, "trunkline.json")
            else:
                _export_finetuned(store, record, weights, folder, base)
    except BaseException:
        # The folder was empty.
        for path in list(folder.glob("*")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise
    return sorted(path.name for path in folder.iterdir())
