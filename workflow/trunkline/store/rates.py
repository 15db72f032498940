"""The latest measured speed and memory of each kind of job. They only ever inform estimates."""

from contextlib import suppress
from typing import Any

from trunkline.base.errors import TrunklineError
from trunkline.spec.base import digest
from trunkline.store.entries import parsed, write_json
from trunkline.store.store import Store

# Fewer steps say more about a job's start than about its speed.
STEPS_FOR_A_RATE = 20


def card_key(hardware: str) -> str:
    """Make the key under which the store notes which card a study's `hardware` really is."""
    return digest(["card", hardware])


def save_rate(store: Store, key: str, measured: dict[str, Any]) -> None:
    with suppress(TrunklineError):
        write_json(store.root / "rates" / f"{key}.json", measured)


def known_rate(store: Store, key: str) -> dict[str, Any]:
    try:
        found = parsed(dict[str, Any], (store.root / "rates" / f"{key}.json").read_bytes())
    except (OSError, ValueError):
        return {}
    kinds = {name: str if name in ("source", "name") else int | float for name in found}
    return found if all(isinstance(found[name], kind) for name, kind in kinds.items()) else {}
