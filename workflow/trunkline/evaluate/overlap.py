"""Finding an evaluation's items among training tokens, by hashes of short runs of tokens.

An item counts as found if most of some runs that are spread over it occur anywhere in training. So
a copy is found however it was cut into documents, and one shared phrase is not enough.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from trunkline.base.progress import Progress
from trunkline.data.stream import Stream
from trunkline.evaluate.scores import Tokens
from trunkline.store.evaluations import Overlap

Hashes = NDArray[np.uint64]
# The tokens in a run, for vocabularies up to these sizes. Each comes to about 50 bytes.
RUN_TOKENS = {300: 48, 4096: 24, 2**32: 13}
RUNS_PER_ITEM = 8
MOST_LISTED = 5
SCAN_TOKENS = 2**18
# Odd, so that it has an inverse modulo 2**64.
BASE = 0x9E3779B97F4A7C15
# A table of this many of a hash's top bits rules out nearly every run in one look.
SIEVE_BITS = 24


def run_length(vocab_size: int) -> int:
    return next(length for size, length in RUN_TOKENS.items() if vocab_size <= size)


@functools.cache
def _powers(base: int, count: int) -> Hashes:
    return np.full(count, base, np.uint64).cumprod()


def run_hashes(tokens: Tokens, length: int) -> Hashes:
    """A polynomial hash, modulo 2**64, of each run of so many tokens."""
    size = max(2 * SCAN_TOKENS, 1 << len(tokens).bit_length())
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(tokens.view(np.uint64) * _powers(BASE, size)[: len(tokens)], out=sums[1:])
    inverses = _powers(pow(BASE, -1, 2**64), size)[: len(sums) - length]
    return (sums[length:] - sums[:-length]) * inverses


def _probes(item: Tokens, length: int) -> Hashes:
    """The hashes of some runs that are spread over an item, or none if it is too short."""
    if len(item) < length:
        return np.empty(0, np.uint64)
    # Within other text, its first and last characters could belong to other tokens.
    hashes = run_hashes(item[1:-1] if len(item) >= length + 2 else item, length)
    return hashes[np.linspace(0, len(hashes) - 1, RUNS_PER_ITEM).astype(int)]


def _occurring(wanted: Hashes, training: Stream, length: int) -> set[int]:
    """Those of the wanted hashes that some run of the training tokens has."""
    shift = np.uint64(64 - SIEVE_BITS)
    sieve = np.zeros(2**SIEVE_BITS, bool)
    sieve[wanted >> shift] = True
    wanted = np.unique(wanted)
    is_found = np.zeros(len(wanted), bool)
    progress = Progress("tokens searched", len(training))
    for first in range(0, len(training) - length + 1, SCAN_TOKENS):
        count = min(SCAN_TOKENS + length - 1, len(training) - first)
        hashes = run_hashes(training.read(first, count), length)
        likely = hashes[sieve[hashes >> shift]]
        places = wanted.searchsorted(likely).clip(max=len(wanted) - 1)
        is_found[places[wanted[places] == likely]] = True
        progress.report(first + count)
    return set(wanted[is_found].tolist())


def overlaps(
    evaluations: Sequence[Sequence[Tokens]], training: Stream, vocab_size: int
) -> list[Overlap]:
    """How much of each evaluation is in the training tokens, which are read once for all."""
    length = run_length(vocab_size)
    probes = [[_probes(item, length) for item in items] for items in evaluations]
    wanted = np.concatenate([hashes for items in probes for hashes in items])
    occurring = _occurring(wanted, training, length) if len(wanted) else set()
    results = []
    for items in probes:
        hits = (sum(probe in occurring for probe in hashes.tolist()) for hashes in items)
        found = [number for number, count in enumerate(hits, 1) if 2 * count > RUNS_PER_ITEM]
        checked = sum(len(hashes) > 0 for hashes in items)
        results.append(
            Overlap(
                items=len(items), checked=checked, found=len(found), first_found=found[:MOST_LISTED]
            )
        )
    return results
