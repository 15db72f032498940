"""Finding stored runs by what their records say.

`select` serves the option `--where`, and matches conditions against a record's dotted keys.
`trunk_divergence` says whether a run diverged on its trunk, as all its longer horizons then would.
"""

from collections.abc import Sequence
from typing import Any

from trunkline.base.errors import InputError, warn
from trunkline.spec.base import leaves, unknown_key
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.entries import DamagedEntryError, read_json
from trunkline.store.store import METRICS_FILE, Store


def _equal(value: Any, text: str) -> bool:
    if isinstance(value, bool) or value is None:
        return text.lower() == {True: "true", False: "false", None: "null"}[value]
    try:
        return float(text) == value if isinstance(value, int | float) else text == value
    except ValueError:
        return False


def _meets(fields: dict[str, Any], key: str, text: str) -> bool:
    return any(name.endswith(f".{key}") and _equal(value, text) for name, value in fields.items())


def _parse(condition: str) -> tuple[str, str]:
    key, equals, text = condition.partition("=")
    if not equals:
        raise InputError(f'--where: expected KEY=VALUE, not "{key}"')
    return key, text


def _refuse_unknown(key: str, names: set[str]) -> None:
    """Refuse a key that no record has, unless there are no records."""
    if names and not any(name.endswith(f".{key}") for name in names):
        ends = sorted({name.rpartition(".")[2] for name in names})
        raise InputError(f"--where: {unknown_key(key, ends)}")


def select(store: Store, conditions: Sequence[str]) -> list[str]:
    """List the identities of the runs that meet every condition.

    A condition is KEY=VALUE, with a key as `trunkline show` prints it, or that key's end.
    """
    wanted = [_parse(condition) for condition in conditions]
    found = []
    names: set[str] = set()
    for identity in store.identities():
        try:
            fields = leaves(vars(store.read(identity)), ".")
        except DamagedEntryError as error:
            warn(str(error))
            continue
        names.update(fields)
        if all(_meets(fields, key, text) for key, text in wanted):
            found.append(identity)
    for key, _ in wanted:
        _refuse_unknown(key, names)
    return found


def trunk_divergence(store: Store, identity: str | None) -> int | None:
    """Find the step at which a stored run diverged, if longer horizons share that step."""
    if not (identity and store.has(identity)):
        return None
    record = store.read(identity)
    step = record.result.get("diverged_at")
    if step is None:
        return None
    rates = PretrainRecipe.model_validate(record.recipe).rates
    # At the last step it may only be the validation loss that was too high.
    return int(step) if step <= rates.fork and step < rates.steps else None


def logged_metrics(store: Store, identity: str, function: str) -> dict[str, Any] | None:
    """Read by step what the user's function with this identity has logged of a run, if it has."""
    path = store.run_path(identity)
    saved = read_json(path, METRICS_FILE) if function and (path / METRICS_FILE).is_file() else {}
    return saved["values"] if saved.get("function") == function else None
