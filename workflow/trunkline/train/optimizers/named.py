"""The optimizer that a recipe names. Each but AdamW is the function `make` in a file here."""

import importlib

from torch import nn

from trunkline.base.errors import InputError
from trunkline.spec.optimizers import OF_MATRICES, OPTIMIZERS
from trunkline.spec.parts import SweepOptimizer
from trunkline.store.provenance import check_versions, versions
from trunkline.train.optimizers import Optimizer
from trunkline.train.optimizers.adamw import AdamW
from trunkline.train.optimizers.adapter import TorchOptimizers
from trunkline.train.optimizers.roles import roles_of, with_mup


def named_optimizer(
    settings: SweepOptimizer, model: nn.Module, vocab_size: int, place: str, packed: bool = False
) -> Optimizer:
    roles = roles_of(model, vocab_size, packed)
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
    made = module.make(roles, settings)
    if settings.name not in OF_MATRICES:
        with_mup(made, roles, place)
    return TorchOptimizers(made, place)
