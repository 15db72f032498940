"""A stored run as files that Transformers loads. A sweep's is a Llama, or with QK-norm a Qwen3."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import Tensor

from trunkline.base.errors import InputError, naming_os_errors
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import DataRecipe, PretrainRecipe, TrainedTokenizer
from trunkline.store.entries import CHECKSUMS, check_entry, read_json, remove_entry, write_json
from trunkline.store.store import WEIGHTS_FILE, Record, Store
from trunkline.store.train_stats import train_stats
from trunkline.train.llama import NORM_EPS, ROPE_BASE

# Written last, since without it nothing loads the rest.
CONFIG = "config.json"


def _config(recipe: PretrainRecipe, eos: int | None) -> dict[str, Any]:
    assert isinstance(recipe.model, PretrainModel)
    model = recipe.model
    return {
        "architectures": ["Qwen3ForCausalLM" if model.qk_norm else "LlamaForCausalLM"],
        "model_type": "qwen3" if model.qk_norm else "llama",
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.width // model.heads,
        "vocab_size": recipe.vocab_size,
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "intermediate_size": model.ffn_width,
        "max_position_embeddings": model.context,
        "rms_norm_eps": NORM_EPS,
        "rope_theta": ROPE_BASE,
        "tie_word_embeddings": not model.untie_head,
        "dtype": "float32",
        # In training, what comes before a document is the EOS of the last.
        "bos_token_id": eos,
        "eos_token_id": eos,
    }


def transformers_weights(model: PretrainModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our Llama's weights under Transformers' names, with muP's multipliers folded into them."""
    factors = {}
    if model.parametrization == "mup":
        queries = "q_norm.weight" if model.qk_norm else "q_proj.weight"
        factors = {
            f".{queries}": (model.width // model.heads) ** -0.5,
            ".o_proj.weight": 1 / model.depth_ratio,
            ".down_proj.weight": 1 / model.depth_ratio,
            "model.norm.weight": 1 / model.width_ratio,
        }
    named = {}
    for ours, weight in weights.items():
        name = ours if ours.startswith("lm_head.") else f"model.{ours}"
        factor = next((value for end, value in factors.items() if name.endswith(end)), 1)
        named[name] = weight * factor
    return named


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
    """The folder of a run's weights, once it has passed its checksums."""
    name, path = record.identity[:12], store.weights_path(record.identity)
    if record.recipe["kind"] not in ("pretrain", "finetune"):
        raise InputError(
            f"{name} is a pair, and only a sweep's runs and a single fine-tune keep their weights"
        )
    if record.result["status"] != "completed":
        raise InputError(f"{name} diverged, so it has no weights")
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


def _export_pretrained(store: Store, record: Record, weights: Path, folder: Path) -> None:
    recipe, eos = PretrainRecipe.model_validate(record.recipe), None
    tokenizer = recipe.data.tokenizer
    if tokenizer:
        source = store.tokenizer_path(tokenizer.identity)
        eos = write_tokenizer(source, folder, recipe.model.context)
    if not isinstance(recipe.model, PretrainModel):
        # Only the user's own code knows how to load these.
        _copy(weights, folder)
        return
    named = transformers_weights(recipe.model, load_file(weights / WEIGHTS_FILE))
    (folder / "model.safetensors").write_bytes(save(named, {"format": "pt"}))
    write_json(folder / CONFIG, _config(recipe, eos))


def _export_finetuned(store: Store, record: Record, weights: Path, folder: Path) -> None:
    tokenizer = DataRecipe.model_validate(record.recipe["data"]).tokenizer
    assert tokenizer
    source, config = store.tokenizer_path(tokenizer.identity), read_json(weights, CONFIG)
    if isinstance(tokenizer, TrainedTokenizer):
        eos = write_tokenizer(source, folder, record.recipe["max_length"])
        config |= {"bos_token_id": None, "eos_token_id": eos}
    else:
        check_entry(source)
        _copy(source, folder, "meta.json")
    _copy(weights, folder, CONFIG)
    write_json(folder / "train_stats.json", train_stats(record))
    write_json(folder / CONFIG, config)


def export_run(store: Store, record: Record, folder: Path) -> list[str]:
    weights = kept_weights(store, record)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: something is there already. Name a new or empty folder.")
    write = _export_pretrained if record.recipe["kind"] == "pretrain" else _export_finetuned
    try:
        with naming_os_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / "trunkline.json", vars(record))
            write(store, record, weights, folder)
    except BaseException:
        for path in list(folder.glob("*")):
            remove_entry(path)
        raise
    return sorted(path.name for path in folder.iterdir())
