"""An evaluation's items in the store. They stay text, so that they serve every tokenizer."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.data.dataset_rows import dataset_rows
from trunkline.data.items import Placed, checked_items, file_rows
from trunkline.data.shards import text_source
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import DataRecipe, Rows
from trunkline.store.entries import SCRATCH, check_entry
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store

FILE = "items.jsonl"


def _held_out(job: DataJob, spill: Path) -> Iterator[Placed]:
    """The documents that a sweep validates on, which come before all that it trains on."""
    for block in text_source(job, spill).blocks(None):
        yield from ((job.place, {"text": text}) for text in block.validation)
        if block.train:
            return


def write_items(job: DataJob, folder: Path) -> dict[str, int]:
    """Fill a shard's folder, and return its counts."""
    recipe, spill = job.recipe, folder.with_name(f"{SCRATCH}spill")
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
    with (folder / FILE).open("w") as file:
        # A field that JSON cannot hold, such as an image, becomes null.
        file.writelines(json.dumps(item, default=lambda _: None) + "\n" for item in items)
    return {"rows": len(items), "train_tokens": 0, "vocab_size": 0}


def read_items(store: Store, recipe: DataRecipe) -> list[Any]:
    data, _ = require_prepared(store, recipe.identity)
    shard = shard_path(data, 0)
    check_entry(shard, FILE)
    with (shard / FILE).open() as file:
        return list(map(json.loads, file))
