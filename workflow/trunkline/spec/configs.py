"""The models that a study describes, as the fields of a Transformers config. No torch is needed.

Our Llama is a Llama there, with QK-norm a Qwen3, and with a window a Mistral. One with an option
that is not listed here has no such form, so a new option can never be left out of an export.
"""

from typing import Any

from trunkline.spec.parts import FreshModel, PretrainModel, Shape
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.settings import MODEL_OPTIONS

NORM_EPS = 1e-5
# The options that the config or the weights can express.
EXPRESSED = (
    *("kv_heads", "qk_norm", "untie_head", "parametrization", "base_width", "base_layers"),
    *("activation", "window", "rope_base"),
)
CLASSES = {"llama": "Llama", "qwen3": "Qwen3", "mistral": "Mistral"}


def _sizes(model: Shape, vocab_size: int, positions: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab_size,
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "num_attention_heads": model.heads,
        "max_position_embeddings": positions,
    }


def _llamas_sizes(model: FreshModel | PretrainModel) -> dict[str, Any]:
    return {
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.width // model.heads,
        "intermediate_size": model.ffn_width,
    }


def fresh_config(model: FreshModel, vocab_size: int, positions: int) -> dict[str, Any]:
    """Describe a fine-tune's model with random weights."""
    config = {"model_type": model.architecture, **_sizes(model, vocab_size, positions)}
    config["tie_word_embeddings"] = True
    if model.architecture != "gpt2":
        return config | _llamas_sizes(model)
    config |= dict.fromkeys(("bos_token_id", "eos_token_id")) | {"n_inner": model.ffn_width}
    rates = ("resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_dropout")
    return config | dict.fromkeys(rates, 0.0)


def unexpressed(recipe: PretrainRecipe, one_document: bool = False) -> str | None:
    """Name what our Llama has in this run and Transformers' lacks.

    On `one_document`, a document mask changes no logit.
    """
    model = recipe.model
    if not isinstance(model, PretrainModel):
        return None
    known = (*EXPRESSED, *["document_mask"] * one_document)
    options = (o.key for o in MODEL_OPTIONS if getattr(model, o.key) != o.default)
    parts = (part for part in ("mlp", "attention") if part in recipe.functions)
    return next((key for key in (*parts, *options) if key not in known), None)


def llama_config(recipe: PretrainRecipe, eos: int | None) -> dict[str, Any]:
    """Describe our Llama as the Transformers model that has the same logits."""
    model = recipe.model
    assert isinstance(model, PretrainModel) and not unexpressed(recipe, one_document=True)
    kind = "qwen3" if model.qk_norm else "mistral" if model.window else "llama"
    config = {"architectures": [f"{CLASSES[kind]}ForCausalLM"], "model_type": kind}
    config |= _sizes(model, recipe.vocab_size, model.context) | _llamas_sizes(model)
    more = {
        "rms_norm_eps": NORM_EPS,
        "rope_theta": model.rope_base,
        "hidden_act": model.activation.replace("gelu_tanh", "gelu_pytorch_tanh"),
        "tie_word_embeddings": not model.untie_head,
        "dtype": "float32",
        # In training, what comes before a document is the EOS of the last.
        "bos_token_id": eos,
        "eos_token_id": eos,
    }
    if model.window:
        more["sliding_window"] = model.window
    if model.window and model.qk_norm:
        more |= {"use_sliding_window": True, "max_window_layers": 0}
    return config | more
