"""Finding stored runs by what their records say."""

from collections.abc import Sequence
from typing import Any

from trunkline.base.errors import InputError, warn
from trunkline.spec.base import leaves, unknown_key
from trunkline.store.entries import DamagedEntryError
from trunkline.store.store import Store


def _equal(value: Any, text: str) -> bool:
    if isinstance(value, bool) or value is None:
        return text.lower() == {True: "true", False: "false", None: "null"}[value]
    try:
        return float(text) == value if isinstance(value, int | float) else text == value
    except ValueError:
        return False


def select(store: Store, conditions: Sequence[str]) -> list[str]:
    """A condition is KEY=VALUE, with a key as `trunkline show` prints it, or that key's end."""
    wanted = [condition.partition("=") for condition in conditions]
    for key, equals, _ in wanted:
        if not equals:
            raise InputError(f'--where: expected KEY=VALUE, not "{key}"')
    found, known = [], set()
    for identity in store.identities():
        try:
            fields = leaves(vars(store.read(identity)), ".")
        except DamagedEntryError as error:
            warn(str(error))
            continue
        known |= set(fields)
        if all(
            any(name.endswith(f".{key}") and _equal(value, text) for name, value in fields.items())
            for key, _, text in wanted
        ):
            found.append(identity)
    for key, _, _ in wanted if known else []:
        if not any(name.endswith(f".{key}") for name in known):
            ends = sorted({name.rpartition(".")[2] for name in known})
            raise InputError(f"--where: {unknown_key(key, ends)}")
    return found
