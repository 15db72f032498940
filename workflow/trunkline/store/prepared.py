"""Prepared data is a row of shards, each an entry. A longer horizon only adds to the row."""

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
    # Of a sweep's text: where the next shard starts.
    cursor: NotRequired[dict[str, int]]
    # Of conversations, problems and an evaluation's items.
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
    """The counts of the shards up to the first that is missing or damaged, if there are any."""
    shards = list(_whole_shards(store.data_path(identity)))
    if not shards:
        return None
    return PreparedMeta(
        train_tokens=sum(shard["train_tokens"] for shard in shards),
        validation_tokens=sum(shard.get("validation_tokens", 0) for shard in shards),
        complete=shards[-1]["last"],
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
    """The folder and counts of data that has this many training tokens, or the whole corpus."""
    path = store.data_path(identity)
    meta = prepared_meta(store, identity)
    if meta is None or (meta["train_tokens"] < tokens and not meta["complete"]):
        raise InfrastructureError(
            f"{path}: the prepared data is gone or damaged. Start the workflow again."
        )
    return path, meta
