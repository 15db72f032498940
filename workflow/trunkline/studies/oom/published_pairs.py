"""Telling whether an arm has the settings of one of the published OOM configurations."""

import functools
import re
from typing import Any

from trunkline.base import assets
from trunkline.spec.base import leaves
from trunkline.spec.parts import GrpoSettings
from trunkline.tables.csvfile import read_table

MODELS = {"qwen25_1p5b": "Qwen/Qwen2.5-1.5B-Instruct", "qwen25_3b": "Qwen/Qwen2.5-3B-Instruct"}
DATASETS = {"gsm8k": "openai/gsm8k", "math": "DigitalLearningGmbH/MATH-lighteval"}
# By their place among the fields of a `source_config_id`.
NUMBERS = {
    3: "world_size",
    4: "samples",
    5: "prompt_length",
    6: "response_length",
    7: "prompts",
    9: "actor_micro_batch",
    10: "old_micro_batch",
    11: "reference_micro_batch",
    12: "engine_fraction",
    21: "max_sequences",
}
SWITCHES = {13: "param_offload", 14: "optimizer_offload"}
SHARED = {
    "steps": 1,
    "lora.rank": 64,
    "lora.alpha": 32,
    "optimizer.lr": 3e-6,
    "kl": 0.001,
    "gradient_checkpointing": True,
    "precision": "bf16",
    "device": "cuda",
}
# What a 40 GB card leaves to the allocator.
CAP_MIB = range(37 * 1024, 40 * 1024 + 1)


def settings_of(source_config_id: str) -> dict[str, Any]:
    fields = source_config_id.split("|")
    found: dict[str, Any] = {name: fields[at] == "True" for at, name in SWITCHES.items()}
    found |= {name: float(re.sub("[a-z]", "", fields[at])) for at, name in NUMBERS.items()}
    return found | {"model.hub": MODELS[fields[1]], "task.corpus.hub": DATASETS[fields[2]]}


@functools.cache
def _published() -> dict[str, dict[str, Any]]:
    names = read_table(assets.PUBLISHED / "oom_pairs.csv")["source_config_id"]
    return {name: settings_of(name) | SHARED for name in names}


def published_as(recipe: dict[str, Any]) -> str:
    """The published `source_config_id` that has an arm's settings, or else the empty text."""
    defaults = {name: field.default for name, field in GrpoSettings.model_fields.items()}
    settings = defaults | leaves(recipe)
    if settings["cap_mib"] not in CAP_MIB or settings["full_length"]:
        return ""
    for name, wanted in _published().items():
        if all(settings.get(key) == value for key, value in wanted.items()):
            return name
    return ""
