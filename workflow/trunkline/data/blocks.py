"""A block is the text of one shard, in its final order.

Local files (`shuffle.py`) and streamed datasets (`dataset.py`) both yield blocks, which `shards.py`
tokenizes. Each block has a cursor, from which its source can go on in a later job.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

BLOCK_BYTES = 16 * 2**20
# A place in a source, under keys that the source chooses. It is stored as JSON.
Cursor = dict[str, int]


class Block(NamedTuple):
    """One shard's documents. Over all blocks, those that validate come before those that train."""

    validation: list[str]
    train: list[str]
    # Where the next block starts.
    cursor: Cursor
    last: bool


def up_to_bytes(texts: Iterable[str], size: int) -> Iterator[str]:
    """Yield the first texts, each whole, until they come to `size` bytes."""
    for text in texts:
        yield text
        size -= len(text.encode())
        if size <= 0:
            return


def first_training_text(blocks: Iterable[Block], size: int) -> Iterator[str]:
    """Yield the first training documents of these blocks, up to about `size` bytes."""
    return up_to_bytes((text for block in blocks for text in block.train), size)
