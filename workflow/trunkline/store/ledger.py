"""What a budget has spent: a small file for each attempt, rewritten while the attempt runs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from typing_extensions import TypedDict

from trunkline.store.entries import parsed
from trunkline.store.store import Store


class LedgerEntry(TypedDict):
    """What one attempt has spent."""

    identity: str
    pilot: bool
    # In the file, None until it has ended.
    failed: bool | None
    tokens: int
    gpu_hours: float


def ledger_path(store: Store, ledger: str) -> Path:
    return store.root / "ledgers" / ledger


def entries(store: Store, ledger: str) -> Iterator[LedgerEntry]:
    """Yield the attempts that a budget was charged for."""
    for path in ledger_path(store, ledger).glob("[!.]*.json"):
        with suppress(OSError, ValueError):
            entry = parsed(LedgerEntry, path.read_bytes())
            if entry["failed"] is None:
                # It never said how it ended. If its lock is free, it was killed.
                entry["failed"] = not store.is_locked(entry["identity"])
            yield entry
