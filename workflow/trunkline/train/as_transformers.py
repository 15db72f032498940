"""Our Llama as Transformers has it: a Llama, or with QK-norm a Qwen3."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import PretrainRecipe
from trunkline.train.llama import NORM_EPS, ROPE_BASE


def transformers_config(recipe: PretrainRecipe, eos: int | None) -> dict[str, Any]:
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
