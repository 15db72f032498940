"""A block is the text of one shard, in its final order."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

BLOCK_BYTES = 16 * 2**20


class Block(NamedTuple):
    """No validation document comes after a training one, in this block or a later one."""

    validation: list[str]
    train: list[str]
    # Where the next block starts, as JSON.
    cursor: dict[str, Any]
    last: bool


def first_training_text(blocks: Iterable[Block], size: int) -> Iterator[str]:
    """Whole documents, until they come to `size` bytes."""
    for block in blocks:
        for text in block.train:
            yield text
            if (size := size - len(text.encode())) <= 0:
                return
