"""A model's weights by what they do, which decides their optimizer and their rate under muP."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trunkline.spec.parts import SweepOptimizer
from trunkline.train.llama import Llama

Group = dict[str, Any]


@dataclass(frozen=True)
class Roles:
    """The trainable weights by name."""

    # The matrices between the embedding and the head.
    hidden: dict[str, Tensor]
    # The embeddings, the head, and any weight of more than two dimensions.
    outer: dict[str, Tensor]
    # Gains and biases, which never decay.
    vectors: dict[str, Tensor]
    # Under muP, how many times wider and deeper the model is than its base.
    width_ratio: float = 1.0
    depth_ratio: float = 1.0

    def eps(self, settings: SweepOptimizer) -> float:
        return settings.eps / (self.width_ratio * self.depth_ratio)

    def groups(self, weight_decay: float, with_hidden: bool = True) -> list[Group]:
        """Torch's groups of parameters, in which only matrices decay."""
        matrices = self.hidden | self.outer if with_hidden else self.outer
        groups = (
            {"params": list(matrices.values()), "weight_decay": weight_decay},
            {"params": list(self.vectors.values()), "weight_decay": 0.0},
        )
        return [group for group in groups if group["params"]]


def _outer_modules(model: nn.Module, vocab_size: int) -> list[Any]:
    """A model's embeddings and head. In a user's, the head is the last map to the vocabulary."""
    if isinstance(model, Llama):
        return [model.embed_tokens, model.head]
    modules = list(model.modules())
    heads = [each for each in modules if getattr(each, "out_features", None) == vocab_size]
    return [each for each in modules if isinstance(each, nn.Embedding)] + heads[-1:]


def roles_of(model: nn.Module, vocab_size: int, packed: bool = False) -> Roles:
    """`packed` weights have a leading worker axis."""
    outer_ids = {id(w) for module in _outer_modules(model, vocab_size) for w in module.parameters()}
    hidden: dict[str, Tensor] = {}
    outer: dict[str, Tensor] = {}
    vectors: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        dimensions = weight.dim() - int(packed)
        if not weight.requires_grad:
            continue
        if dimensions < 2:
            vectors[name] = weight
        elif dimensions > 2 or id(weight) in outer_ids:
            outer[name] = weight
        else:
            hidden[name] = weight
    if isinstance(model, Llama):
        return Roles(hidden, outer, vectors, model.shape.width_ratio, model.shape.depth_ratio)
    return Roles(hidden, outer, vectors)
