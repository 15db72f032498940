"""Looking at prepared data without reading all of it."""

from pathlib import Path
from typing import Any

from trunkline.errors import InfrastructureError
from trunkline.store.entries import DamagedEntryError, read_json
from trunkline.store.store import Store


def prepared_meta(store: Store, identity: str) -> dict[str, Any] | None:
    """Its counts, or None if it is absent or a file of it is missing or cut short."""
    path = store.data_path(identity)
    try:
        meta: dict[str, Any] = read_json(path, "meta.json")
        whole = all((path / name).stat().st_size == size for name, size in meta["bytes"].items())
    except (DamagedEntryError, FileNotFoundError):
        return None
    return meta if whole else None


def require_prepared(store: Store, identity: str) -> tuple[Path, dict[str, Any]]:
    path = store.data_path(identity)
    if (meta := prepared_meta(store, identity)) is None:
        raise InfrastructureError(
            f"{path}: the prepared data is gone or cut short. Start the workflow again."
        )
    return path, meta
