"""Shuffling local documents in constant memory, by sorting them on a hash of their text.

A pass reads all files, and spills the documents whose keys (hashes) are wanted into buckets on
disk, each small enough to sort. The order does not depend on the buckets, nor on how many passes
there are. The first documents, up to a share of the bytes, validate. Copies of a document share a
key, so they always fall on the same side.

Several readers run as `python -m trunkline.data.shuffle FOLDER NUMBER`.
"""

import itertools
import json
import math
import os
import shutil
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trunkline.base.errors import InputError
from trunkline.base.processes import Child, child_process, module_command, supervise
from trunkline.base.progress import Progress, say
from trunkline.data.blocks import BLOCK_BYTES, Block, Cursor
from trunkline.data.documents import check_unchanged, documents
from trunkline.data.order import content_key
from trunkline.spec.data_jobs import BYTES_PER_TOKEN, DataJob
from trunkline.spec.jobs import read_job, write_job
from trunkline.spec.recipes import Corpus

KEYS = 2**64
RECORD = struct.Struct("<QQ")
BUFFER_BYTES = 8 * 2**20
MOST_BUCKETS = 4096
# A pass spills this many times the text that it expects to need, since another costs a whole read.
MARGIN = 2


class Pass(NamedTuple):
    """Which keys one pass spills, and among how many readers the files are divided."""

    first: int
    # How many keys a bucket spans.
    width: int
    buckets: int
    readers: int


def _spill(job: DataJob, folder: Path, reader: int, order: Pass) -> None:
    """Append the wanted documents of one reader's files to their buckets, and count its bytes."""
    corpus = job.recipe.corpus
    assert isinstance(corpus, Corpus)
    files = sorted(job.files, key=lambda file: -file.size)[reader :: order.readers]
    waiting: dict[int, bytearray] = defaultdict(bytearray)
    held = total = 0

    def flush() -> None:
        while waiting:
            bucket, records = waiting.popitem()
            with (folder / f"{bucket}.{reader}").open("ab") as file:
                file.write(records)

    progress = Progress("files", len(files))
    for done, source in enumerate(files):
        for text in documents([source], corpus.text_field, corpus.where):
            key, encoded = content_key(text), text.encode()
            total += len(encoded)
            bucket = (key - order.first) // order.width
            if 0 <= bucket < order.buckets:
                waiting[bucket] += RECORD.pack(key, len(encoded)) + encoded
                held += len(encoded)
                if held > BUFFER_BYTES:
                    held = 0
                    flush()
            if not reader and progress.due(done):
                progress.report(done, f"{total / 1e6:,.0f} MB read")
    flush()
    (folder / f"total.{reader}").write_text(str(total))


def _spilled_records(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the key and the text of each document in a bucket's file."""
    with path.open("rb") as file:
        while file.peek(1):
            key, size = RECORD.unpack(file.read(RECORD.size))
            yield key, file.read(size)


class Shuffled:
    """The blocks of local files. A block is one bucket."""

    def __init__(self, job: DataJob, corpus: Corpus, folder: Path) -> None:
        self.job, self.corpus, self.folder = job, corpus, folder
        size = sum(file.text_bytes for file in job.files)
        self.width = -(-KEYS // math.ceil(size / BLOCK_BYTES))
        self.wanted = corpus.validation_fraction * size
        if job.demand:
            self.wanted += MARGIN * BYTES_PER_TOKEN * job.demand.prepare
        self.spilled, self.total = range(0), 0

    def _read_pass(self, first: int) -> None:
        check_unchanged(self.job.files)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        buckets = min(MOST_BUCKETS, math.ceil(self.wanted / BLOCK_BYTES) + 1)
        cores = int(os.environ.get("RAYON_NUM_THREADS") or os.cpu_count() or 1)
        readers = max(1, min(cores, len(self.job.files), KEYS // self.width))
        order = Pass(first, self.width, buckets, readers)
        say(f"reading {len(self.job.files):,} file(s) in {readers} process(es)")
        if readers == 1:
            _spill(self.job, self.folder, 0, order)
        else:
            write_job(self.folder / "job.json", self.job)
            (self.folder / "order.json").write_text(json.dumps(order._asdict()))
            children: dict[str, Child] = {
                f"reader {number}": (module_command(__name__, self.folder, number), {})
                for number in range(readers)
            }
            supervise(children, self.folder, self.job.place)
        check_unchanged(self.job.files)
        self.total = sum(int(path.read_text()) for path in self.folder.glob("total.*"))
        if not self.total:
            cause = 'no row meets "where"' if self.corpus.where else "its files hold no text"
            raise InputError(f"{self.job.place}: the corpus is empty: {cause}")
        self.spilled = range(first, first + buckets * self.width, self.width)

    def _bucket(self, first: int) -> list[tuple[int, bytes]]:
        if first not in self.spilled:
            self._read_pass(first)
        records: list[tuple[int, bytes]] = []
        for path in self.folder.glob(f"{self.spilled.index(first)}.*"):
            records += _spilled_records(path)
        return sorted(records)

    def _block(self, first: int, passed: int) -> Block:
        """Make the block that starts at the key `first`, after `passed` bytes of text."""
        validation: list[str] = []
        train: list[str] = []
        for _, copies in itertools.groupby(self._bucket(first), key=lambda record: record[0]):
            side = validation if passed < self.corpus.validation_fraction * self.total else train
            for _, encoded in copies:
                side.append(encoded.decode())
                passed += len(encoded)
        if validation and not train and passed == self.total:
            raise InputError(
                f"{self.job.place}: the corpus is too small: holding out validation text leaves "
                f"none of its {len(validation)} document(s) to train on. Add text, or use shorter "
                "documents."
            )
        cursor = {"key": first + self.width, "passed": passed}
        return Block(validation, train, cursor, passed == self.total)

    def blocks(self, cursor: Cursor | None) -> Iterator[Block]:
        cursor = cursor or {"key": 0, "passed": 0}
        last = False
        while not last:
            block = self._block(cursor["key"], cursor["passed"])
            yield block
            cursor, last = block.cursor, block.last
            # Before the next is read, so that there is one block in memory and not two.
            del block


def main(folder: Path, reader: int) -> None:
    with child_process(folder):
        job = read_job(folder / "job.json")
        assert isinstance(job, DataJob)
        order = Pass(**json.loads((folder / "order.json").read_text()))
        _spill(job, folder, reader, order)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
