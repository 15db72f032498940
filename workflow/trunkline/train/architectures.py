"""From a study's sizes and `config` to the config of any causal model of Transformers.

Each architecture has its own names for a size, and takes any unknown field without a word. So a
size goes to the field that this one has, and a field that it lacks is refused. This runs while a
study is planned, in the process that counts the model.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trunkline.base.errors import InputError, first_line
from trunkline.plan.counts import Answer, Question
from trunkline.spec.base import unknown_key
from trunkline.spec.combinations import SIZES, dropouts
from trunkline.spec.recipes import Counts
from trunkline.train.causal_lm import outputs

# Older names, which Transformers puts into `rope_parameters`.
ROPE_FIELDS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
# The default ids are those of another tokenizer, and a padding token's embedding never learns.
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# The name under which attention is counted and not computed.
COUNTED = "counted"


def _checked_changes(usual: Any, changes: dict[str, Any]) -> dict[str, Any]:
    known = [*usual.to_dict(), *usual.attribute_map]
    known += ROPE_FIELDS if "rope_parameters" in known else ()
    for name in changes.keys() - {*known} | changes.keys() & {"model_type", "vocab_size"}:
        if name in known:
            raise InputError(f'"config" cannot change "{name}"')
        raise InputError(f"config: {unknown_key(name, known)}")
    # A study's 1.0 has become 1, which Transformers does not take for a real number.
    is_real = {name for name in changes if type(getattr(usual, name, None)) is float}
    return {k: float(v) if k in is_real and type(v) is int else v for k, v in changes.items()}


def _fresh_fields(question: Question) -> dict[str, Any]:
    name, given = question.config["model_type"], dict(question.sizes)
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = unknown_key(name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES).partition(". ")[2]
        hint = hint if hint.startswith("Did") else 'Give a config.json\'s "model_type".'
        raise InputError(f'Transformers has no causal architecture "{name}". {hint}')
    usual = AutoConfig.for_model(name)
    if usual.get_text_config() is not usual:
        inner = usual.get_text_config().model_type
        raise InputError(f'"{name}" has several parts. Its language model is "{inner}".')
    changes = _checked_changes(usual, question.changes)
    fields: dict[str, Any] = {
        "model_type": name,
        "tie_word_embeddings": not given.pop("untie_head"),
    }
    fields |= dict.fromkeys(TOKEN_IDS) | dict.fromkeys(dropouts(usual.to_dict()), 0.0)
    if hasattr(usual, "output_router_logits"):
        fields["output_router_logits"] = True
    implied = {"vocab_size": question.vocab_size, "positions": question.context}
    if {"heads", "width"} <= given.keys():
        implied |= {"kv_heads": given["heads"], "head_width": given["width"] // given["heads"]}
    for size in ("layers", "width", "heads", "ffn_width", "kv_heads", "head_width", *implied):
        own = (usual.attribute_map.get(key, key) for key in SIZES[size] if hasattr(usual, key))
        field = next((key for key in own if key in usual.to_dict()), None)
        is_changed = any(usual.attribute_map.get(key, key) == field for key in changes)
        if size in given and (is_changed or not field):
            cause = f'"config" has "{field}" too' if field else f"{name} has no such size"
            raise InputError(f'{cause}, so leave "{size}" out')
        if field and not is_changed and size in (implied | given):
            fields[field] = (implied | given)[size]
        elif field and not is_changed and size not in ("kv_heads", "head_width"):
            raise InputError(f'the key "{size}" is missing')
    return fields | changes


def _built(fields: dict[str, Any]) -> Any:
    config = AutoConfig.for_model(**fields)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    attention = COUNTED if kind.is_backend_compatible() else "eager"
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    if model.device.type == "meta" and model._can_set_experts_implementation():
        # The one that needs no numbers to route by.
        model.set_experts_implementation("batched_mm")
    return model


def _shapes(fields: dict[str, Any]) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in _built(fields).named_parameters()}


def _forward(model: Any, tokens: Tensor, seen: Any) -> Tensor | None:
    def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
        keys = key.shape[-2]
        seen.attend(query, value, min(keys, named.get("sliding_window") or keys))
        return query.new_zeros(*query.transpose(1, 2).shape[:-1], value.shape[-1]), None

    transformers.AttentionInterface.register(COUNTED, attend)
    return outputs(model, False, input_ids=tokens, use_cache=False)[1]


def count_transformers_model(
    question: Question, count: Callable[[Callable[[], nn.Module], Any, Question], Counts]
) -> Answer:
    transformers.logging.set_verbosity_error()
    transformers.AttentionInterface.register(COUNTED, _forward)
    try:
        if question.sizes:
            kept = fields = _fresh_fields(question)
        else:
            kept = _checked_changes(AutoConfig.for_model(**question.config), question.changes)
            fields = question.config | kept
            if kept and _shapes(fields) != _shapes(question.config):
                raise InputError('"config" cannot change the shapes of a model that has weights')
        counts = count(lambda: _built(fields), _forward, question)
    except InputError:
        raise
    except Exception as error:  # A config's own checks raise whatever they like.
        cause = str(error).strip().splitlines()[-1].strip() or first_line(error)
        raise InputError(f"Transformers cannot build this model: {cause}") from None
    if counts.failure:
        raise InputError(f"Transformers cannot run this model: {counts.failure}")
    return Answer(counts=counts, config=kept)
