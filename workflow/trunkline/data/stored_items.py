"""An evaluation's items in the store. They stay text, so that they serve every tokenizer."""

import json
import shutil
from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from trunkline.base.errors import warn
from trunkline.data.dataset_rows import dataset_rows
from trunkline.data.items import Placed, checked_items, file_rows
from trunkline.data.shards import text_source
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import DataRecipe, Rows
from trunkline.store.entries import SCRATCH, check_entry
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store

FILE = "items.jsonl"


def _held_out(job: DataJob, spill: Path) -> Iterator[Placed]:
    """Yield the documents that a sweep validates on, which precede its training text."""
    for block in text_source(job, spill).blocks(None):
        yield from ((job.place, {"text": text}) for text in block.validation)
        if block.train:
            return


def write_items(job: DataJob, folder: Path) -> dict[str, int]:
    """Fill a shard's folder, and return its counts."""
    recipe, spill = job.recipe, folder.with_name(f"{SCRATCH}spill")
    if recipe.kind == "tasks":
        from trunkline.data.harness_tasks import store_datasets

        return {"rows": store_datasets(job, folder), "train_tokens": 0, "vocab_size": 0}
    if recipe.kind == "held_out":
        rows = _held_out(job, spill)
    elif isinstance(recipe.corpus, Rows):
        rows = dataset_rows(job, recipe.corpus)
    else:
        rows = file_rows(job.files, recipe.choice.text_field)
    try:
        items = checked_items(recipe.kind, rows, recipe.choice, job.place)
    finally:
        shutil.rmtree(spill, ignore_errors=True)
    lost: set[str] = set()

    def as_json(value: Any) -> str | None:
        if isinstance(value, date | time | timedelta | Decimal):
            return str(value)
        lost.add(type(value).__name__)
        return None

    with (folder / FILE).open("w") as file:
        file.writelines(json.dumps(item, default=as_json) + "\n" for item in items)
    if lost:
        warn(f"{job.place}: its function gets None for each value of the type {min(lost)}")
    return {"rows": len(items), "train_tokens": 0, "vocab_size": 0}


def read_items(store: Store, recipe: DataRecipe) -> list[Any]:
    data, _ = require_prepared(store, recipe.identity)
    shard = shard_path(data, 0)
    check_entry(shard, FILE)
    with (shard / FILE).open() as file:
        return list(map(json.loads, file))
