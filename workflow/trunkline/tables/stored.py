"""Reading the runs that a manifest lists."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.store.store import Record, Store

# A run's record, with the names that the study gave it.
Named = tuple[Record, dict[str, str]]


def stored_runs(manifest: dict[str, Any]) -> Iterator[Named]:
    store = Store(Path(manifest["store"]["path"]))
    for names in manifest["runs"]:
        yield store.read(names["identity"]), names
