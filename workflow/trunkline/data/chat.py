"""Tokenizing a fine-tune's conversations, with a mask that marks the targets.

Conversations are ordered by a hash of their text, and split into training and validation. Each is
rendered with the tokenizer's chat template, or in a plain form if it has none. Tokens and masks are
written end to end into one shard, which `rows.py` reads. Rows for TRL, and rows whose tokenizer an
earlier stage has yet to save, are also stored as text.
"""

import heapq
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from trunkline.base.errors import InputError, warn
from trunkline.base.progress import Progress, say
from trunkline.data.blocks import up_to_bytes
from trunkline.data.chat_template import ChatTemplate
from trunkline.data.conversations import conversations_of
from trunkline.data.documents import check_unchanged
from trunkline.data.examples import Example, examples_of, read_examples, write_examples
from trunkline.data.order import content_key
from trunkline.data.plain_chat import PlainForm, Rendered, render_apart
from trunkline.data.rows import HELD_OUT, PLACES, order_in_files
from trunkline.data.shards import corpus_encoder, text_source
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder, ensure_tokenizer, saved_encoder
from trunkline.data.turns import Conversation, Turn
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import READING, Pretrained
from trunkline.store.entries import new_entry, read_json, write_json

Renderer = Callable[[Conversation], Rendered]


def _read(job: DataJob) -> Iterator[Example]:
    if job.recipe.kind != "chat":
        return examples_of(job)
    return (Example(number, [row]) for number, row in enumerate(conversations_of(job)))


def _shuffled(job: DataJob) -> tuple[list[Example], int]:
    """Read the rows in the order of their hashes, and count the bad ones left out.

    So neither their order nor the choice of `max_rows` depends on the order in the files.
    """
    check_unchanged(job.files)
    left_out = 0

    def good() -> Iterator[Example]:
        nonlocal left_out
        for row in _read(job):
            left_out += row.first.is_bad
            if not row.first.is_bad:
                yield row

    def order(row: Example) -> tuple[int, list[bool]]:
        return content_key(row.text), [turn.learned for turn in row.first.turns]

    rows = heapq.nsmallest(job.recipe.choice.max_rows or 2**62, good(), key=order)
    if not rows:
        cause = "every row is marked as bad" if left_out else "its files hold no conversation"
        raise InputError(f"{job.place}: the corpus is empty: {cause}")
    return rows, left_out


def _split(job: DataJob, rows: list[Example]) -> tuple[list[Example], list[Example]]:
    """Split rows into training and validation. All answers to one question stay together."""
    share = job.recipe.choice.validation_fraction
    if not share:
        return rows, _shuffled(job.validation)[0] if job.validation else []
    keys = [content_key(f"held out: {row.first.question}") for row in rows]
    last = sorted(keys)[max(1, round(share * len(rows))) - 1]
    if last == max(keys):
        raise InputError(
            f"{job.place}: validation_fraction {share:g} leaves nothing to train on of "
            f"{len(set(keys)):,} different question(s)"
        )
    trained = list(itertools.compress(rows, (key > last for key in keys)))
    return trained, list(itertools.compress(rows, (key <= last for key in keys)))


def _conversations(rows: Iterable[Example]) -> list[Conversation]:
    return [conversation for row in rows for conversation in row.conversations]


def _write(rows: list[Conversation], encoder: Encoder, render: Renderer, stem: str) -> int:
    """Write `tokens.bin`, `mask.bin`, and each row's end and place. Return the count of tokens."""
    progress, ends = Progress("conversations", len(rows)), [0]
    with (
        Path(f"{stem}tokens.bin").open("wb") as tokens,
        Path(f"{stem}mask.bin").open("wb") as masks,
    ):
        for done, row in enumerate(rows, 1):
            ids, mask = render(row)
            tokens.write(np.array(ids, token_type(encoder.vocab_size)).tobytes())
            masks.write(bytes(mask))
            ends.append(ends[-1] + len(ids))
            progress.report(done)
    Path(f"{stem}ends.bin").write_bytes(np.array(ends, "<i8").tobytes())
    Path(stem + PLACES).write_text(json.dumps([row.place for row in rows]))
    return ends[-1]


def _encoder(job: DataJob, folder: Path, rows: list[Example] | None = None) -> Encoder:
    """Get a job's tokenizer, which may learn from its own `rows` or an earlier stage's data."""
    other = job.tokenizer_corpus
    if other and other.recipe.kind != "stream":
        return _encoder(other, folder)
    if other:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            return corpus_encoder(other, text_source(other, Path(scratch, "spill")))

    def sample(size: int) -> Iterable[str]:
        return up_to_bytes((row.text for row in rows or _split(job, _shuffled(job)[0])[0]), size)

    return ensure_tokenizer(job, sample)


def write_first_rows(job: DataJob, folder: Path, most: int) -> dict[str, int]:
    """Tokenize a preview: of each split, the `most` rows that come first in their files."""
    rows, left_out = _shuffled(job)
    trained, held_out = _split(job, rows)
    encoder = _encoder(job, folder, trained)
    parts = _conversations(trained[: job.recipe.choice.training_rows]), _conversations(held_out)
    render = renderer(encoder, isinstance(job.recipe.tokenizer, Pretrained))
    for part, stem in zip(parts, ("", HELD_OUT), strict=True):
        first = heapq.nsmallest(most, part, key=lambda row: order_in_files(row.place))
        _write(first, encoder, render, f"{folder}/{stem}")
    return {"vocab_size": encoder.vocab_size, "left_out": left_out, "rows": len(parts[0])}


def write_tokens(
    parts: Sequence[list[Example]], encoder: Encoder, pretrained: bool, folder: Path, place: str
) -> dict[str, int]:
    """Tokenize the rows that are trained on and those that are held out, and count them."""
    (rows, held_out), render = map(_conversations, parts), renderer(encoder, pretrained)
    tokens = _write(rows, encoder, render, f"{folder}/")
    if not tokens:
        raise InputError(f"{place}: the corpus is empty: its conversations have no turns")
    if held_out and not _write(held_out, encoder, render, f"{folder}/{HELD_OUT}"):
        raise InputError(f"{place}: the rows that validate have no turns")
    return {"vocab_size": encoder.vocab_size, "train_tokens": tokens}


def write_chat(job: DataJob, folder: Path) -> dict[str, int]:
    """Write all of a job's rows into a shard's folder, and return its counts."""
    rows, left_out = _shuffled(job)
    if left_out:
        say(f'left out {left_out:,} row(s) whose "label" or "weight" marks a bad answer')
    recipe, (rows, held_out) = job.recipe, _split(job, rows)
    encoder = _encoder(job, folder, rows) if recipe.tokenizer else None
    rows = rows[: recipe.choice.training_rows]
    if recipe.kind != "chat":
        rows, held_out = (sorted(part, key=lambda row: row.number) for part in (rows, held_out))
    if recipe.kind != "chat" or not encoder:
        write_examples(folder, rows, held_out)
    counts = {"vocab_size": 0, "rows": len(_conversations(rows)), "train_tokens": 0}
    if encoder:
        is_pretrained = isinstance(recipe.tokenizer, Pretrained)
        counts |= write_tokens([rows, held_out], encoder, is_pretrained, folder, job.place)
    counts |= {"left_out": left_out, "reading": READING}
    if not held_out:
        return counts
    questions = {content_key(row.first.question) for row in rows}
    seen = sum(content_key(row.first.question) in questions for row in held_out)
    if seen:
        warn(f"{job.place}: {seen:,} of the rows that validate ask what a training row asks")
    return counts | {"also_trained": seen}


def tokenize_late(shard: Path, model: Path, scratch: Path, place: str) -> Path:
    """Tokenize stored rows with the tokenizer that lies beside a model, and return their folder."""
    encoder = saved_encoder(model, scratch / "tokenizer", place)
    with new_entry(scratch / "rows") as folder:
        parts = read_examples(shard)
        write_examples(folder, *parts)
        counts = write_tokens(parts, encoder, True, folder, place)
        write_json(folder / "meta.json", read_json(shard, "meta.json") | counts)
    return scratch / "rows"


def _chat_template(encoder: Encoder, pretrained: bool) -> ChatTemplate | None:
    if not pretrained:
        return None
    template = ChatTemplate.load(encoder.folder)
    return template if template.tokenizer.chat_template else None


def renderer(encoder: Encoder, pretrained: bool) -> Renderer:
    template, plain = _chat_template(encoder, pretrained), PlainForm(encoder.tokenizer, encoder.eos)

    def render(row: Conversation) -> Rendered:
        if row.is_text:
            return plain.text(row.turns[0].content, has_markers=pretrained)
        return template.render(row) if template else plain.render(row.plain_turns)

    return render


def prompt_renderer(encoder: Encoder, pretrained: bool) -> Callable[[str, str], list[int]]:
    """Make a function from a user's words and their place to an OOM trial's prompt."""
    template = _chat_template(encoder, pretrained)
    if template:
        return lambda words, place: template.prompt(Conversation(place, [Turn("user", words)]))
    (opening,), own = encoder.encode(["assistant:\n"]), (encoder.tokenizer, encoder.eos)
    return lambda words, _: render_apart([Turn("user", words)], *own)[0] + opening
