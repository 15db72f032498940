"""Prepared data is a row of shards, each an entry. A longer horizon only adds to the row."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.base.errors import InfrastructureError
from trunkline.store.entries import DamagedEntryError, check_entry, read_json
from trunkline.store.store import Store


def shard_path(data: Path, number: int) -> Path:
    return data / f"{number:06d}"


def prepared_meta(store: Store, identity: str) -> dict[str, Any] | None:
    """The counts of the shards up to the first that is missing or cut short, if there are any."""
    shards = []
    for number in itertools.count():
        path = shard_path(store.data_path(identity), number)
        try:
            meta = read_json(path, "meta.json")
            if any((path / name).stat().st_size != size for name, size in meta["bytes"].items()):
                break
        except (DamagedEntryError, FileNotFoundError):
            break
        shards.append(meta)
    if not shards:
        return None
    totals = {
        key: sum(meta.get(key, 0) for meta in shards)
        for key in ("train_tokens", "validation_tokens")
    }
    ends = {"complete": shards[-1]["last"], "vocab_size": shards[0]["vocab_size"]}
    return totals | ends | {"shards": shards}


def damaged_shards(data: Path) -> Iterator[tuple[Path, str]]:
    for path in sorted(data.glob("[0-9]*")):
        try:
            check_entry(path)
        except DamagedEntryError as error:
            yield path, str(error)


def require_prepared(store: Store, identity: str, tokens: int = 0) -> tuple[Path, dict[str, Any]]:
    """It must have that many training tokens, or else all that the corpus has."""
    path, meta = store.data_path(identity), prepared_meta(store, identity)
    if meta is None or (meta["train_tokens"] < tokens and not meta["complete"]):
        raise InfrastructureError(
            f"{path}: the prepared data is gone or cut short. Start the workflow again."
        )
    return path, meta
