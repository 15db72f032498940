"""The job that checks evaluations against one corpus, before anything is trained on it."""

from typing import Any

from trunkline.base.errors import warn
from trunkline.data.documents import check_unchanged
from trunkline.data.stream import Part, Stream, file_part, token_type
from trunkline.evaluate.codings import stored_coding
from trunkline.evaluate.metrics import items_of
from trunkline.evaluate.multiple_choice import check_fit, choice_windows
from trunkline.evaluate.overlap import overlaps
from trunkline.evaluate.scores import Tokens
from trunkline.evaluate.text import encoded
from trunkline.spec.jobs import CheckJob, DataJob, Scored
from trunkline.store.evaluations import overlap_words, save_overlap
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.store import Store


def _training_tokens(store: Store, data: DataJob) -> tuple[Stream, int]:
    """All that has been prepared for training, and the size of its vocabulary."""
    path, meta = require_prepared(store, data.identity, data.demand.prepare if data.demand else 0)
    vocab_size = meta["vocab_size"]
    if data.token_files:
        check_unchanged(data.token_files["train"])
        return Stream([file_part(file) for file in data.token_files["train"]]), vocab_size
    if data.recipe.kind == "stream":
        return Stream.prepared(path, meta, "train"), vocab_size
    rows, dtype = shard_path(path, 0) / "tokens.bin", token_type(vocab_size)
    return Stream([Part(rows, dtype, 0, rows.stat().st_size // dtype.itemsize)]), vocab_size


def _tokenized(store: Store, job: CheckJob, scored: Scored) -> list[Tokens]:
    """An evaluation's items as tokens. A question that does not fit the context is refused."""
    items: list[Any] = items_of(store, scored)
    if scored.recipe.metric == "tokens":
        return items
    tokenizer = scored.recipe.tokenizer or job.data.recipe.tokenizer
    assert tokenizer
    coding = stored_coding(store, tokenizer, scored.place)
    if scored.recipe.metric == "text":
        return list(encoded(items, coding))
    answered = []
    for number, question in enumerate(items, 1):
        windows = choice_windows(question, coding)
        check_fit(windows, job.context, f"{scored.place}: item {number}")
        answered.append(windows[question["answer"]].tokens)
    return answered


def check(job: CheckJob) -> None:
    store = Store(job.store)
    items = [_tokenized(store, job, scored) for scored in job.evaluations.values()]
    found = overlaps(items, *_training_tokens(store, job.data))
    for (identity, scored), overlap in zip(job.evaluations.items(), found, strict=True):
        save_overlap(store, identity, overlap)
        if overlap["found"]:
            warn(f"{scored.place}: {overlap_words(overlap, job.corpus)}")
