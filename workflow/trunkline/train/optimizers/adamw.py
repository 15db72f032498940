"""AdamW through torch's fused kernel.

`torch.optim` imports the compiler, which doubles the start-up time of a short job.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from trunkline.spec.parts import Optimizer


def local(tensor: Tensor) -> Tensor:
    """This rank's shard under FSDP2, and else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


class AdamW:
    def __init__(
        self, weights: Iterable[tuple[str, Tensor]], settings: Optimizer, packed: bool = False
    ) -> None:
        # A worker axis must not make a norm's gains look like a matrix.
        self.settings, self.matrix_dims = settings, 2 + packed
        self.weights = {name: weight for name, weight in weights if weight.requires_grad}
        # Made at the first update, as torch's are, so that memory is needed when users expect it.
        self.moments: dict[str, Tensor] = {}

    def allocate(self) -> None:
        for name, weight in self.weights.items():
            for kind in ("mean", "square"):
                self.moments[f"{kind}.{name}"] = torch.zeros_like(local(weight))

    @torch.no_grad()
    def update(self, step: int, lr: float) -> None:
        if not self.moments:
            self.allocate()
        settings = self.settings
        for decayed in (True, False):
            group = {
                name: weight
                for name, weight in self.weights.items()
                if (weight.dim() >= self.matrix_dims) == decayed and weight.grad is not None
            }
            if not group:
                continue
            weights = list(group.values())
            count = torch.full((), step, dtype=torch.float32, device=weights[0].device)
            torch._fused_adamw_(
                list(map(local, weights)),
                [local(weight.grad) for weight in weights if weight.grad is not None],
                [self.moments[f"mean.{name}"] for name in group],
                [self.moments[f"square.{name}"] for name in group],
                [],
                [count] * len(group),
                lr=lr,
                beta1=settings.beta1,
                beta2=settings.beta2,
                weight_decay=settings.weight_decay if decayed else 0.0,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
            )
