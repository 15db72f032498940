"""Decentralized training, with all workers packed into one model along a leading axis.

Each worker has its own weights, gradient and optimizer state. In every step it averages its weights
with its peers': before the update under `awc`, and after it under `atc`. Only weights are ever
mixed.
"""

from typing import Any

import torch
from torch import Tensor

from trunkline.spec.methods import Method
from trunkline.train.loop import CLIP_EPS, Trainer


class PackedTrainer(Trainer):
    def __init__(self, method: Method, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.method = method

    def clip(self) -> Tensor:
        """Clip each worker's gradient alone, and return the mean of their norms."""
        workers = self.method.workers
        gradients = [gradient.view(workers, -1) for gradient in self.gradients()]
        # These are gradients of the whole batch's mean, and a worker has that of its own rows.
        norms = workers * torch.stack([part.norm(dim=1) for part in gradients]).norm(dim=0)
        scale = workers * (self.max_norm / (norms + CLIP_EPS)).clamp(max=1)[:, None]
        for part in gradients:
            part.mul_(scale)
        return norms.mean()

    @torch.no_grad()
    def mix(self) -> None:
        """Average each worker's weights with those of its peers at this step."""
        offset = self.method.offset(self.step - 1)
        for weight in self.weights.values():
            if self.method.topology == "complete":
                weight.copy_(weight.mean(0, keepdim=True))
            else:
                weight.add_(weight.roll(offset, 0)).mul_(0.5)

    def descend(self, lr_factor: float) -> None:
        if self.method.kind == "awc":
            self.mix()
        super().descend(lr_factor)
        if self.method.kind == "atc":
            self.mix()
