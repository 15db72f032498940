"""Our Llama's weights as Transformers has them. `spec/configs.py` has their config."""

from collections.abc import Mapping

from torch import Tensor

from trunkline.spec.parts import PretrainModel


def transformers_weights(model: PretrainModel, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give our Llama's weights Transformers' names, and fold muP's multipliers into them."""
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
