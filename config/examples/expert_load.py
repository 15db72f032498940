"""What experts.yaml logs while it trains."""

from typing import Any

from torch import Tensor


def load(
    model: Any, optimizer: Any, tokens: Tensor, previous: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Give the size of the last update, and for a mixture each expert's share of the tokens."""
    steps = ((weight - previous[name]).square().sum() for name, weight in model.named_parameters())
    found = {"update norm": sum(steps, tokens.new_zeros(())).sqrt()}
    for layer, logits in enumerate(model(tokens).get("router_logits", ())):
        chosen = logits.topk(model.config.num_experts_per_tok).indices.flatten()
        found[f"load in layer {layer}"] = chosen.bincount(minlength=logits.shape[-1]) / len(chosen)
    return found
