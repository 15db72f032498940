"""AdEMAMix (arXiv:2409.03137) for all weights."""

import torch
from pytorch_optimizer import AdEMAMix

from trunkline.spec.parts import SweepOptimizer
from trunkline.train.optimizers.roles import Roles


def make(roles: Roles, settings: SweepOptimizer) -> list[torch.optim.Optimizer]:
    ademamix = AdEMAMix(
        roles.groups(settings.weight_decay),
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2, settings.beta3),
        # The library's default adds the decay to the gradient, and the paper's is AdamW's.
        weight_decouple=True,
        alpha=settings.slow_weight,
        # In steps. As a share of the run, it would give every horizon its own trunk.
        t_alpha_beta3=settings.slow_warmup_steps or None,
        eps=settings.eps,
    )
    return [ademamix]
