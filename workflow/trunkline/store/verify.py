"""Checking every entry of a store against its checksums."""

import re
from collections.abc import Iterator
from pathlib import Path

from trunkline.spec.base import ALIASES, digest
from trunkline.store.entries import DamagedEntryError, check_entry, paths_in, read_json
from trunkline.store.store import Store

ENTRY = re.compile(r"[0-9a-f]{64}|((fork|step|text|part)-)?\d+")
# Where each kind of entry lies, and what to do about a damaged one.
KINDS = {
    "runs/*": "Restore it, or drop it with `trunkline forget {name:.12}`.",
    "weights/*": "The result stands. To train the weights anew: `trunkline forget {name:.12}`.",
    "evaluations/*/*": "Delete this folder, and it is scored again from the weights.",
    "states/*/*": "A job that needs it falls back to an earlier state.",
    "data/*/*": "Delete this folder, and it is made again.",
    "tokenizers/*": "Restore it. If it is deleted it is trained again, perhaps not alike.",
}


def _check_identity(run: Path) -> None:
    recipe = read_json(run, "record.json")["recipe"]
    if digest(recipe) != run.name:
        raise DamagedEntryError(f"{run} holds another identity's recipe")


def check_store(store: Store) -> Iterator[tuple[Path, str | None]]:
    """Yield each entry's path, with its damage and the remedy, or with None if it is whole."""
    ALIASES.update(store.aliases())
    for pattern, remedy in KINDS.items():
        for path in paths_in(store.root, pattern):
            if not (store.owns(path) and ENTRY.fullmatch(path.name)):
                continue
            try:
                check_entry(path)
                if pattern == "runs/*":
                    _check_identity(path)
            except DamagedEntryError as error:
                # A running job may have just removed an old state.
                if path.exists():
                    yield path, f"{error}. {remedy.format(name=path.name)}"
            else:
                yield path, None
