"""The job that turns a corpus into tokens in the store.

`prepare` chooses by the kind of data. A sweep's text grows shard by shard (`shards.py`).
Conversations, word problems and an evaluation's items each make a single shard. A user's token
files are only checked, and stay where they lie.
"""

import shutil
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.progress import Progress, say
from trunkline.data.chat import write_chat
from trunkline.data.dataset_rows import fetch_rows, fetched_path
from trunkline.data.documents import check_unchanged
from trunkline.data.problems import write_problems
from trunkline.data.shards import Sharding, seal_shard
from trunkline.data.stored_items import write_items
from trunkline.data.stream import Stream, file_part
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import TokenFile
from trunkline.spec.load import short_path
from trunkline.spec.recipes import Rows
from trunkline.store.entries import (
    SCRATCH,
    new_entry,
    remove_entry,
)
from trunkline.store.prepared import damaged_shards, prepared_meta, require_prepared, shard_path
from trunkline.store.store import Store

SCAN_TOKENS = 2**22
# Over fewer tokens than this, every other one could be zero by chance.
TELLING_TOKENS = 64


def _scan(file: TokenFile, vocab_size: int, place: str) -> None:
    """Refuse a file whose numbers cannot be tokens of this vocabulary."""
    for first in range(0, file.count, SCAN_TOKENS):
        # Mapped anew each time, so that what has been read does not stay resident.
        tokens = Stream([file_part(file)]).read(first, min(SCAN_TOKENS, file.count - first))
        bad = (tokens < 0) | (tokens >= vocab_size)
        cause = ""
        if bad.any():
            cause = f"it has the token {tokens[bad][0]:,}, and vocab_size is {vocab_size:,}"
        elif len(tokens) >= TELLING_TOKENS and not tokens[1::2].any() and tokens.any():
            cause = "every other token is 0, as when wider numbers are read as narrow ones"
        if cause:
            raise InputError(
                f'{place}: "{short_path(file.path)}": {cause}. Check "vocab_size" and "dtype".'
            )


def _check_tokens(job: DataJob) -> dict[str, int]:
    assert job.vocab_size
    files = [file for part in job.token_files.values() for file in part]
    progress = Progress("files", len(files))
    for done, file in enumerate(files, 1):
        _scan(file, job.vocab_size, job.place)
        progress.report(done)
    check_unchanged(files)
    counts = {"vocab_size": job.vocab_size}
    for split, parts in job.token_files.items():
        counts[f"{split}_tokens"] = sum(part.count for part in parts)
    return counts


def _fetch(job: DataJob, store: Store) -> None:
    """Store the text that later jobs, which may have no network, will tokenize."""
    identity, corpus = job.recipe.identity, job.recipe.corpus
    with store.lock(identity):
        if job.satisfied_by(prepared_meta(store, identity)):
            return
        if isinstance(corpus, Rows):
            fetch_rows(job, corpus)
            if job.validation and isinstance(job.validation.recipe.corpus, Rows):
                fetch_rows(job.validation, job.validation.recipe.corpus)
        else:
            Sharding(job).fetch()


def _clear_damage(data: Path) -> None:
    for path in data.glob(f"{SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)
    for path, _ in damaged_shards(data):
        remove_entry(path)


def _write_only_shard(job: DataJob, data: Path) -> None:
    """Prepare data that never grows: a user's tokens, items, problems or conversations."""
    with new_entry(shard_path(data, 0)) as folder:
        if job.token_files:
            counts = _check_tokens(job)
        elif job.recipe.is_items:
            counts = write_items(job, folder)
        elif job.recipe.kind == "problems":
            counts = write_problems(job, folder)
        else:
            counts = write_chat(job, folder)
        parts = [job, job.validation] if job.validation else [job]
        check_unchanged([file for part in parts for file in part.files])
        seal_shard(job, folder, last=True, **counts)
    for part in parts:
        remove_entry(fetched_path(part))


def prepare(job: DataJob) -> None:
    """Put a job's data into the store, unless it is there. The caller holds the job's lock."""
    store, identity = Store(job.store), job.recipe.identity
    if job.fetch:
        _fetch(job, store)
        return
    if job.part:
        Sharding(job).tokenize_part(*job.part)
        return
    data = store.data_path(identity)
    _clear_damage(data)
    if job.satisfied_by(prepared_meta(store, identity)):
        say("it was there already")
    elif job.is_sharded:
        Sharding(job).tokenize()
    else:
        _write_only_shard(job, data)
    _, meta = require_prepared(store, identity)
    job.check(meta)
    if job.recipe.is_items:
        say(f"ready: {meta['shards'][0]['rows']:,} items")
    else:
        say(f"ready: {meta['train_tokens']:,} training tokens")
