"""What the loop asks of an optimizer. Each kind of optimizer has a file here."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Optimizer(Protocol):
    def step(self, lr_factor: float) -> None:
        """Update the weights from their gradients, at this share of the peak learning rate."""

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that it needs to resume, themselves and not copies."""

    def load(self, state: Mapping[str, Tensor], steps: int) -> None:
        """Go on from a state that was taken after this many steps. It can hold other names too."""
