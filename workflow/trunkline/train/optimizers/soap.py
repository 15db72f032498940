"""SOAP (arXiv:2409.11321) for the hidden matrices, beside AdamW for the other weights."""

import functools

import torch
from pytorch_optimizer import SOAP

from trunkline.spec.parts import SweepOptimizer
from trunkline.train.optimizers.muon import adamw_for_the_rest
from trunkline.train.optimizers.roles import Roles, on_matrices


def make(roles: Roles, settings: SweepOptimizer) -> list[torch.optim.Optimizer]:
    soap = functools.partial(
        SOAP,
        lr=settings.lr,
        betas=(settings.beta1, settings.beta2),
        weight_decay=settings.weight_decay,
        precondition_frequency=settings.precondition_every,
        eps=settings.eps,
    )
    return [on_matrices(roles, soap), *adamw_for_the_rest(roles, settings)]
