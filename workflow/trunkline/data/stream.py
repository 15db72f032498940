"""Token streams for pretraining: how they are written, and the order in which they are read."""

import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trunkline.data.documents import documents
from trunkline.data.order import permutation
from trunkline.data.split import Split
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.errors import InputError
from trunkline.plan.jobs import DataJob
from trunkline.progress import Progress
from trunkline.store.entries import read_json

GROUP_SAMPLES = 65_536
ENCODE_CHARACTERS = 2**20


def token_type(vocab_size: int) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2") if vocab_size <= 2**16 else np.dtype("<u4")


def _bundles(texts: Iterable[str]) -> Iterator[list[str]]:
    bundle, size = [], 0
    for text in texts:
        bundle.append(text)
        if (size := size + len(text)) >= ENCODE_CHARACTERS:
            yield bundle
            bundle, size = [], 0
    if bundle:
        yield bundle


def write_stream(job: DataJob, folder: Path) -> dict[str, int]:
    """Write `train.bin` and `validation.bin`: shuffled documents, each followed by one EOS."""
    corpus = job.recipe.corpus

    def texts() -> Iterator[str]:
        return documents(job.files, corpus.text_field)

    def sample(size: int) -> Iterator[str]:
        chosen = split.sample(size)
        return (text for number, text in enumerate(texts()) if number in chosen)

    split = Split(texts(), corpus.validation_fraction)
    if not split.bytes:
        raise InputError(f"{job.place}: the corpus is empty: its files hold no text")
    if not len(split.train):
        raise InputError(
            f"{job.place}: the corpus is too small: holding out validation text leaves none of "
            f"its {len(split.order)} document(s) to train on. Add text, or use shorter documents."
        )
    encoder = ensure_tokenizer(job, sample)
    return {"vocab_size": encoder.vocab_size, **_write_splits(texts(), split, encoder, folder)}


def _write_splits(
    texts: Iterable[str], split: Split, encoder: Encoder, folder: Path
) -> dict[str, int]:
    dtype = token_type(encoder.vocab_size)
    progress = Progress("documents", len(split.order))
    ends = array("q", [0])
    counts = {}
    # Tokens wait on disk, in the files' order, until they are copied out in the shuffled one.
    with tempfile.TemporaryFile(dir=folder) as unshuffled:
        for bundle in _bundles(texts):
            for tokens in encoder.encode(bundle):
                size = unshuffled.write(np.array([*tokens, encoder.eos], dtype).tobytes())
                ends.append(ends[-1] + size)
            progress.report(len(ends) - 1)
        for name, numbers in (("train", split.train), ("validation", split.validation)):
            with (folder / f"{name}.bin").open("wb") as file:
                for number in numbers:
                    unshuffled.seek(ends[number])
                    file.write(unshuffled.read(ends[number + 1] - ends[number]))
                counts[f"{name}_tokens"] = file.tell() // dtype.itemsize
    return counts


def map_tokens(folder: Path, name: str) -> NDArray[np.unsignedinteger]:
    dtype = token_type(read_json(folder, "meta.json")["vocab_size"])
    return np.memmap(folder / f"{name}.bin", dtype=dtype, mode="r")


class Samples:
    """Windows of a stream, in an order that depends on the seed and never on the budget.

    The stream is cut into fixed groups of samples. Groups are read in turn, each in its own
    permutation, so a reader's whole state is the number of samples that it has had.
    """

    def __init__(self, tokens: NDArray[np.unsignedinteger], context: int, seed: int) -> None:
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
        """[rows, context + 1]: the inputs, and one token more for the last target."""
        starts = np.array([self._sample_at(position + row) for row in range(rows)]) * self.context
        return self.tokens[starts[:, None] + np.arange(self.context + 1)].astype(np.int64)


def windows(
    tokens: NDArray[np.unsignedinteger], context: int, rows: int
) -> Iterator[NDArray[np.int64]]:
    """A whole stream in order. Each token but the first is a target exactly once."""
    whole = (len(tokens) - 1) // context
    for first in range(0, whole, rows):
        starts = np.arange(first, min(first + rows, whole)) * context
        yield tokens[starts[:, None] + np.arange(context + 1)].astype(np.int64)
    if len(rest := tokens[whole * context :]) > 1:
        yield rest[None].astype(np.int64)
