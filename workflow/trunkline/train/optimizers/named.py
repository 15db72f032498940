"""The optimizer that a recipe names. Each but AdamW is the function `make` in a file here."""

import importlib

from torch import nn

from trunkline.base.errors import InputError
from trunkline.spec.optimizers import OPTIMIZERS
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.provenance import check_versions, versions
from trunkline.train.optimizers import Optimizer
from trunkline.train.optimizers.adamw import AdamW
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.train.optimizers.roles import roles_of


def named_optimizer(
    recipe: PretrainRecipe, model: nn.Module, packed: bool, place: str
) -> Optimizer:
    settings, roles = recipe.optimizer, roles_of(model, recipe.vocab_size, packed)
    if settings.name == "adamw":
        scaled = settings.model_copy(update={"eps": roles.eps(settings)})
        slowed = dict.fromkeys(roles.hidden, roles.width_ratio)
        return AdamW(model.named_parameters(), scaled, packed, slowed)
    library = OPTIMIZERS[settings.name].library
    if library:
        check_versions({library: settings.version or ""}, versions([library]), place)
    if settings.adamw_lr_ratio and not roles.hidden:
        raise InputError(
            f"{place}: {settings.name} trains hidden matrices, and this model has none"
        )
    module = importlib.import_module(f"{__package__}.{settings.name}")
    return TorchOptimizers(module.make(roles, settings), place)
