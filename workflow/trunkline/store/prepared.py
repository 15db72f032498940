"""Finding and checking prepared data in the store.

Data is a sequence of numbered shards, each an entry with its counts in `meta.json`. A longer
horizon only adds shards. The data counts as prepared up to the first shard that is missing or
damaged.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from trunkline.base.errors import InfrastructureError
from trunkline.store.entries import (
    DamagedEntryError,
    check_entry,
    check_entry_if_touched,
    read_json,
)
from trunkline.store.store import Store


class ShardMeta(TypedDict):
    """A shard's `meta.json`."""

    recipe: dict[str, Any]
    # The size of each of its files.
    bytes: dict[str, int]
    vocab_size: int
    last: bool
    train_tokens: int
    validation_tokens: NotRequired[int]
    # For a sweep's text: where the next shard starts.
    cursor: NotRequired[dict[str, int]]
    # The number of conversations, problems or an evaluation's items.
    rows: NotRequired[int]
    # Of conversations and problems: the version of their reader, unless that was the first.
    reading: NotRequired[int]
    # The conversations that were marked as bad, and those that validate and are trained on too.
    left_out: NotRequired[int]
    also_trained: NotRequired[int]


class PreparedMeta(TypedDict):
    """How much of a corpus has been prepared."""

    train_tokens: int
    validation_tokens: int
    complete: bool
    vocab_size: int
    shards: list[ShardMeta]


def shard_path(data: Path, number: int) -> Path:
    return data / f"{number:06d}"


def _whole_shards(data: Path) -> Iterator[ShardMeta]:
    for number in itertools.count():
        path = shard_path(data, number)
        try:
            meta = read_json(path, "meta.json")
            if any((path / name).stat().st_size != size for name, size in meta["bytes"].items()):
                return
            check_entry_if_touched(path)
        except (DamagedEntryError, FileNotFoundError):
            return
        yield meta


def prepared_meta(store: Store, identity: str) -> PreparedMeta | None:
    """Add up the counts of the shards before the first missing or damaged one, if any.

    With `max_tokens`, the corpus ends one token after so many, wherever in a shard that is.
    """
    shards = list(_whole_shards(store.data_path(identity)))
    if not shards:
        return None
    tokens, most = (
        sum(shard["train_tokens"] for shard in shards),
        shards[0]["recipe"].get("max_tokens", 0),
    )
    is_cut = bool(most) and tokens > most
    return PreparedMeta(
        train_tokens=most + 1 if is_cut else tokens,
        validation_tokens=sum(shard.get("validation_tokens", 0) for shard in shards),
        complete=is_cut or shards[-1]["last"],
        vocab_size=shards[0]["vocab_size"],
        shards=shards,
    )


def check_untouched(data: Path, meta: PreparedMeta) -> None:
    """Raise if a shard that a job reads has been written to."""
    for number in range(len(meta["shards"])):
        check_entry_if_touched(shard_path(data, number))


def damaged_shards(data: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(data.glob("[0-9]" * 6)):
        try:
            check_entry(path)
        except DamagedEntryError as error:
            yield path, str(error)


def require_prepared(store: Store, identity: str, tokens: int = 0) -> tuple[Path, PreparedMeta]:
    """Return the data's folder and counts. Raise unless it has `tokens` or is complete."""
    path = store.data_path(identity)
    meta = prepared_meta(store, identity)
    if meta is None or (meta["train_tokens"] < tokens and not meta["complete"]):
        raise InfrastructureError(
            f"{path}: the prepared data is gone or damaged. Start the workflow again."
        )
    return path, meta
