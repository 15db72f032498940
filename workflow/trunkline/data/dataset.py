"""A dataset that is streamed through `datasets`, as far as a sweep needs it.

The library's own shuffle can change between its versions, and cannot resume. So it only reads the
files. We take them in a fixed permutation, several at a time, and sort each block by content key.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.base.conditions import Condition
from trunkline.base.errors import InputError, TrunklineError, first_line, optional
from trunkline.data.blocks import BLOCK_BYTES, Block, Cursor
from trunkline.data.documents import PARQUET_ROWS, check_unchanged, columns_of, meets, text_of
from trunkline.data.order import content_key, permutation
from trunkline.inputs.hub import hub_failure
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import Dataset, Rows

FILES_AT_ONCE = 8
FILE_ORDER_SEED = 42
READ_BYTES = 2**20
MOST_LISTED = 30
TRAINING_START = {"wave": 0, "rows": 0}


def _subset_error(datasets: Any, job: DataJob, corpus: Dataset | Rows) -> InputError | None:
    """Make the error for a missing or unknown `subset`, if that is why loading failed."""
    name, revision = str(job.folder or corpus.hub), None if job.folder else corpus.revision
    subsets = []
    with suppress(Exception):  # Then the error that led here says more.
        subsets = datasets.get_dataset_config_names(name, revision=revision)
    if corpus.subset in subsets or len(subsets) < (1 if corpus.subset else 2):
        return None
    listed = ", ".join(subsets[:MOST_LISTED]) + (", ..." if len(subsets) > MOST_LISTED else "")
    cause = f'has no subset "{corpus.subset}"' if corpus.subset else 'needs a "subset"'
    return InputError(f"{job.place}: {name} {cause}. It has: {listed}.")


def _builder(job: DataJob, corpus: Dataset | Rows) -> Any:
    datasets = optional("datasets", "data", job.place)
    datasets.disable_progress_bars()
    name, revision = str(job.folder or corpus.hub), None if job.folder else corpus.revision
    try:
        return datasets.load_dataset_builder(name, corpus.subset, revision=revision)
    except ValueError as error:
        raise _subset_error(datasets, job, corpus) or error from None


@contextmanager
def opened(job: DataJob, corpus: Dataset | Rows) -> Iterator[Any]:
    """Yield a dataset's builder, and name the dataset in any error from reading it."""
    name = str(job.folder or corpus.hub)
    try:
        yield _builder(job, corpus)
    except TrunklineError:
        raise
    except Exception as error:  # The library and its network client share no class of errors.
        if job.folder or isinstance(error, ValueError | FileNotFoundError):
            raise InputError(f"{job.place}: cannot read {name}: {first_line(error)}") from None
        raise hub_failure(error, f"read {name}", job.place) from None


def _parquet_rows(url: str, fields: list[str]) -> Iterator[dict[str, Any]]:
    """Stream some columns of a parquet file, and read it only as far as it is used.

    `datasets` reads far ahead and keeps all of that (apache/arrow#39808).
    """
    from fsspec.core import url_to_fs
    from pyarrow import parquet

    system, path = url_to_fs(url)
    with system.open(path, "rb", block_size=READ_BYTES) as source:
        file = parquet.ParquetFile(source, buffer_size=READ_BYTES, pre_buffer=False)
        wanted = columns_of(fields, file.schema_arrow.names)
        # Without a field, a whole row lets the error say what there is.
        columns = wanted if set(wanted) <= set(file.schema_arrow.names) else None
        for batch in file.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def _files(builder: Any, split: str, fields: list[str]) -> list[Iterable[dict[str, Any]]]:
    """Make a lazy iterator over the rows of each of a split's files."""
    config = builder.config
    if builder.name == "parquet" and split in config.data_files and not config.filters:
        return [_parquet_rows(url, fields) for url in config.data_files[split]]
    stream = builder.as_streaming_dataset(split)

    def rows(number: int) -> Iterator[dict[str, Any]]:
        yield from stream.shard(stream.num_shards, number)

    return [rows(number) for number in range(stream.num_shards)]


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
        """Read a split from `skip` rows into `first_wave`.

        A wave is a group of `FILES_AT_ONCE` files, whose rows are interleaved.
        """
        place = f"{self.job.place}: {self.name}"
        conditions = list(map(Condition.of, self.corpus.where))
        with opened(self.job, self.corpus) as builder:
            files = _files(builder, split, [self.corpus.text_field, *(c.name for c in conditions)])
            order = permutation(len(files), FILE_ORDER_SEED).tolist()
            for wave in range(first_wave, math.ceil(len(order) / FILES_AT_ONCE)):
                chosen = order[wave * FILES_AT_ONCE : (wave + 1) * FILES_AT_ONCE]
                turns = itertools.zip_longest(*(files[number] for number in chosen))
                rows = (row for turn in turns for row in turn if row is not None)
                for count, row in enumerate(itertools.islice(rows, skip, None), skip + 1):
                    if not meets(row, conditions, place):
                        continue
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
        """Read the training split, and skip every copy of a validation document."""
        keys = self._held_out_keys
        if not len(keys):
            raise InputError(f"{self.job.place}: {self.name} has no text to validate on")
        for document in self._documents(self.corpus.split, cursor["wave"], cursor["rows"]):
            key = np.uint64(content_key(document.text))
            nearest = min(int(keys.searchsorted(key)), len(keys) - 1)
            if keys[nearest] != key:
                yield document

    def _cut(self, documents: Iterator[Document]) -> Iterator[tuple[list[str], Cursor, bool]]:
        """Cut documents into blocks, each with where it ends and whether it is the last."""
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
