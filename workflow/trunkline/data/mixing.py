"""Mixing corpora, sample by sample, in a fixed pattern and with no random draws.

Weights are whole numbers, so a mix repeats with a period of their sum. The sample at any position
follows from that position alone, and a resumed run needs no reader's state. A user's trainer
imports this too, so it needs only NumPy.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trunkline.data.stream import Samples, Stream


def turns(weights: Sequence[int]) -> NDArray[np.intp]:
    """Choose the corpus of each sample in one period of a mix, which then repeats.

    Sample t goes to the corpus that is furthest behind its share of t, and a tie to the first.
    """
    period = sum(weights)
    # In units of 1 / period, so that they stay whole numbers.
    deficits = [0] * len(weights)
    found = np.empty(period, np.intp)
    for sample in range(period):
        deficits = [deficit + weight for deficit, weight in zip(deficits, weights, strict=True)]
        found[sample] = corpus = deficits.index(max(deficits))
        deficits[corpus] -= period
    return found


class Blend:
    """One mix: which corpus each of its samples comes from."""

    def __init__(self, weights: Sequence[int]) -> None:
        self.weights, self.turns = np.array(weights), turns(weights)
        # For each corpus, its places in the period.
        self._places = [np.flatnonzero(self.turns == corpus) for corpus in range(len(weights))]

    def taken(self, samples: int) -> NDArray[np.int64]:
        """Count how many of the mix's first `samples` samples each corpus gives."""
        periods, rest = divmod(samples, len(self.turns))
        return periods * self.weights + [places.searchsorted(rest) for places in self._places]

    def corpora(self, first: int, count: int) -> NDArray[np.intp]:
        return self.turns[np.arange(first, first + count) % len(self.turns)]


class Mixed:
    """The samples of a run. What stands at a position follows from that position alone.

    `stretches` has the number of samples and the corpora's weights for each mix in turn. A later
    mix goes on in each corpus where the one before stopped, and the last never ends.
    """

    def __init__(
        self, corpora: Sequence[Samples], stretches: Sequence[tuple[int, Sequence[int]]]
    ) -> None:
        self.corpora = corpora
        self._blends = [Blend(weights) for _, weights in stretches]
        self._lengths = [samples for samples, _ in stretches[:-1]] + [np.iinfo(np.int64).max]

    def _pieces(self, first: int, end: int) -> list[tuple[Blend, int, int]]:
        """List each mix with the first and the count of its own samples in this range."""
        pieces, start = [], 0
        for blend, length in zip(self._blends, self._lengths, strict=True):
            low, high = max(first - start, 0), min(end - start, length)
            pieces.append((blend, low, max(0, high - low)))
            start += length
        return pieces

    def taken(self, position: int) -> list[int]:
        """Count the samples that each corpus has given before this position."""
        counts = [blend.taken(count) for blend, _, count in self._pieces(0, position)]
        return list(map(int, np.sum(counts, axis=0)))

    def take(self, position: int, rows: int) -> NDArray[np.int64]:
        """Read [rows, context + 1] tokens: the inputs, and one more for the last target."""
        if len(self.corpora) == 1:
            return self.corpora[0].take(position, rows)
        pieces = self._pieces(position, position + rows)
        origins = np.concatenate([blend.corpora(first, count) for blend, first, count in pieces])
        found = np.empty((rows, self.corpora[0].context + 1), np.int64)
        for number, taken in enumerate(self.taken(position)):
            is_its = origins == number
            found[is_its] = self.corpora[number].take(taken, int(is_its.sum()))
        return found


def in_proportion(streams: Sequence[Stream], weights: Sequence[int], most: int) -> Stream:
    """Join the starts of these streams in proportion to their weights, to about `most` tokens.

    The result is shorter if a stream cannot fill its share.
    """
    period = sum(weights)
    pairs = list(zip(streams, weights, strict=True))
    total = min(most, *(len(stream) * period // weight for stream, weight in pairs))
    starts = (stream.between(0, -(-total * weight // period)) for stream, weight in pairs)
    return Stream([part for parts in starts for part in parts])
