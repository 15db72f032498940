"""Lion (arXiv:2302.06675) for all weights."""

import torch
from pytorch_optimizer import Lion

from trunkline.spec.parts import SweepOptimizer
from trunkline.train.optimizers.roles import Roles


def make(roles: Roles, settings: SweepOptimizer) -> list[torch.optim.Optimizer]:
    groups = roles.groups(settings.weight_decay)
    return [Lion(groups, lr=settings.lr, betas=(settings.beta1, settings.beta2))]
