"""Stored evaluations, under the run that they score, and the checks of their items."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from trunkline.spec.recipes import EvaluationRecipe
from trunkline.store.entries import DamagedEntryError, new_entry, read_json, write_json
from trunkline.store.provenance import provenance
from trunkline.store.store import Record, Store

# Beside an evaluation's record: for each metric, every item's value and weight.
ITEMS_FILE = "items.safetensors"


def evaluation_path(store: Store, run: str, identity: str) -> Path:
    return store.evaluations_path(run) / identity


def has_evaluation(store: Store, run: str, identity: str) -> bool:
    return evaluation_path(store, run, identity).is_dir()


@contextmanager
def new_evaluation(
    store: Store, recipe: EvaluationRecipe, result: dict[str, Any], device_name: str
) -> Iterator[Path]:
    """Yield the evaluation's folder, for the files that go beside its record."""
    record = Record(recipe.identity, recipe.plain(), result, provenance(device_name))
    with new_entry(evaluation_path(store, recipe.run, recipe.identity)) as folder:
        write_json(folder / "record.json", vars(record))
        yield folder


def read_evaluation(store: Store, run: str, identity: str) -> Record:
    path = evaluation_path(store, run, identity)
    try:
        return Record(**read_json(path, "record.json"))
    except DamagedEntryError as error:
        raise DamagedEntryError(f"{error}. Delete {path}, and it is scored again.") from None


class Overlap(TypedDict):
    """How much of an evaluation occurs in a corpus's training text."""

    items: int
    # Those that are long enough to be looked for, and those that were found.
    checked: int
    found: int
    # The numbers of the first few of those, from 1.
    first_found: list[int]


def _check_path(store: Store, identity: str) -> Path:
    return store.root / "checks" / f"{identity}.json"


def save_overlap(store: Store, identity: str, overlap: Overlap) -> None:
    write_json(_check_path(store, identity), overlap)


def known_overlap(store: Store, identity: str) -> Overlap | None:
    try:
        return json.loads(_check_path(store, identity).read_text())
    except (OSError, ValueError):
        return None


def overlap_words(overlap: Overlap, corpus: str) -> str:
    numbers = ", ".join(map(str, overlap["first_found"]))
    return (
        f"{overlap['found']:,} of its {overlap['items']:,} items are also in the training data "
        f"of {corpus} (first: {numbers}), which flatters the runs that read it"
    )
