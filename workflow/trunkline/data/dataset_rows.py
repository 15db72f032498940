"""The rows of a dataset that is read whole. Fetched ones wait in the store until tokenized."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trunkline.data.dataset import opened
from trunkline.data.tokenizer import fetch_tokenizer
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import HubSource, Rows
from trunkline.store.entries import check_entry, new_entry
from trunkline.store.store import Store

FILE = "rows.jsonl"


def fetched_path(job: DataJob) -> Path:
    return Store(job.store).data_path(job.recipe.identity) / "text-000000"


def _streamed(job: DataJob, corpus: Rows) -> Iterator[dict[str, Any]]:
    with opened(job, corpus, corpus.split) as stream:
        yield from itertools.islice(stream, job.recipe.choice.max_rows)


def fetch_rows(job: DataJob, corpus: Rows) -> None:
    """All that a job with no network needs."""
    if isinstance(tokenizer := job.recipe.tokenizer, HubSource):
        fetch_tokenizer(Store(job.store), tokenizer, job.place)
    if not (path := fetched_path(job)).is_dir():
        with new_entry(path) as folder, (folder / FILE).open("w") as file:
            # A field that JSON cannot hold, such as an image, is none that we read.
            rows = (json.dumps(row, default=lambda _: None) for row in _streamed(job, corpus))
            file.writelines(f"{row}\n" for row in rows)


def _fetched(path: Path) -> Iterator[dict[str, Any]]:
    check_entry(path)
    with (path / FILE).open() as file:
        yield from map(json.loads, file)


def dataset_rows(job: DataJob, corpus: Rows) -> Iterator[tuple[str, dict[str, Any]]]:
    rows = _fetched(path) if (path := fetched_path(job)).is_dir() else _streamed(job, corpus)
    for number, row in enumerate(rows, 1):
        yield f"{job.place}: {job.folder or corpus.hub}: row {number} of {corpus.split}", row
