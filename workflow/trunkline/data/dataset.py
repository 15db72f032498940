"""A dataset that is streamed through `datasets`, as far as a sweep needs it.

The library's own shuffle can change between its versions, and cannot resume. So it only reads the
files. We take them in a fixed permutation, several at a time, and sort each block by content key.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import InfrastructureError, InputError, TrunklineError, first_line
from trunkline.base.extras import optional
from trunkline.data.blocks import BLOCK_BYTES, Block
from trunkline.data.documents import check_unchanged, text_of
from trunkline.data.order import content_key, permutation
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import Dataset, Rows

FILES_AT_ONCE = 8
FILE_ORDER_SEED = 42


@contextmanager
def opened(job: DataJob, corpus: Dataset | Rows, split: str) -> Iterator[Any]:
    """A split as a stream, whose errors name the dataset."""
    datasets = optional("datasets", "data", job.place)
    datasets.disable_progress_bars()
    name, revision = str(job.folder or corpus.hub), None if job.folder else corpus.revision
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


class Streamed:
    def __init__(self, job: DataJob, corpus: Dataset) -> None:
        self.job, self.corpus = job, corpus
        self.name = str(job.folder or corpus.hub)
        self._held_out: NDArray[np.uint64] | None = None

    def _texts(self, split: str, wave: int = 0, skip: int = 0) -> Iterator[tuple[str, int, int]]:
        """Each document, with the wave of files and the count of its rows to go on from."""
        place = f"{self.job.place}: {self.name}"
        with opened(self.job, self.corpus, split) as stream:
            order = permutation(stream.num_shards, FILE_ORDER_SEED).tolist()
            for number in range(wave, -(-len(order) // FILES_AT_ONCE)):
                chosen = order[number * FILES_AT_ONCE :][:FILES_AT_ONCE]
                turns = itertools.zip_longest(*(stream.shard(len(order), i) for i in chosen))
                rows = (row for turn in turns for row in turn if row is not None)
                for count, row in enumerate(itertools.islice(rows, skip, None), skip + 1):
                    if (text := text_of(row, self.corpus.text_field, place)).strip():
                        yield text, number, count
                skip = 0

    def _validation(self) -> Iterator[str]:
        texts = (text for text, _, _ in self._texts(self.corpus.validation_split))
        return itertools.islice(texts, self.corpus.validation_documents)

    def _training(self, wave: int, skip: int) -> Iterator[tuple[str, int, int]]:
        """Without any document that validates, wherever in the dataset its copy stands."""
        if self._held_out is None:
            self._held_out = np.unique(np.fromiter(map(content_key, self._validation()), np.uint64))
        keys = self._held_out
        if not len(keys):
            raise InputError(f"{self.job.place}: {self.name} has no text to validate on")
        for found in self._texts(self.corpus.split, wave, skip):
            key = np.uint64(content_key(found[0]))
            if keys[min(int(keys.searchsorted(key)), len(keys) - 1)] != key:
                yield found

    def _cut(self, texts: Iterator[tuple[Any, ...]]) -> Iterator[tuple[list[str], Any, bool]]:
        """Blocks of text, each with where it ends and whether it is the last."""
        block, size, end = [], 0, (0, 0)
        for text, *end in texts:  # type: ignore[assignment]
            block.append(text)
            if (size := size + len(text.encode())) >= BLOCK_BYTES:
                check_unchanged(self.job.files)
                yield sorted(block, key=content_key), end, False
                block, size = [], 0
        check_unchanged(self.job.files)
        yield sorted(block, key=content_key), end, True

    def blocks(self, cursor: dict[str, Any] | None) -> Iterator[Block]:
        cursor = cursor or {"validated": 0}
        if "validated" in cursor:
            counted = ((text, count) for count, text in enumerate(self._validation(), 1))
            for texts, end, last in self._cut(itertools.islice(counted, cursor["validated"], None)):
                cursor = {"wave": 0, "rows": 0} if last else {"validated": end[0]}
                yield Block(texts, [], cursor, False)
        fresh = cursor == {"wave": 0, "rows": 0}
        for texts, end, last in self._cut(self._training(cursor["wave"], cursor["rows"])):
            if fresh and not texts:
                raise InputError(
                    f"{self.job.place}: the corpus is too small: every document of {self.name} is "
                    'held out for validation. Lower "validation_documents".'
                )
            fresh = False
            yield Block([], texts, {"wave": end[0], "rows": end[1]}, last)
