"""What planning knows of a pretraining run's model, without building it.

An `Architecture` gives the counts that horizons, budgets, estimates and tables rest on. There is
one for our Llama, one for Transformers' models and one for a user's, and `architecture_of` picks.
What has no closed form comes with the `Counts` of a real pass.

A token costs six operations for each parameter, plus those of attention. Speeds and the model FLOPs
utilization (MFU) count all parameters, while a horizon in FLOPs counts only the matrix products.
"""

import abc
from dataclasses import dataclass

from trunkline.base.cards import peak_flops
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import Counts, PretrainRecipe, TransformersModel, UserSizes


def _flops(parameters: int, layers: int, width: int, context: int) -> int:
    return 6 * parameters + 12 * layers * width * context


def _keys(model: PretrainModel) -> int:
    return int(model.window or model.context)


def _usual_decoder(parameters: int, context: int) -> PretrainModel:
    width = round((parameters * 8) ** (1 / 3))
    sizes = {"layers": max(1, width // 96), "width": width, "heads": 1, "ffn_width": 3 * width}
    return PretrainModel.model_construct(None, context=context, **sizes)


@dataclass(frozen=True)
class Architecture(abc.ABC):
    parameters: int
    vocab_size: int
    counts: Counts | None

    # Whether `shape` is the model's own, and no guess.
    is_known = False

    @property
    @abc.abstractmethod
    def shape(self) -> PretrainModel:
        """The decoder whose activations and attention stand for this model's."""

    @property
    @abc.abstractmethod
    def charged_flops(self) -> int:
        """The operations for each token that a horizon in FLOPs is charged."""

    @property
    def flops_per_token(self) -> int:
        """The operations to train on one token, for speeds."""
        shape = self.shape
        return _flops(self.active_parameters, shape.layers, shape.width, _keys(shape))

    @property
    def active_parameters(self) -> int:
        """The parameters less those of the experts that a token is not sent to."""
        return self.parameters - max(0, self.counts.idle if self.counts else 0)


@dataclass(frozen=True)
class OurLlama(Architecture):
    model: PretrainModel

    is_known = True

    @property
    def shape(self) -> PretrainModel:
        return self.model

    @property
    def charged_flops(self) -> int:
        if self.counts:
            return 6 * (self.counts.weight_products + self.counts.attention_products)
        # Neither norms nor an untied embedding take part in a matrix product.
        model = self.model.model_copy(update={"untie_head": False, "qk_norm": False})
        gains = (2 * model.layers + 1) * model.width
        in_products = model.parameters(self.vocab_size) - gains
        return _flops(in_products, model.layers, model.width, _keys(model))


@dataclass(frozen=True)
class OfTransformers(Architecture):
    model: TransformersModel

    @property
    def shape(self) -> PretrainModel:
        return _usual_decoder(self.active_parameters, self.model.context)

    @property
    def charged_flops(self) -> int:
        assert self.counts
        return 6 * (self.counts.weight_products + self.counts.attention_products)

    @property
    def flops_per_token(self) -> int:
        return self.charged_flops if self.counts else super().flops_per_token


@dataclass(frozen=True)
class UsersModel(Architecture):
    model: UserSizes

    @property
    def shape(self) -> PretrainModel:
        return _usual_decoder(self.active_parameters, self.model.context)

    @property
    def charged_flops(self) -> int:
        # Attention counts only if the study gives the layers and the width.
        layers, width = (int(self.model.sizes.get(size, 0)) for size in ("layers", "width"))
        attention, counts = _flops(0, layers, width, self.model.context), self.counts
        if counts is None or counts.failure:
            return 6 * self.parameters + attention
        seen = 6 * counts.attention_products
        return 6 * (self.parameters - counts.idle) + (seen if seen < 0.9 * attention else attention)


def architecture(
    model: PretrainModel | UserSizes | TransformersModel,
    parameters: int,
    counts: Counts | None,
    vocab_size: int,
) -> Architecture:
    if isinstance(model, PretrainModel):
        return OurLlama(parameters, vocab_size, counts, model)
    if isinstance(model, TransformersModel):
        return OfTransformers(parameters, vocab_size, counts, model)
    return UsersModel(parameters, vocab_size, counts, model)


def architecture_of(recipe: PretrainRecipe) -> Architecture:
    return architecture(recipe.model, recipe.parameters, recipe.counts, recipe.vocab_size)


def mfu(recipe: PretrainRecipe, tokens_per_second: float | None, device_name: str) -> float | None:
    """Compute the FLOP/s that a speed needs, over the cards' peak, if card and model are known."""
    peak = peak_flops(device_name, recipe.precision) if recipe.device == "cuda" else None
    model = architecture_of(recipe)
    if not (peak and tokens_per_second and model.is_known) or recipe.model_functions:
        return None
    return tokens_per_second * model.flops_per_token / (peak * recipe.world_size)
