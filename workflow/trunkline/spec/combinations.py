"""Settings that cannot be trained together, and what a Transformers config says of its model.

`conflicts` and `grpo_conflicts` yield a reason for each clash within a recipe, or between it and
its model's config. The planner asks with what it can learn of the model, and the job asks again
with the model at hand. `model_sizes` reads a config's sizes under all their usual names.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.spec.optimizers import OF_MATRICES
from trunkline.spec.parts import Arithmetic, FreshModel, Shape
from trunkline.spec.recipes import FinetuneRecipe, GrpoRecipe

# Our name for a size, and the names that Transformers' configs have for it.
SIZES = {
    "vocab_size": ("vocab_size",),
    "width": ("hidden_size", "n_embd", "d_model"),
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads",),
    "head_width": ("head_dim",),
    "ffn_width": ("intermediate_size", "n_inner", "ffn_dim"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "active_experts": ("num_experts_per_tok",),
    "expert_width": ("moe_intermediate_size",),
    "positions": ("max_position_embeddings", "n_positions"),
}
# The models whose feed-forward layers have two matrices, and no third for a gate.
UNGATED = {"gpt2", "gpt_neox", "gptj", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "phi"}
# Settings under which a model changes its logits after the head, each with its neutral value.
AFTER_THE_HEAD = {"final_logit_softcapping": None, "logit_scale": 1, "logits_scaling": 1}
HEADS = {"lm_head", "embed_out"}
LLAMA_LAYERS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
GPT2_LAYERS = {"c_attn", "c_proj", "c_fc"}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lift the keys of a config's language model to the top, if it has several parts."""
    inner = config.get("text_config")
    return {**config, **inner} if isinstance(inner, Mapping) else config


def model_sizes(config: Mapping[str, Any]) -> dict[str, int]:
    """Read a config's sizes under our names, and add a rough count of parameters."""
    config = text_config(config)
    sizes = {
        name: config[key]
        for name, keys in SIZES.items()
        for key in reversed(keys)
        if isinstance(config.get(key), int)
    }
    if not {"vocab_size", "width", "layers"} <= set(sizes):
        return sizes
    width, heads = sizes["width"], sizes.get("heads") or 1
    head_width = sizes.get("head_width") or width // heads
    attention = 2 * (heads + sizes.get("kv_heads", heads)) * head_width
    is_gated = config.get("model_type") not in UNGATED
    ffn_width = sizes.get("expert_width") or sizes.get("ffn_width", (3 if is_gated else 4) * width)
    embeddings = (1 if config.get("tie_word_embeddings", True) else 2) * sizes["vocab_size"]
    for name, experts in (("parameters", "experts"), ("active_parameters", "active_experts")):
        layer = attention + (3 if is_gated else 2) * ffn_width * (sizes.get(experts) or 1)
        sizes[name] = width * (embeddings + sizes["layers"] * layer)
    return sizes


def dropouts(config: Mapping[str, Any]) -> list[str]:
    """List the keys of a config that ask for dropout."""
    settings = text_config(config).items()
    return [name for name, value in settings if "drop" in name and type(value) is float and value]


def head_changes(config: Mapping[str, Any]) -> list[str]:
    """Describe each way in which a model changes its logits after the head."""
    return [
        f"its config sets {name}"
        for name, neutral in AFTER_THE_HEAD.items()
        if text_config(config).get(name) not in (None, neutral)
    ]


def _parallelism(recipe: FinetuneRecipe, config: Mapping[str, Any]) -> Iterator[str]:
    if not recipe.reshard and recipe.parallel != "fsdp2":
        yield '"reshard: false" needs "parallel: fsdp2"'
    if recipe.parallel == "fsdp2" and recipe.optimizer.name != "adamw":
        yield f'"parallel: fsdp2" works with adamw alone, and not with {recipe.optimizer.name}'
    ways = recipe.ulysses
    if ways == 1:
        return
    if recipe.world_size % ways:
        yield f"ulysses {ways} splits each row over {ways} ranks, so ranks must be a multiple of it"
    if recipe.max_length % ways:
        yield f"ulysses {ways} must divide max_length {recipe.max_length}"
    model = recipe.model
    fresh = isinstance(model, FreshModel)
    heads = model.heads if isinstance(model, FreshModel) else model_sizes(config).get("heads")
    if heads and heads % ways:
        yield f"ulysses {ways} shares out the heads, so it must divide the model's {heads}"
    if recipe.attention == "eager":
        yield 'ulysses cannot wrap "attention: eager", which each model defines for itself'
    rope = text_config(config).get("rope_parameters") or text_config(config).get("rope_scaling")
    if not fresh and any(kind in str(rope) for kind in ("dynamic", "longrope")):
        yield "ulysses shows a rank only its own positions, and this model scales them by the last"


def _attention(recipe: FinetuneRecipe) -> Iterator[str]:
    if recipe.attention == "flash_attention_2" and recipe.device == "cpu":
        yield (
            'flash_attention_2 needs a GPU. On a CPU, "attention: flash" against "attention: math" '
            "stands in for it"
        )
    if "flash" in recipe.attention and recipe.device == "cuda" and recipe.precision != "bf16":
        yield f'on a GPU, "attention: {recipe.attention}" needs "precision: bf16"'
    if recipe.attention == "flash" and recipe.device == "cuda" and recipe.packing:
        yield (
            "on a GPU, torch's flash kernel takes no mask to keep packed rows apart. "
            'Use "attention: flash_attention_2"'
        )


def _lora(recipe: FinetuneRecipe | GrpoRecipe) -> Iterator[str]:
    targets = set(recipe.lora.targets if recipe.lora else ())
    heads = targets & HEADS
    if heads and getattr(recipe, "loss", "") == "chunked_nll":
        yield f"the chunked loss goes around the head, so LoRA cannot target {min(heads)}"
    model = recipe.model
    if isinstance(model, FreshModel):
        known = GPT2_LAYERS if model.architecture == "gpt2" else LLAMA_LAYERS
        unknown = {name.rpartition(".")[2] for name in targets} - known - {"lm_head"}
        if unknown:
            yield (
                f'{model.architecture} has no "{min(unknown)}" for lora.targets. '
                f"It has {', '.join(sorted(known))}"
            )


def _quantized(config: Mapping[str, Any]) -> Iterator[str]:
    if config.get("quantization_config"):
        yield "this model is quantized, and only whole weights can be trained"


def grpo_conflicts(recipe: GrpoRecipe, config: Mapping[str, Any]) -> Iterator[str]:
    """Yield each reason why a GRPO trial cannot be run. `config` is as for `conflicts`."""
    sums = isinstance(recipe.task, Arithmetic)
    beyond_our_llama = {
        "a task from files or the Hub": not sums,
        "lora": recipe.lora,
        "more than one rank": recipe.world_size > 1,
        "gradient_checkpointing": recipe.gradient_checkpointing,
    }
    for name, wanted in beyond_our_llama.items():
        if wanted and recipe.is_our_llama:
            yield f'{name} needs a Transformers model: give "model" an "architecture" or a "hub"'
    if sums and not isinstance(recipe.model, Shape):
        yield 'a pretrained model needs a "task" from "files" or the "hub", such as openai/gsm8k'
    if recipe.prompts % recipe.world_size:
        yield f"{recipe.prompts} prompts do not divide by {recipe.world_size} ranks"
    yield from _lora(recipe)
    yield from _quantized(config)
    length = recipe.prompt_length + recipe.response_length
    limit = model_sizes(config).get("positions")
    if limit and length > limit:
        yield f"prompt_length and response_length come to {length}, over the model's {limit}"
    kinds = set(text_config(config).get("layer_types") or ())
    others = kinds - {"full_attention", "sliding_attention"}
    if others:
        yield f"the engine's pool holds only keys and values, and this model has {min(others)}"


def has_its_experts_mended(recipe: FinetuneRecipe, config: Mapping[str, Any]) -> bool:
    """Say whether a fine-tune is of a mixture that 9574aa8 would have trained otherwise."""
    was_wide = recipe.precision == "bf16" and recipe.parallel != "fsdp2"
    is_balanced = text_config(config).get("output_router_logits")
    is_changed = was_wide or is_balanced or recipe.optimizer.name in OF_MATRICES
    return bool(is_changed and model_sizes(config).get("experts") and not recipe.trl)


def conflicts(recipe: FinetuneRecipe, config: Mapping[str, Any]) -> Iterator[str]:
    """Yield each reason why a fine-tune cannot be trained.

    `config` is a pretrained model's config.json, or empty where that is not known.
    """
    yield from _parallelism(recipe, config)
    yield from _attention(recipe)
    yield from _lora(recipe)
    yield from _quantized(config)
    limit = model_sizes(config).get("positions")
    if limit and recipe.max_length > limit:
        yield f"max_length {recipe.max_length} is over the model's {limit}"
    if recipe.loss == "chunked_nll":
        for cause in head_changes(config):
            yield f'this model cannot use "loss: chunked_nll": {cause}'
