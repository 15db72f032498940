"""Schedule-free AdamW (arXiv:2405.15682) for all weights. The loop gives it the warm-up."""

import torch
from schedulefree import AdamWScheduleFree

from trunkline.spec.parts import SweepOptimizer
from trunkline.train.optimizers.roles import Roles


def make(roles: Roles, settings: SweepOptimizer) -> list[torch.optim.Optimizer]:
    groups, betas = roles.groups(settings.weight_decay), (settings.beta1, settings.beta2)
    return [AdamWScheduleFree(groups, lr=settings.lr, betas=betas, eps=settings.eps)]
