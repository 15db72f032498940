"""A dataset that is streamed through `datasets`, as far as a sweep needs it.

The library's own shuffle can change between its versions, and cannot resume. So it only reads the
files. We take them in a fixed permutation, several at a time, and sort each block by content key.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import InfrastructureError, InputError, TrunklineError, first_line
from trunkline.base.extras import optional
from trunkline.data.blocks import BLOCK_BYTES, Block, Cursor
from trunkline.data.documents import check_unchanged, text_of
from trunkline.data.order import content_key, permutation
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import Dataset, Rows

FILES_AT_ONCE = 8
FILE_ORDER_SEED = 42
TRAINING_START = {"wave": 0, "rows": 0}


@contextmanager
def opened(job: DataJob, corpus: Dataset | Rows, split: str) -> Iterator[Any]:
    """A split as a stream, whose errors name the dataset."""
    datasets = optional("datasets", "data", job.place)
    datasets.disable_progress_bars()
    name = str(job.folder or corpus.hub)
    revision = None if job.folder else corpus.revision
    try:
        yield datasets.load_dataset(
            name, corpus.subset, split=split, revision=revision, streaming=True
        )
    except TrunklineError:
        raise
    except Exception as error:  # The library and its network client share no class of errors.
        given = job.folder or isinstance(error, ValueError | FileNotFoundError)
        kind = InputError if given else InfrastructureError
        raise kind(f"{job.place}: cannot read {name}: {first_line(error)}") from None


class Document(NamedTuple):
    text: str
    # Where reading goes on after it.
    cursor: Cursor


class Streamed:
    """The blocks of a dataset: first those that validate, and then those that train."""

    def __init__(self, job: DataJob, corpus: Dataset) -> None:
        self.job, self.corpus = job, corpus
        self.name = str(job.folder or corpus.hub)

    def _documents(self, split: str, first_wave: int = 0, skip: int = 0) -> Iterator[Document]:
        """A split from so many rows into a wave, which is the files that are read at one time."""
        place = f"{self.job.place}: {self.name}"
        with opened(self.job, self.corpus, split) as stream:
            order = permutation(stream.num_shards, FILE_ORDER_SEED).tolist()
            for wave in range(first_wave, math.ceil(len(order) / FILES_AT_ONCE)):
                chosen = order[wave * FILES_AT_ONCE : (wave + 1) * FILES_AT_ONCE]
                turns = itertools.zip_longest(*(stream.shard(len(order), i) for i in chosen))
                rows = (row for turn in turns for row in turn if row is not None)
                for count, row in enumerate(itertools.islice(rows, skip, None), skip + 1):
                    text = text_of(row, self.corpus.text_field, place)
                    if text.strip():
                        yield Document(text, {"wave": wave, "rows": count})
                skip = 0

    def _validation(self) -> Iterator[Document]:
        documents = self._documents(self.corpus.validation_split)
        held_out = itertools.islice(documents, self.corpus.validation_documents)
        for count, document in enumerate(held_out, 1):
            yield Document(document.text, {"validated": count})

    @functools.cached_property
    def _held_out_keys(self) -> NDArray[np.uint64]:
        keys = (content_key(document.text) for document in self._validation())
        return np.unique(np.fromiter(keys, np.uint64))

    def _training(self, cursor: Cursor) -> Iterator[Document]:
        """The training split without any document that validates, wherever its copy stands."""
        keys = self._held_out_keys
        if not len(keys):
            raise InputError(f"{self.job.place}: {self.name} has no text to validate on")
        for document in self._documents(self.corpus.split, cursor["wave"], cursor["rows"]):
            key = np.uint64(content_key(document.text))
            nearest = min(int(keys.searchsorted(key)), len(keys) - 1)
            if keys[nearest] != key:
                yield document

    def _cut(self, documents: Iterator[Document]) -> Iterator[tuple[list[str], Cursor, bool]]:
        """Blocks of text, each with where it ends and whether it is the last."""
        texts: list[str] = []
        size, end = 0, TRAINING_START
        for text, end in documents:
            texts.append(text)
            size += len(text.encode())
            if size >= BLOCK_BYTES:
                check_unchanged(self.job.files)
                yield sorted(texts, key=content_key), end, False
                texts, size = [], 0
        check_unchanged(self.job.files)
        yield sorted(texts, key=content_key), end, True

    def blocks(self, cursor: Cursor | None) -> Iterator[Block]:
        cursor = cursor or {"validated": 0}
        if "validated" in cursor:
            remaining = itertools.islice(self._validation(), cursor["validated"], None)
            for texts, end, last in self._cut(remaining):
                cursor = TRAINING_START if last else end
                yield Block(texts, [], cursor, False)
        fresh = cursor == TRAINING_START
        for texts, end, last in self._cut(self._training(cursor)):
            if fresh and not texts:
                raise InputError(
                    f"{self.job.place}: the corpus is too small: every document of {self.name} is "
                    'held out for validation. Lower "validation_documents".'
                )
            fresh = False
            yield Block([], texts, end, last)
