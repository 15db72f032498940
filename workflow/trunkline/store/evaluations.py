"""Stored evaluations, under the run that they score, and the checks of their items.

An evaluation is an entry at `evaluations/RUN/IDENTITY`, with a record and each item's values. How
many of its items also occur in the training data is an `Overlap`, a small file under `checks/`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from trunkline.base.errors import InputError
from trunkline.spec.recipes import EvaluationRecipe
from trunkline.store.entries import DamagedEntryError, new_entry, parsed, read_json, write_json
from trunkline.store.provenance import provenance
from trunkline.store.store import Record, Store

# Beside an evaluation's record: for each metric, every item's value and weight.
ITEMS_FILE = "items.safetensors"
# And the answers that the model wrote, if it wrote any.
SAMPLES_FILE = "samples.json"
# A larger value, such as the largest float, counts as infinite. Its square would be.
LARGEST_METRIC = 1e150


def evaluation_path(store: Store, run: str, identity: str) -> Path:
    return store.evaluations_path(run) / identity


def has_evaluation(store: Store, run: str, identity: str) -> bool:
    return evaluation_path(store, run, identity).is_dir()


def lacks_weights_for(store: Store, run: str, identities: Iterable[str]) -> bool:
    """Say whether a stored run could get one of these evaluations only by training again."""
    if store.weights_path(run).is_dir():
        return False
    if all(has_evaluation(store, run, identity) for identity in identities):
        return False
    return bool(store.read(run).result["status"] == "completed")


@contextmanager
def new_evaluation(
    store: Store,
    recipe: EvaluationRecipe,
    result: dict[str, Any],
    device_name: str,
    made_from: Sequence[str] = (),
) -> Iterator[Path]:
    """Yield the evaluation's folder, for the files that go beside its record."""
    record = Record(recipe.identity, recipe.plain(), result, provenance(device_name, made_from))
    with new_entry(evaluation_path(store, recipe.run, recipe.identity)) as folder:
        write_json(folder / "record.json", vars(record))
        yield folder


def read_evaluation(store: Store, run: str, identity: str) -> Record:
    path = evaluation_path(store, run, identity)
    try:
        record = Record(**read_json(path, "record.json"))
    except DamagedEntryError as error:
        raise DamagedEntryError(f"{error}. Delete {path}, and it is scored again.") from None
    metrics = record.result["metrics"]
    metrics |= {name: None for name, value in metrics.items() if abs(value or 0) >= LARGEST_METRIC}
    return record


def chosen_value(result: Mapping[str, Any], metric: str, place: str) -> float:
    """Get the value of the metric that picks the winners, or NaN if it is not finite."""
    metrics = result["metrics"]
    if metric not in metrics:
        raise InputError(
            f'{place}: "choose_by" needs it to return "{metric}". It returned: '
            f"{', '.join(metrics)}."
        )
    return math.nan if metrics[metric] is None else float(metrics[metric])


class Overlap(TypedDict):
    """How much of an evaluation occurs in a corpus's training text."""

    items: int
    # How many items are long enough to be looked for, and how many were found.
    checked: int
    found: int
    # The numbers, from 1, of the first few items that were found.
    first_found: list[int]


def check_path(store: Store, identity: str) -> Path:
    return store.root / "checks" / f"{identity}.json"


def save_overlap(store: Store, identity: str, overlap: Overlap) -> None:
    write_json(check_path(store, identity), overlap)


def known_overlap(store: Store, identity: str) -> Overlap | None:
    try:
        return parsed(Overlap, check_path(store, identity).read_bytes())
    except (OSError, ValueError):
        return None


def overlap_words(overlap: Overlap, corpus: str) -> str:
    numbers = ", ".join(map(str, overlap["first_found"]))
    return (
        f"{overlap['found']:,} of its {overlap['items']:,} items are also in the training data "
        f"of {corpus} (first: {numbers}), which flatters the runs that read it"
    )
