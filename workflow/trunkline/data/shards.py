"""Tokenizing a sweep's text, one shard at a time, from wherever the last job stopped."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import OutOfTimeError
from trunkline.base.progress import Progress
from trunkline.data.blocks import Block, first_training_text
from trunkline.data.dataset import Streamed
from trunkline.data.shuffle import Shuffled
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import Corpus, Dataset
from trunkline.store.entries import (
    SCRATCH,
    DamagedEntryError,
    new_entry,
    read_json,
    remove_entry,
    write_json,
)
from trunkline.store.prepared import prepared_meta, shard_path
from trunkline.store.store import Store

ENCODE_CHARACTERS = 2**20
# Fetching tokenizes one document in so many to judge how far it has come, and then goes further.
FETCH_SAMPLE, FETCH_MARGIN = 50, 1.1


def seal_shard(job: DataJob, folder: Path, **meta: Any) -> None:
    """Write a shard's `meta.json`. `meta` has the other keys of `ShardMeta`."""
    sizes = {file.name: file.stat().st_size for file in sorted(folder.glob("*.bin"))}
    write_json(folder / "meta.json", {"recipe": job.recipe.plain(), "bytes": sizes, **meta})


def _encoded(texts: list[str], encoder: Encoder) -> Iterator[list[int]]:
    """Each text's tokens. Texts go in bundles, which the tokenizer spreads over the cores."""
    first = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= ENCODE_CHARACTERS or end == len(texts):
            yield from encoder.encode(texts[first:end])
            first, size = end, 0


def text_source(job: DataJob, spill: Path) -> Shuffled | Streamed:
    """The blocks of a job's corpus. Local files are sorted in the folder `spill`."""
    corpus = job.recipe.corpus
    if isinstance(corpus, Dataset):
        return Streamed(job, corpus)
    assert isinstance(corpus, Corpus)
    return Shuffled(job, corpus, spill)


def corpus_encoder(job: DataJob, source: Streamed | Shuffled) -> Encoder:
    """The tokenizer of a sweep's corpus, which learns from its text if it has to be made."""
    return ensure_tokenizer(job, lambda size: first_training_text(source.blocks(None), size))


class Sharding:
    """Adds shards until the sweep has enough tokens. The caller holds the data's lock."""

    def __init__(self, job: DataJob) -> None:
        assert job.demand
        self.job = job
        self.wanted = job.demand.prepare
        self.store = Store(job.store)
        self.data = self.store.data_path(job.recipe.identity)
        self.spill = self.data / f"{SCRATCH}spill"
        self.source = text_source(job, self.spill)
        meta = prepared_meta(self.store, job.recipe.identity)
        # The next shard's number, the training tokens before it, and where its text starts.
        self.number = len(meta["shards"]) if meta else 0
        self.tokens = meta["train_tokens"] if meta else 0
        self.cursor = meta["shards"][-1]["cursor"] if meta else None

    def _encoder(self) -> Encoder:
        teacher = self.job.teacher
        source = text_source(teacher, self.spill) if teacher else self.source
        return corpus_encoder(teacher or self.job, source)

    def _fetched_path(self, number: int) -> Path:
        return self.data / f"text-{number:06d}"

    def _blocks(self) -> Iterator[Block]:
        """The blocks from the next shard's on: those that were fetched, and then the source's."""
        cursor = self.cursor
        while self._fetched_path(self.number).is_dir():
            path = self._fetched_path(self.number)
            try:
                block = Block(**read_json(path, "block.json"))
            except DamagedEntryError:
                remove_entry(path)
                break
            yield block
            cursor = block.cursor
        yield from self.source.blocks(cursor)

    def fetch(self) -> None:
        """Store blocks of text, until a sample says that they hold enough tokens."""
        try:
            encoder = self._encoder()
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)
        progress = Progress("tokens fetched", self.wanted, self.tokens)
        for block in self._blocks():
            path = self._fetched_path(self.number)
            if not path.is_dir():
                with new_entry(path) as folder:
                    (folder / "block.json").write_text(json.dumps(block._asdict()))
            sample = block.train[::FETCH_SAMPLE]
            if sample:
                rate = sum(map(len, _encoded(sample, encoder))) / sum(map(len, sample))
                self.tokens += int(rate * sum(map(len, block.train)) / FETCH_MARGIN)
            self.number += 1
            progress.report(min(self.tokens, self.wanted))
            if block.last or self.tokens >= self.wanted:
                return

    def _write(self, block: Block, encoder: Encoder) -> None:
        """Store a block as the next shard, with one EOS after each document."""
        dtype = token_type(encoder.vocab_size)
        counts = {}
        with new_entry(shard_path(self.data, self.number)) as folder:
            for name, texts in (("train", block.train), ("validation", block.validation)):
                with (folder / f"{name}.bin").open("wb") as file:
                    for tokens in _encoded(texts, encoder):
                        file.write(np.array([*tokens, encoder.eos], dtype).tobytes())
                    counts[f"{name}_tokens"] = file.tell() // dtype.itemsize
            ends = {"cursor": block.cursor, "last": block.last, "vocab_size": encoder.vocab_size}
            seal_shard(self.job, folder, **counts, **ends)
        remove_entry(self._fetched_path(self.number))
        self.number += 1
        self.tokens += counts["train_tokens"]

    def tokenize(self) -> None:
        progress = Progress("tokens", self.wanted, self.tokens)
        try:
            encoder = self._encoder()
            self.job.check({"vocab_size": encoder.vocab_size, "complete": False})
            for block in self._blocks():
                self._write(block, encoder)
                progress.report(min(self.tokens, self.wanted))
                if block.last or self.tokens >= self.wanted:
                    return
                # Before the next is read, so that there is one block in memory and not two.
                del block
                if time_is_up():
                    raise OutOfTimeError(f"the job's time is nearly up: {self.number} shards done")
        finally:
            shutil.rmtree(self.spill, ignore_errors=True)
