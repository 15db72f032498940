"""The collective operations that training uses, in their trivial form for one process.

Training code calls these however many ranks there are. `process_group.py` overrides them for more
than one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


class Ranks:
    """A run in one process, which has nobody to tell. Of several, all must make the same calls."""

    rank, count = 0, 1

    @property
    def first(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: "Tensor") -> None:
        """Make the tensor the sum of all ranks' tensors."""

    def broadcast_(self, tensor: "Tensor") -> None:
        """Make the tensor the first rank's."""

    def gathered(self, values: Sequence[float]) -> NDArray[np.float64]:
        """Gather every rank's values, as [ranks, values]."""
        return np.array([values], dtype=np.float64)

    def from_first(self, text: str) -> str:
        """Return the first rank's text on every rank."""
        return text

    def total(self, number: int) -> int:
        """Sum all ranks' numbers. That is done on the host, so no GPU is made to wait."""
        return int(self.gathered([number]).sum())

    def wait(self) -> None:
        """Return once every rank has come here."""
        self.total(0)
