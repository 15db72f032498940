"""Keeping what a mix trains on out of its validation.

Each corpus holds out its own documents. Where one is part of another, as a filtered subset is, a
document that one holds out can be among those that the other trains on. So a run looks for each
held-out document in the tokens that it reads of the other corpora, and leaves out those that it
finds. That takes one pass over those tokens, whose answer is kept in the store.
"""

from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from trunkline.data.stream import Stream

SCAN_TOKENS = 2**22


def _documents(stream: Stream, tokens: int, eos: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each whole document among the first so many tokens, with its start."""
    start, rest = 0, np.empty(0, np.int64)
    for first in range(0, tokens, SCAN_TOKENS):
        read = np.concatenate([rest, stream.read(first, min(SCAN_TOKENS, tokens - first))])
        *whole, rest = np.split(read, np.flatnonzero(read == eos) + 1)
        for document in whole:
            yield start, document
            start += len(document)


def trained_on(held_out: Stream, training: Stream, tokens: int) -> list[tuple[int, int]]:
    """Find the start and end of each held-out document that is among a stream's first tokens."""
    if not len(held_out):
        return []
    (eos,) = held_out.read(len(held_out) - 1, 1)
    places: dict[int, list[tuple[int, int]]] = {}
    for start, document in _documents(held_out, len(held_out), eos):
        places.setdefault(hash(document.tobytes()), []).append((start, start + len(document)))
    lengths = {end - start for spans in places.values() for start, end in spans}
    found = []
    for _, document in _documents(training, min(tokens, len(training)), eos):
        if len(document) in lengths:
            found += places.pop(hash(document.tobytes()), [])
    return sorted(found)


def without(stream: Stream, spans: Collection[tuple[int, int]]) -> Stream:
    """Cut these spans of tokens out of a stream."""
    parts, start = [], 0
    for first, end in [*sorted(spans), (len(stream), len(stream))]:
        parts += stream.between(start, first)
        start = end
    return Stream(parts)
