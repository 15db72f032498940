"""Token streams for pretraining, and the order in which they are read.

A `Stream` joins memory-mapped files end to end. `Samples` cuts it into windows of one context and
shuffles them within fixed groups, so a longer run starts with the samples of a shorter one.
`windows` reads a stream in order, for validation.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.data.order import permutation
from trunkline.spec.schedule import GROUP_SAMPLES

# A user's trainer imports this module, in an interpreter that may have nothing but NumPy.
if TYPE_CHECKING:
    from trunkline.spec.files import TokenFile
    from trunkline.store.prepared import PreparedMeta

Split = Literal["train", "validation"]

# Each map holds a file open.
OPEN_FILES = 128


def token_type(vocab_size: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2") if vocab_size <= 2**16 else np.dtype("<u4")


class Part(NamedTuple):
    """The tokens in one file, from the byte `offset` on."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    tokens: int


def file_part(file: "TokenFile") -> Part:
    return Part(file.path, np.dtype(file.dtype), file.offset, file.count)


class Stream:
    """Memory-mapped files, end to end."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = kept = [part for part in parts if part.tokens]
        self.starts = [0, *itertools.accumulate(part.tokens for part in kept)]

        @functools.lru_cache(OPEN_FILES)
        def mapped(number: int) -> NDArray[Any]:
            path, dtype, offset, tokens = kept[number]
            return np.asarray(np.memmap(path, dtype, "r", offset, (tokens,)))

        self._mapped = mapped

    @classmethod
    def prepared(cls, data: Path, meta: "PreparedMeta", split: Split) -> "Stream":
        """Open one split of the shards in the store."""
        from trunkline.store.prepared import shard_path

        dtype = token_type(meta["vocab_size"])
        parts = []
        for number, shard in enumerate(meta["shards"]):
            tokens = shard["train_tokens"] if split == "train" else shard["validation_tokens"]
            parts.append(Part(shard_path(data, number) / f"{split}.bin", dtype, 0, tokens))
        whole = cls(parts)
        return cls(whole.between(0, meta["train_tokens"])) if split == "train" else whole

    def __len__(self) -> int:
        return self.starts[-1]

    def rows(self, starts: Sequence[int], length: int) -> NDArray[np.int64]:
        """Read `length` tokens from each start, across the ends of files: [starts, length]."""
        found = np.empty((len(starts), length), np.int64)
        for row, start in zip(found, starts, strict=True):
            number, filled = bisect.bisect_right(self.starts, start) - 1, 0
            while filled < length:
                first = start + filled - self.starts[number]
                piece = self._mapped(number)[first : first + length - filled]
                row[filled : filled + len(piece)] = piece
                number, filled = number + 1, filled + len(piece)
        return found

    def between(self, start: int, end: int) -> list[Part]:
        """List the parts that hold the tokens from `start` up to `end`."""
        found = []
        for part, at in zip(self.parts, self.starts, strict=False):
            first, last = max(start - at, 0), min(end - at, part.tokens)
            if first < last:
                offset = part.offset + first * part.dtype.itemsize
                found.append(part._replace(offset=offset, tokens=last - first))
        return found

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        return self.rows([start], length).reshape(length)


class Samples:
    """Windows of a stream, in an order that depends on the seed and never on the budget.

    The stream is cut into fixed groups of samples. Groups are read in turn, each in its own
    permutation, so a reader's whole state is the number of samples that it has had.
    """

    def __init__(self, tokens: Stream, context: int, seed: int) -> None:
        self.tokens, self.context, self.seed = tokens, context, seed
        self.count = (len(tokens) - 1) // context
        self._group: tuple[int, int] | None = None
        self._order = np.empty(0, np.intp)

    def _sample_at(self, position: int) -> int:
        epoch, within = divmod(position, self.count)
        group, offset = divmod(within, GROUP_SAMPLES)
        if self._group != (epoch, group):
            size = min(GROUP_SAMPLES, self.count - group * GROUP_SAMPLES)
            self._group, self._order = (epoch, group), permutation(size, self.seed, epoch, group)
        return group * GROUP_SAMPLES + int(self._order[offset])

    def take(self, position: int, rows: int) -> NDArray[np.int64]:
        """Read [rows, context + 1] tokens: the inputs, and one more for the last target."""
        starts = [self._sample_at(position + row) * self.context for row in range(rows)]
        return self.tokens.rows(starts, self.context + 1)


def windows(tokens: Stream, context: int, rows: int, targets: int) -> Iterator[NDArray[np.int64]]:
    """Batch the start of a stream in order, so that `targets` tokens are each a target once."""
    whole, rest = divmod(targets, context)
    for first in range(0, whole, rows):
        starts = range(first * context, min(first + rows, whole) * context, context)
        yield tokens.rows(starts, context + 1)
    if rest:
        yield tokens.rows([whole * context], rest + 1)
