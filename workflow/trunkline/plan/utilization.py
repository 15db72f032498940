"""The arithmetic in a sweep's run, and the share of a card's peak that a speed comes to."""

from trunkline.base.cards import peak_flops
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import PretrainRecipe, UserSizes


def flops_per_token(parameters: int, shape: PretrainModel) -> int:
    """The operations to train on one token: six for each parameter, and those of attention."""
    return 6 * parameters + 12 * shape.layers * shape.width * shape.context


def training_flops(model: PretrainModel | UserSizes, parameters: int, vocab_size: int) -> int:
    """The operations for each token that a budget in FLOPs is charged: those of matrix products.

    So neither norms nor an untied embedding count. A user's model counts six for each parameter,
    and attention if the study gives its layers and width.
    """
    if isinstance(model, UserSizes):
        layers, width = (int(model.sizes.get(size, 0)) for size in ("layers", "width"))
        return 6 * parameters + 12 * layers * width * model.context
    tied = model.model_copy(update={"untie_head": False, "qk_norm": False})
    gains = (2 * model.layers + 1) * model.width
    return flops_per_token(tied.parameters(vocab_size) - gains, model)


def mfu(recipe: PretrainRecipe, tokens_per_second: float | None, device_name: str) -> float | None:
    """Model FLOPs utilization: the operations that a speed needs, over those that the cards can do.

    There is none for a card that we do not know, or for a user's model.
    """
    peak = peak_flops(device_name, recipe.precision) if recipe.device == "cuda" else None
    if not (peak and tokens_per_second and isinstance(recipe.model, PretrainModel)):
        return None
    needed = tokens_per_second * flops_per_token(recipe.parameters, recipe.model)
    return needed / (peak * recipe.world_size)
