"""Torch's Muon for the hidden matrices, beside AdamW for the other weights."""

import functools
import math

import torch

from trunkline.spec.parts import SweepOptimizer
from trunkline.train.optimizers.roles import Roles, on_matrices


def adamw_for_the_rest(roles: Roles, settings: SweepOptimizer) -> list[torch.optim.Optimizer]:
    groups = roles.groups(settings.weight_decay, with_hidden=False)
    if not groups:
        return []
    lr, betas = settings.lr * settings.adamw_lr_ratio, (settings.beta1, settings.beta2)
    return [torch.optim.AdamW(groups, lr, betas, roles.eps(settings))]


def make(roles: Roles, settings: SweepOptimizer) -> list[torch.optim.Optimizer]:
    # Steps of AdamW's size grow with the root of the width, which muP takes out again.
    slowed = math.sqrt(roles.width_ratio) if settings.muon_scale == "match_rms_adamw" else 1.0
    muon = functools.partial(
        torch.optim.Muon,
        lr=settings.lr / slowed,
        weight_decay=settings.weight_decay * slowed,
        momentum=settings.momentum,
        adjust_lr_fn=settings.muon_scale,
    )
    return [on_matrices(roles, muon), *adamw_for_the_rest(roles, settings)]
