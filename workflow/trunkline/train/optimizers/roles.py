"""A model's weights by what they do, which decides their optimizer and their rate under muP."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from trunkline.base.errors import InputError
from trunkline.spec.parts import SweepOptimizer
from trunkline.train.models.experts import stacks
from trunkline.train.models.llama import Llama

Group = dict[str, Any]


@dataclass(frozen=True)
class Roles:
    """The trainable weights by name."""

    # The matrices between the embedding and the head, and stacks of those for experts.
    hidden: dict[str, Tensor]
    # The embeddings, the head, and the weights of convolutions.
    outer: dict[str, Tensor]
    # Gains and biases, which never decay.
    vectors: dict[str, Tensor]
    # Under muP, how many times wider and deeper the model is than its base.
    width_ratio: float = 1.0
    depth_ratio: float = 1.0

    def eps(self, settings: SweepOptimizer) -> float:
        return settings.eps / (self.width_ratio * self.depth_ratio)

    def groups(self, weight_decay: float, with_hidden: bool = True) -> list[Group]:
        """Make torch's groups of parameters, in which only matrices decay."""
        matrices = self.hidden | self.outer if with_hidden else self.outer
        groups = (
            {"params": list(matrices.values()), "weight_decay": weight_decay},
            {"params": list(self.vectors.values()), "weight_decay": 0.0},
        )
        return [group for group in groups if group["params"]]


def on_matrices(roles: Roles, make: Callable[[list[Tensor]], Optimizer]) -> Optimizer:
    """Make an optimizer of the hidden matrices, to which each expert of a stack is one."""
    views = {w: list(w.detach()) for w in roles.hidden.values() if w.dim() == 3}
    optimizer = make([matrix for w in roles.hidden.values() for matrix in views.get(w, [w])])

    def lend(*_: Any) -> None:
        for stack, matrices in views.items():
            for matrix, gradient in zip(
                matrices, () if stack.grad is None else stack.grad, strict=False
            ):
                matrix.grad = gradient

    def take_back(*_: Any) -> None:
        for matrix in itertools.chain(*views.values()):
            matrix.grad = None

    optimizer.register_step_pre_hook(lend)
    optimizer.register_step_post_hook(take_back)
    return optimizer


def _rate_power(optimizer: Optimizer, group: Group, place: str) -> float:
    """Find the power of the width by which muP divides the rate of a group's hidden matrices."""
    if "mup" in group:
        return float(group["mup"])
    if "adjust_lr_fn" in group:
        return 0.5 if group["adjust_lr_fn"] == "match_rms_adamw" else 0.0
    if "betas" not in group:
        raise InputError(
            f"{place}: muP's rule is not known for {type(optimizer).__name__}. Give each of its "
            'groups the key "mup": the power of the width by which the rate of its hidden matrices '
            "falls. That is 1 for steps like Adam's, and 0 for steps of a fixed spectral norm."
        )
    return 1.0


def with_mup(optimizers: Sequence[Optimizer], roles: Roles, place: str) -> None:
    """Apply muP to any optimizers, by moving their hidden matrices into groups of their own."""
    hidden = set(map(id, roles.hidden.values()))
    for optimizer, group in [(o, group) for o in optimizers for group in o.param_groups]:
        if "betas" in group and "eps" in group:
            group["eps"] /= roles.width_ratio * roles.depth_ratio
        own = [weight for weight in group["params"] if id(weight) in hidden]
        slowed = roles.width_ratio ** _rate_power(optimizer, group, place) if own else 1
        if slowed == 1:
            continue
        changed = {"params": own, "lr": group["lr"] / slowed}
        if group.get("weight_decay") and group.get("decoupled_weight_decay", True):
            changed["weight_decay"] = group["weight_decay"] * slowed
        if len(own) == len(group["params"]):
            group.update(changed)
        else:
            group["params"] = [weight for weight in group["params"] if id(weight) not in hidden]
            optimizer.param_groups.append(group | changed)


def _outer_modules(model: nn.Module, vocab_size: int) -> list[Any]:
    """Find a model's embeddings and head. A user's head is its last map to the vocabulary."""
    if isinstance(model, Llama):
        return [model.embed_tokens, model.head]
    modules = list(model.modules())
    heads = [each for each in modules if getattr(each, "out_features", None) == vocab_size]
    if not heads and hasattr(model, "get_output_embeddings"):
        # A pretrained model's head can have more rows than its tokenizer has tokens.
        heads = list(filter(None, [cast(Any, model).get_output_embeddings()]))
    return [each for each in modules if isinstance(each, nn.Embedding)] + heads[-1:]


def roles_of(model: nn.Module, vocab_size: int, packed: bool = False) -> Roles:
    """Sort a model's trainable weights by role. `packed` ones have a leading worker axis."""
    outer_ids = {id(w) for module in _outer_modules(model, vocab_size) for w in module.parameters()}
    stacked = stacks(model)
    hidden: dict[str, Tensor] = {}
    outer: dict[str, Tensor] = {}
    vectors: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        dimensions = weight.dim() - int(packed)
        if not weight.requires_grad:
            continue
        if dimensions < 2:
            vectors[name] = weight
        elif (dimensions > 2 and id(weight) not in stacked) or id(weight) in outer_ids:
            outer[name] = weight
        else:
            hidden[name] = weight
    if isinstance(model, Llama):
        return Roles(hidden, outer, vectors, model.shape.width_ratio, model.shape.depth_ratio)
    return Roles(hidden, outer, vectors)
