"""Shuffling documents and holding some out, by their content alone."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trunkline.data.order import content_key


class Split:
    """Documents sorted by content key. The first of them, up to a share of the bytes, validate.

    Copies of a document share a key, so they always fall on the same side.
    """

    def __init__(self, texts: Iterable[str], validation_fraction: float) -> None:
        pairs = ((content_key(text), len(text.encode())) for text in texts)
        table = np.fromiter(pairs, dtype=np.dtype((np.uint64, 2)))
        self.order: NDArray[np.intp] = np.argsort(table[:, 0], kind="stable")
        self._keys = table[self.order, 0]
        self._ends = np.cumsum(table[self.order, 1].astype(np.int64))
        self.bytes = int(table[:, 1].sum())
        self._held_out = self._count_reaching(validation_fraction * self.bytes)

    def _count_reaching(self, size: float) -> int:
        last = int(np.searchsorted(self._ends, size))
        if last >= len(self._keys):
            return len(self._keys)
        return int(np.searchsorted(self._keys, self._keys[last], side="right"))

    @property
    def validation(self) -> NDArray[np.intp]:
        return self.order[: self._held_out]

    @property
    def train(self) -> NDArray[np.intp]:
        return self.order[self._held_out :]

    def sample(self, size: int) -> set[int]:
        """The numbers of the first training documents, up to `size` bytes."""
        start = int(self._ends[self._held_out - 1]) if self._held_out else 0
        return set(self.order[self._held_out : self._count_reaching(start + size)].tolist())
