"""Why a run is to be trained: what its recipe has otherwise than the nearest stored run's.

Differences are given under the study's keys. A digest stands for files, so there the store's
listings tell which of them were changed, added or removed.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

from trunkline.plan.section import Run
from trunkline.store.entries import DamagedEntryError
from trunkline.store.store import Store

Fields = dict[str, Any]
DIGEST = re.compile(r"[0-9a-f]{64}")
MOST_FILES_NAMED = 5
# From a field of a recipe to the study's key, in this order.
KEYS = {
    r"(^|\.)data\.tokenizer\.": r"\1tokenizer.",
    r"(^|\.)(data|task)\.(corpus|choice)\.": r"\1\2.",
    r"^data\.parts\.": "mixes.",
    r"^decay_data\.(parts\.)?": "decay_weights.",
    r"^functions\.(\w+)\.(name|sha256)$": r"\1.function",
    r"^functions\.\w+\.arguments\.": "options.",
    r"^trainer\.sha256$": "trainer.command",
    r"(^|\.)model\.sha256$": r"\1model.folder",
    r"(^|\.)model\.sizes\.": r"\1model.",
    r"\.sha256$": ".files",
    r"world_size$": "ranks",
    r"^optimizer\.name$": "optimizer.function",
    r"numerics$": "the version of Trunkline's computation",
}
# A field that follows from these others is named only if none of them has changed.
FOLLOWS = {
    "parameters": ("model.", "vocab_size", "functions.model"),
    "vocab_size": ("data.",),
    "micro_batch": ("batch_size", "world_size"),
    "data.tokenizer.corpus.": ("data.corpus.",),
    "functions.optimizer.arguments.": ("optimizer.",),
}


class Difference(TypedDict):
    key: str
    stored: Any
    planned: Any
    # For a digest: each file with what has become of it.
    files: NotRequired[dict[str, str]]


class Reason(TypedDict):
    identity: str
    label: str
    # The stored run of its kind that differs least, if there is any.
    nearest: str | None
    differences: list[Difference]


def _fields(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a recipe into its values, each under a dotted name."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value, 1))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, item in value.items():
        yield from _fields(item, f"{name}.{key}" if name else key)


def _key(field: str) -> str:
    for pattern, replacement in KEYS.items():
        field = re.sub(pattern, replacement, field)
    return field


def _changed_files(before: Mapping[str, str] | None, now: Mapping[str, str]) -> dict[str, str]:
    """Say what has become of each file that differs between two listings."""
    if before is None:
        return dict.fromkeys(now, "changed" if len(now) == 1 else "may have changed")
    # A file that has only moved is no cause, unless nothing else is.
    moved = set(before.values()) & set(now.values())
    found = {name: "changed" if name in before else "is new" for name in now}
    found |= {name: "is gone" for name in before if name not in now}
    differing = {name: fate for name, fate in found.items() if before.get(name) != now.get(name)}
    causes = {n: fate for n, fate in differing.items() if now.get(n, before.get(n)) not in moved}
    return causes or differing


class Comparison:
    """The store's recipes, for finding the nearest to a planned one."""

    def __init__(self, store: Store, listings: Mapping[str, Mapping[str, str]]) -> None:
        """`listings` has the files behind the plan's digests."""
        self.store, self.listings = store, listings
        # Each field with each of its values is a bit, so that thousands of runs compare quickly.
        self._bits: dict[tuple[str, str], int] = {}
        self._stored: dict[str, list[tuple[int, str]]] = {}
        for identity in store.identities():
            with suppress(DamagedEntryError):
                recipe = store.read(identity).recipe
                self._stored.setdefault(recipe["kind"], []).append((self._mask(recipe), identity))

    def _mask(self, recipe: Mapping[str, Any]) -> int:
        items = ((field, json.dumps(value)) for field, value in _fields(recipe))
        return sum(1 << self._bits.setdefault(item, len(self._bits)) for item in items)

    def _differences(self, stored: Fields, planned: Fields) -> Iterator[Difference]:
        changed = [field for field in planned | stored if stored.get(field) != planned.get(field)]
        for field in changed:
            causes = (c for start, each in FOLLOWS.items() if field.startswith(start) for c in each)
            if any(other.startswith(cause) for cause in causes for other in changed):
                continue
            before, now = stored.get(field), planned.get(field)
            found = Difference(key=_key(field), stored=before, planned=now)
            if isinstance(now, str) and now in self.listings:
                listed = self.store.listing(str(before)) if DIGEST.fullmatch(str(before)) else {}
                found["files"] = _changed_files(listed, self.listings[now])
            yield found

    def reason(self, run: Run) -> Reason:
        """Find the stored run of the same kind that differs least from this one, and say how."""
        recipe = run.job.recipe.plain()
        mask, alike = self._mask(recipe), self._stored.get(recipe["kind"], [])
        _, nearest = min(
            (((mask ^ other).bit_count(), key) for other, key in alike), default=(0, None)
        )
        differences = []
        if nearest:
            stored = dict(_fields(self.store.read(nearest).recipe))
            differences = list(self._differences(stored, dict(_fields(recipe))))
        return Reason(
            identity=run.identity, label=run.job.label, nearest=nearest, differences=differences
        )


def _value(value: Any) -> str:
    if isinstance(value, str):
        return value[:12] if DIGEST.fullmatch(value) else value
    return (
        "its default"
        if value is None
        else f"{value:g}"
        if type(value) is float
        else json.dumps(value)
    )


def _words(difference: Difference) -> str:
    files: Sequence[str] = [f"{name} {fate}" for name, fate in difference.get("files", {}).items()]
    if not files:
        before, now = _value(difference["stored"]), _value(difference["planned"])
        return f"{difference['key']}: {before} -> {now}"
    more = f", and {len(files) - MOST_FILES_NAMED:,} more" if len(files) > MOST_FILES_NAMED else ""
    return f"{difference['key']}: {', '.join(files[:MOST_FILES_NAMED])}{more}"


def reason_words(reason: Reason) -> str:
    if reason["nearest"] is None:
        return "no run of its kind is stored"
    if reason["nearest"] == reason["identity"]:
        return 'it is stored, but "retrain" asks for its weights, which are gone'
    return f"beside {reason['nearest'][:12]}, {'; '.join(map(_words, reason['differences']))}"
