"""Tokenizing a sweep's text, one shard at a time, from wherever the last job stopped.

One job can do it all. A large corpus takes three steps. The first stores the text in blocks, one
for each shard (`text-N`). Then several jobs at once each tokenize every so many of those
(`part-N`). The last gives the parts their places in order, and tokenizes whatever is left. A shard
depends only on its block, so the shards are the same however they were made.
"""

import functools
import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import OutOfTimeError
from trunkline.base.progress import Progress
from trunkline.data.blocks import Block, Cursor, first_training_text
from trunkline.data.dataset import Streamed
from trunkline.data.plain_chat import opening
from trunkline.data.shuffle import Shuffled
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import Corpus, Dataset
from trunkline.store.entries import (
    SCRATCH,
    DamagedEntryError,
    check_entry,
    new_entry,
    read_json,
    remove_entry,
    write_json,
)
from trunkline.store.prepared import ShardMeta, prepared_meta, shard_path
from trunkline.store.store import Store

ENCODE_CHARACTERS = 2**20
# Fetching tokenizes one document in so many to judge how far it has come, and then goes further.
FETCH_SAMPLE, FETCH_MARGIN = 50, 1.1
# The files of a stored block: its text, and the tokens that it and those before it should have.
BLOCK, ESTIMATE = "block.json", "estimate.json"


def seal_shard(job: DataJob, folder: Path, **meta: Any) -> None:
    """Write a shard's `meta.json`. `meta` has the other keys of `ShardMeta`."""
    sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("*.bin"))}
    write_json(folder / "meta.json", {"recipe": job.recipe.plain(), "bytes": sizes, **meta})


def _encoded(texts: list[str], encoder: Encoder) -> Iterator[list[int]]:
    """Yield each text's tokens. Texts go in batches, which the tokenizer spreads over cores."""
    first = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= ENCODE_CHARACTERS or end == len(texts):
            yield from encoder.encode(texts[first:end])
            first, size = end, 0


def text_source(job: DataJob, spill: Path) -> Shuffled | Streamed:
    """Open the source of a corpus's blocks. Local files are sorted in the folder `spill`."""
    corpus = job.recipe.corpus
    if isinstance(corpus, Dataset):
        return Streamed(job, corpus)
    assert isinstance(corpus, Corpus)
    return Shuffled(job, corpus, spill)


def corpus_encoder(job: DataJob, source: Streamed | Shuffled) -> Encoder:
    """Get the tokenizer of a sweep's corpus, and train it on that text if it is missing."""
    return ensure_tokenizer(job, lambda size: first_training_text(source.blocks(None), size))


def _read_if_whole(entry: Path, name: str, whole: bool = True) -> Any:
    """Read an entry's JSON file, or return None if it is missing or damaged.

    With `whole`, all of the entry is checked, and a damaged one is removed.
    """
    if not entry.is_dir():
        return None
    try:
        if whole:
            check_entry(entry)
        return json.loads((entry / name).read_text()) if whole else read_json(entry, name)
    except (DamagedEntryError, FileNotFoundError):
        if whole:
            remove_entry(entry)
        return None


class Sharding:
    """Adds shards until the sweep has enough tokens.

    The caller holds the data's lock, except for `tokenize_part`.
    """

    def __init__(self, job: DataJob) -> None:
        assert job.demand
        self.job = job
        self.wanted = min(job.demand.prepare, (job.recipe.max_tokens or job.demand.prepare) + 1)
        self.store = Store(job.store)
        self.data = self.store.data_path(job.recipe.identity)
        self.spill = self.data / f"{SCRATCH}spill"
        self.source = text_source(job, self.spill)
        meta = prepared_meta(self.store, job.recipe.identity)
        # The next shard's number, the training tokens before it, and where its text starts.
        self.number = len(meta["shards"]) if meta else 0
        self.tokens = meta["train_tokens"] if meta else 0
        self.cursor = meta["shards"][-1]["cursor"] if meta else None
        # The source's blocks from `cursor` on, while we are reading those.
        self._reading: Iterator[Block] | None = None

    def _encoder(self) -> Encoder:
        tokenizer_corpus = self.job.tokenizer_corpus
        source = text_source(tokenizer_corpus, self.spill) if tokenizer_corpus else self.source
        encoder = corpus_encoder(tokenizer_corpus or self.job, source)
        self.job.check({"vocab_size": encoder.vocab_size, "complete": False})
        return encoder

    def _path(self, kind: Literal["text", "part"], number: int) -> Path:
        return self.data / f"{kind}-{number:06d}"

    def _next_block(self) -> Block:
        """Read the next shard's text: as it was stored, or else from the source."""
        stored = _read_if_whole(self._path("text", self.number), BLOCK)
        if stored:
            self._reading = None
            return Block(**stored)
        self._reading = self._reading or self.source.blocks(self.cursor)
        return next(self._reading)

    def _next_part(self) -> ShardMeta | None:
        """Read the next shard's counts, if another job has tokenized it."""
        meta: ShardMeta | None = _read_if_whole(self._path("part", self.number), "meta.json")
        if meta:
            self._reading = None
        return meta

    def _go_through(
        self, unit: str, step: Callable[[], tuple[Cursor, int, bool]], end: float
    ) -> None:
        """Take `step` for each shard up to so many tokens. It gives a cursor, tokens and `last`."""
        progress = Progress(unit, self.wanted, self.tokens)
        while True:
            self.cursor, tokens, is_last = step()
            self.number, self.tokens = self.number + 1, self.tokens + tokens
            progress.report(min(self.tokens, self.wanted))
            if is_last or self.tokens >= end:
                return
            if time_is_up():
                raise OutOfTimeError(f"the job's time is nearly up: {self.number} shards done")

    def fetch(self) -> None:
        """Store blocks of text, until a sample says that they hold enough tokens."""

        def step() -> tuple[Cursor, int, bool]:
            part, path = self._next_part(), self._path("text", self.number)
            known = part or _read_if_whole(path, ESTIMATE, whole=False)
            if known:
                self._reading = None
                return known["cursor"], known["train_tokens"], known["last"]
            block, tokens = self._next_block(), 0
            sample = block.train[::FETCH_SAMPLE]
            if sample:
                rate = sum(map(len, _encoded(sample, encoder))) / sum(map(len, sample))
                tokens = int(rate * sum(map(len, block.train)))
            with new_entry(path) as folder:
                (folder / BLOCK).write_text(json.dumps(block._asdict()))
                ends = {"cursor": block.cursor, "last": block.last}
                write_json(
                    folder / ESTIMATE, ends | {"train_tokens": tokens, "before": self.tokens}
                )
            return block.cursor, tokens, block.last

        try:
            encoder = self._encoder()
            self._go_through("tokens fetched", step, FETCH_MARGIN * self.wanted)
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)

    def _write(self, block: Block, encoder: Encoder, path: Path) -> int:
        """Store a block's tokens, with one EOS after each document, and count those that train."""
        dtype = token_type(encoder.vocab_size)
        counts, first = {}, opening(encoder.tokenizer) if self.job.recipe.opens_documents else []
        # Where the EOS of the last document is that token already, it stands once.
        first = [token for token in first if token != encoder.eos]
        with new_entry(path) as folder:
            for name, texts in (("train", block.train), ("validation", block.validation)):
                with (folder / f"{name}.bin").open("wb") as file:
                    for tokens in _encoded(texts, encoder):
                        file.write(np.array([*first, *tokens, encoder.eos], dtype).tobytes())
                    counts[f"{name}_tokens"] = file.tell() // dtype.itemsize
            ends = {"cursor": block.cursor, "last": block.last, "vocab_size": encoder.vocab_size}
            seal_shard(self.job, folder, **counts, **ends)
        return counts["train_tokens"]

    def tokenize_part(self, part: int, parts: int) -> None:
        """Tokenize this job's share of the stored blocks that the sweep is expected to need."""
        stored = sorted(int(path.name.removeprefix("text-")) for path in self.data.glob("text-*"))
        numbers = [number for number in stored if number % parts == part and number >= self.number]
        encoder = functools.cache(self._encoder)
        progress = Progress("shards", len(numbers))
        for done, number in enumerate(numbers, 1):
            text, path = self._path("text", number), self._path("part", number)
            estimate = _read_if_whole(text, ESTIMATE, whole=False)
            if estimate and estimate["before"] >= self.wanted:
                return
            block = None if path.is_dir() else _read_if_whole(text, BLOCK)
            if block:
                self._write(Block(**block), encoder(), path)
            del block
            remove_entry(text)
            progress.report(done)
            if time_is_up() and done < len(numbers):
                raise OutOfTimeError(f"the job's time is nearly up: {done} shards done")

    def tokenize(self) -> None:
        """Add shards in order until there are enough tokens, reusing any finished parts."""

        def step() -> tuple[Cursor, int, bool]:
            part, shard = self._next_part(), shard_path(self.data, self.number)
            if part and not shard.exists():
                self._path("part", self.number).rename(shard)
                ends = part["cursor"], part["train_tokens"], part["last"]
            else:
                block = self._next_block()
                ends = block.cursor, self._write(block, encoder, shard), block.last
            remove_entry(self._path("text", self.number))
            return ends

        try:
            encoder = self._encoder()
            self._go_through("tokens", step, self.wanted)
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)
        # What was fetched from the Hub waits for a longer horizon. Files can be read again.
        for path in self.data.glob("text-*") if self.job.files else ():
            remove_entry(path)
