"""Prepared conversations as batches for fine-tuning: cut, shuffled, and padded or packed."""

import bisect
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.data.order import permutation, random_bits
from trunkline.data.stream import token_type
from trunkline.store.entries import read_json

# The target of a position that has no loss.
IGNORED = -100


class Arrays(NamedTuple):
    """A batch, as [rows, length]. Targets are already shifted, and positions restart per text."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Put items into bins by best fit: the longest first, into the fullest bin that takes it."""
    bins: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        best = bisect.bisect_left(room, (lengths[item], 0))
        if best == len(room):
            free, number = capacity, len(bins)
            bins.append([])
        else:
            free, number = room.pop(best)
        bins[number].append(item)
        if free > lengths[item]:
            bisect.insort(room, (free - lengths[item], number))
    return bins


class ChatRows:
    """The rows of a fine-tune. A row is a list of spans of the tokens, several if it is packed."""

    def __init__(self, folder: Path, max_length: int, packing: bool, seed: int) -> None:
        dtype = token_type(read_json(folder, "meta.json")["vocab_size"])
        self.tokens = np.memmap(folder / "tokens.bin", dtype=dtype, mode="r")
        self.mask = np.memmap(folder / "mask.bin", dtype=bool, mode="r")
        ends = np.fromfile(folder / "ends.bin", "<i8").tolist()
        self.counts = {"conversations": len(ends) - 1, "cut": 0, "without_targets": 0}
        kept = []
        for first, end in itertools.pairwise(ends):
            # Plain text, whose first token is marked too, goes on in further rows.
            text = first < end and self.mask[first]
            starts = range(first, end - 1, max_length - 1) if text else [first]
            spans = (slice(start, min(end, start + max_length)) for start in starts)
            taught = [span for span in spans if self.mask[span][1:].any()]
            kept += taught
            if not text and end - first > max_length:
                self.counts["cut"] += 1
            if not taught:
                self.counts["without_targets"] += 1
        if packing:
            bins = pack([span.stop - span.start for span in kept], max_length)
            self.rows = [[kept[item] for item in items] for items in bins]
        else:
            self.rows = [[span] for span in kept]
        self.seed = seed
        self._epoch, self._order = -1, np.empty(0, np.intp)

    def _row_at(self, position: int) -> list[slice]:
        epoch, within = divmod(position, len(self.rows))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, permutation(len(self.rows), self.seed, epoch)
        return self.rows[self._order[within]]

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self, position: int, count: int) -> list[int]:
        rows = (self._row_at(position + offset) for offset in range(count))
        return [sum(span.stop - span.start for span in row) for row in rows]

    def take(self, position: int, count: int, multiple: int = 1) -> Arrays:
        """A batch of rows from this position on, padded to a multiple of `multiple`.

        Padding is on the right, where a causal model never looks, and masked by position.
        """
        rows = [self._row_at(position + offset) for offset in range(count)]
        length = math.ceil(max(self.lengths(position, count)) / multiple) * multiple
        inputs, positions = np.zeros((2, count, length), np.int64)
        targets = np.full((count, length), IGNORED, np.int64)
        for number, row in enumerate(rows):
            at = 0
            for span in row:
                tokens = self.tokens[span].astype(np.int64)
                end = at + len(tokens)
                inputs[number, at:end] = tokens
                # Shifted within the document, so none predicts the first token of the next.
                targets[number, at : end - 1] = np.where(self.mask[span], tokens, IGNORED)[1:]
                positions[number, at:] = np.arange(length - at)
                at = end
        return Arrays(inputs, targets, positions)


class FullRows:
    """Random rows that ask the most of memory for their length: no padding, and all targets."""

    def __init__(self, length: int, vocab_size: int) -> None:
        self.length, self.vocab_size = length, vocab_size

    def lengths(self, position: int, count: int) -> list[int]:
        return [self.length] * count

    def take(self, position: int, count: int, multiple: int = 1) -> Arrays:
        drawn = random_bits(2 * count * self.length, position) % self.vocab_size
        inputs, targets = drawn.astype(np.int64).reshape(2, count, self.length)
        return Arrays(inputs, targets, np.tile(np.arange(self.length), (count, 1)))
