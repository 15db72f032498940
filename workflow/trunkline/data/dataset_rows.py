"""The rows of a dataset that is read whole, for a fine-tune, GRPO or an evaluation.

A compute node may have no network. So a job can first fetch the rows into the store, where they
stay until they are prepared. If none were fetched, they are streamed from the dataset.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.data.dataset import opened
from trunkline.data.tokenizer import fetch_tokenizer
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import HubSource, Rows
from trunkline.store.entries import check_entry, new_entry
from trunkline.store.store import Store

FILE = "rows.jsonl"


def fetched_path(job: DataJob) -> Path:
    return Store(job.store).data_path(job.recipe.identity) / "text-000000"


def _streamed(job: DataJob, corpus: Rows) -> Iterator[dict[str, Any]]:
    with opened(job, corpus) as builder:
        stream = builder.as_streaming_dataset(corpus.split)
        yield from itertools.islice(stream, job.recipe.choice.max_rows)


def fetch_rows(job: DataJob, corpus: Rows) -> None:
    """Fetch the rows and the tokenizer, so that a job with no network can prepare them."""
    tokenizer = job.recipe.tokenizer
    if isinstance(tokenizer, HubSource):
        fetch_tokenizer(Store(job.store), tokenizer, job.place)
    path = fetched_path(job)
    if path.is_dir():
        return
    with new_entry(path) as folder, (folder / FILE).open("w") as file:
        for row in _streamed(job, corpus):
            # A field that JSON cannot hold, such as an image, is none that we read.
            file.write(json.dumps(row, default=lambda _: None) + "\n")


def _fetched(path: Path) -> Iterator[dict[str, Any]]:
    check_entry(path)
    with (path / FILE).open() as file:
        yield from map(json.loads, file)


def dataset_rows(job: DataJob, corpus: Rows) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row, fetched or else streamed, with its place for a message."""
    path = fetched_path(job)
    rows = _fetched(path) if path.is_dir() else _streamed(job, corpus)
    for number, row in enumerate(rows, 1):
        yield f"{job.place}: {job.folder or corpus.hub}: row {number} of {corpus.split}", row
