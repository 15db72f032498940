"""The job that checks evaluations against one corpus, before anything is trained on it.

It refuses a question that does not fit the context, and searches the training tokens for each item,
by rolling hashes of n-grams (here called runs). An item counts as found if most of a few runs that
are spread over it occur anywhere in training. So a copy is found however it was cut into documents,
and one shared phrase is not enough.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import warn
from trunkline.base.progress import Progress
from trunkline.data.documents import check_unchanged
from trunkline.data.stream import Part, Stream, file_part, token_type
from trunkline.data.turns import conversation_from
from trunkline.evaluate.codings import stored_coding
from trunkline.evaluate.metrics import items_of
from trunkline.evaluate.multiple_choice import check_fit, choice_windows
from trunkline.evaluate.scores import Tokens
from trunkline.evaluate.text import encoded
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.scoring_jobs import CheckJob, Scored
from trunkline.store.evaluations import Overlap, overlap_words, save_overlap
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store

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
    """Compute a polynomial hash, modulo 2**64, of each run of `length` tokens."""
    size = max(2 * SCAN_TOKENS, 1 << len(tokens).bit_length())
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(tokens.view(np.uint64) * _powers(BASE, size)[: len(tokens)], out=sums[1:])
    inverses = _powers(pow(BASE, -1, 2**64), size)[: len(sums) - length]
    return (sums[length:] - sums[:-length]) * inverses


def _probes(item: Tokens, length: int) -> Hashes:
    """Hash a few runs that are spread over an item, or none if it is too short."""
    if len(item) < length:
        return np.empty(0, np.uint64)
    # Within other text, its first and last characters could belong to other tokens.
    hashes = run_hashes(item[1:-1] if len(item) >= length + 2 else item, length)
    return hashes[np.linspace(0, len(hashes) - 1, RUNS_PER_ITEM).astype(int)]


def _occurring(wanted: Hashes, training: Stream, length: int) -> set[int]:
    """Scan the training tokens, and return the wanted hashes that occur in them."""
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
    """Count each evaluation's items that occur in training, in one pass over its tokens."""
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


def _training_tokens(store: Store, data: DataJob) -> tuple[Stream, int]:
    """Open all that is prepared for training, and give the size of its vocabulary."""
    path, meta = require_prepared(store, data.identity, data.demand.prepare if data.demand else 0)
    vocab_size = meta["vocab_size"]
    if data.token_files:
        check_unchanged(data.token_files["train"])
        whole = Stream([file_part(file) for file in data.token_files["train"]])
        return Stream(whole.between(0, meta["train_tokens"])), vocab_size
    if data.recipe.kind == "stream":
        return Stream.prepared(path, meta, "train"), vocab_size
    rows, dtype = shard_path(path, 0) / "tokens.bin", token_type(vocab_size)
    return Stream([Part(rows, dtype, 0, rows.stat().st_size // dtype.itemsize)]), vocab_size


def _longest_turn(stored: list[Any]) -> str:
    """Pick what stands for a conversation. Many share their system prompt and their markers."""
    turns = conversation_from(stored).turns
    return max((turn.content for turn in turns if turn.role != "system"), key=len)


def _tokenized(store: Store, job: CheckJob, scored: Scored) -> list[Tokens]:
    """Tokenize an evaluation's items, and refuse a question that does not fit the context."""
    items: list[Any] = items_of(store, scored)
    if scored.recipe.metric == "tokens":
        return items
    tokenizer = scored.recipe.tokenizer or job.data.recipe.tokenizer
    assert tokenizer
    coding = stored_coding(store, tokenizer, scored.place)
    if scored.recipe.metric == "generate":
        asked = (conversation_from(item["conversation"]).turns[-1].content for item in items)
        return list(encoded(list(asked), coding))
    if scored.recipe.metric == "text":
        texts = [item if isinstance(item, str) else _longest_turn(item) for item in items]
        return list(encoded(texts, coding))
    answered = []
    for number, question in enumerate(items, 1):
        windows = choice_windows(question, coding)
        check_fit(windows, job.context, f"{scored.place}: item {number}")
        answered.append(windows[question["answer"]].tokens)
    return answered


def check(job: CheckJob) -> None:
    store = Store(job.store)
    items = [_tokenized(store, job, scored) for scored in job.evaluations.values()]
    found = overlaps(items, *_training_tokens(store, job.data))
    for (identity, scored), overlap in zip(job.evaluations.items(), found, strict=True):
        save_overlap(store, identity, overlap)
        if overlap["found"]:
            warn(f"{scored.place}: {overlap_words(overlap, job.corpus)}")
