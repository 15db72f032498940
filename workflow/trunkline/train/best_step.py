"""A fine-tune's validation losses on the way, and its weights from the step with the lowest."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from trunkline.store.steplog import best_validation

PREFIX = "best."


class BestStep:
    def __init__(self, trained: Callable[[], dict[str, Tensor]]) -> None:
        """`trained` gives this rank's part of what training changes."""
        self._trained = trained
        # By step. The loss at step 0 is the base model's.
        self.losses: dict[int, float | None] = {}
        self._weights: dict[str, Tensor] = {}

    def as_result(self) -> dict[str, Any]:
        return {"steps": list(self.losses), "losses": list(self.losses.values())}

    def add(self, step: int, loss: float) -> None:
        self.losses[step] = loss if math.isfinite(loss) else None
        best = best_validation(self.as_result())
        if not (best and best.step == step):
            return
        # One by one, so that the host never holds two copies of the model.
        for name, tensor in self._trained().items():
            self._weights[name] = tensor.to("cpu", copy=True)

    def state(self) -> dict[str, Tensor]:
        return {PREFIX + name: tensor for name, tensor in self._weights.items()}

    def load(self, tensors: Mapping[str, Tensor], result: Mapping[str, Any]) -> None:
        self.losses = dict(zip(result["steps"], result["losses"], strict=True))
        own = (name for name in tensors if name.startswith(PREFIX))
        self._weights = {name.removeprefix(PREFIX): tensors[name].clone() for name in own}

    @torch.no_grad()
    def restore(self) -> None:
        """Put the best step's weights back into the model."""
        for name, tensor in self._trained().items() if self._weights else ():
            tensor.copy_(self._weights[name])
