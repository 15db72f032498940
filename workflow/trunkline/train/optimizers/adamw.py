"""AdamW through torch's functional form, with its fused kernel.

The classes of `torch.optim` import the compiler, which doubles the start-up time of a short job.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trunkline.spec import parts
from trunkline.train.parallel.tensors import local


class AdamW:
    """`packed` weights have a leading worker axis.

    For muP, `slowed` gives some weights a number by which their rate is divided and their decay
    multiplied.
    """

    def __init__(
        self,
        weights: Iterable[tuple[str, Tensor]],
        settings: parts.OptimizerSettings,
        packed: bool = False,
        slowed: Mapping[str, float] | None = None,
    ) -> None:
        self.settings, self.slowed = settings, slowed or {}
        self.weights = {name: weight for name, weight in weights if weight.requires_grad}
        # A worker axis must not make a norm's gains look like a matrix.
        self.matrix_dims = 3 if packed else 2
        # Made at the first step, as torch's are, so that memory is needed when users expect it.
        self.moments: dict[str, Tensor] = {}
        # The steps that it has taken, and the rate of the last.
        self.steps, self.lr = 0, 0.0

    def _allocate(self) -> None:
        for name, weight in self.weights.items():
            for kind in ("mean", "square"):
                self.moments[f"{kind}.{name}"] = torch.zeros_like(local(weight))

    @torch.no_grad()
    def step(self, lr_factor: float) -> None:
        if not self.moments:
            self._allocate()
        lr = self.settings.lr * lr_factor
        self.lr = lr
        # The gradients by the divisor of their rate, and their decay.
        groups: dict[tuple[float, float], dict[str, Tensor]] = {}
        for name, weight in self.weights.items():
            if weight.grad is None:
                continue
            slowed = self.slowed.get(name, 1.0)
            decay = self.settings.weight_decay if weight.dim() >= self.matrix_dims else 0.0
            groups.setdefault((slowed, decay * slowed), {})[name] = weight.grad
        for (slowed, decay), gradients in groups.items():
            self._update(gradients, lr / slowed, decay)
        self.steps += 1

    def _update(self, gradients: dict[str, Tensor], lr: float, weight_decay: float) -> None:
        weights = [local(self.weights[name]) for name in gradients]
        # Torch wants a count for each weight, and adds one to it.
        counts = weights[0].new_full((len(weights),), self.steps, dtype=torch.float32)
        adamw(
            params=weights,
            grads=[local(gradient) for gradient in gradients.values()],
            exp_avgs=[self.moments[f"mean.{name}"] for name in gradients],
            exp_avg_sqs=[self.moments[f"square.{name}"] for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=list(counts.unbind()),
            fused=True,
            lr=lr,
            beta1=self.settings.beta1,
            beta2=self.settings.beta2,
            weight_decay=weight_decay,
            eps=self.settings.eps,
            amsgrad=False,
            maximize=False,
        )

    def as_torch(self) -> torch.optim.AdamW:
        """Show it as torch's own, with a group for each weight and its very tensors."""
        settings, groups = self.settings, []
        for name, weight in self.weights.items():
            slowed = self.slowed.get(name, 1.0)
            decay = settings.weight_decay * slowed * (weight.dim() >= self.matrix_dims)
            groups.append({"params": [weight], "lr": self.lr / slowed, "weight_decay": decay})
        shown = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.eps)
        for name, weight in self.weights.items():
            moments = (self.moments[f"{kind}.{name}"] for kind in ("mean", "square"))
            shown.state[weight] = dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=True))
            shown.state[weight]["step"] = torch.tensor(float(self.steps))
        return shown

    def state(self) -> dict[str, Tensor]:
        return self.moments

    def load(self, state: Mapping[str, Tensor], steps: int) -> None:
        self._allocate()
        for name, moment in self.moments.items():
            moment.copy_(state[name])
        self.steps = steps
