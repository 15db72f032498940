"""Tokenizing conversations, with a mask that marks the targets."""

import heapq
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from trunkline.base.errors import InputError, warn
from trunkline.base.progress import Progress, say
from trunkline.data.blocks import up_to_bytes
from trunkline.data.chat_template import ChatTemplate, Rendered
from trunkline.data.conversations import conversations_of
from trunkline.data.documents import check_unchanged
from trunkline.data.order import content_key
from trunkline.data.rows import HELD_OUT, PLACES, order_in_files
from trunkline.data.shards import corpus_encoder, text_source
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.data.turns import Conversation, Turn
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import READING, Pretrained

Renderer = Callable[[Conversation], Rendered]


def _shuffled(job: DataJob) -> tuple[list[Conversation], int]:
    """The conversations in the order of their content keys, and how many bad ones were left out.

    So neither their order nor the choice of `max_rows` depends on the order in the files.
    """
    check_unchanged(job.files)
    left_out = 0

    def good() -> Iterator[Conversation]:
        nonlocal left_out
        for row in conversations_of(job):
            left_out += row.is_bad
            if not row.is_bad:
                yield row

    def order(row: Conversation) -> tuple[int, list[bool]]:
        return content_key(row.text), [turn.learned for turn in row.turns]

    rows = heapq.nsmallest(job.recipe.choice.max_rows or 2**62, good(), key=order)
    if not rows:
        cause = "every row is marked as bad" if left_out else "its files hold no conversation"
        raise InputError(f"{job.place}: the corpus is empty: {cause}")
    return rows, left_out


def _split(job: DataJob, rows: list[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """The rows that train and those that validate. All answers to one question stay together."""
    share = job.recipe.choice.validation_fraction
    if not share:
        return rows, _shuffled(job.validation)[0] if job.validation else []
    keys = [content_key(f"held out: {row.question}") for row in rows]
    last = sorted(keys)[max(1, round(share * len(rows))) - 1]
    if last == max(keys):
        raise InputError(
            f"{job.place}: validation_fraction {share:g} leaves nothing to train on of "
            f"{len(set(keys)):,} different question(s)"
        )
    trained = list(itertools.compress(rows, (key > last for key in keys)))
    return trained, list(itertools.compress(rows, (key <= last for key in keys)))


def _write(rows: list[Conversation], encoder: Encoder, render: Renderer, stem: str) -> int:
    """Write `tokens.bin`, `mask.bin`, and each row's end and place. Return the count of tokens."""
    progress, ends = Progress("conversations", len(rows)), [0]
    with (
        Path(f"{stem}tokens.bin").open("wb") as tokens,
        Path(f"{stem}mask.bin").open("wb") as masks,
    ):
        for done, row in enumerate(rows, 1):
            ids, mask = render_text(row.turns[0].content, encoder) if row.is_text else render(row)
            tokens.write(np.array(ids, token_type(encoder.vocab_size)).tobytes())
            masks.write(bytes(mask))
            ends.append(ends[-1] + len(ids))
            progress.report(done)
    Path(f"{stem}ends.bin").write_bytes(np.array(ends, "<i8").tobytes())
    Path(stem + PLACES).write_text(json.dumps([row.place for row in rows]))
    return ends[-1]


def _encoder(job: DataJob, rows: list[Conversation], folder: Path) -> Encoder:
    if not job.teacher:
        return ensure_tokenizer(job, lambda size: up_to_bytes((row.text for row in rows), size))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return corpus_encoder(job.teacher, text_source(job.teacher, Path(scratch, "spill")))


def write_first_rows(job: DataJob, folder: Path, most: int) -> dict[str, int]:
    """For a look at them: only the rows that come first in their files, of each part."""
    rows, left_out = _shuffled(job)
    parts = _split(job, rows)
    encoder = _encoder(job, parts[0], folder)
    render = _renderer(encoder, isinstance(job.recipe.tokenizer, Pretrained))
    for part, stem in zip(parts, ("", HELD_OUT), strict=True):
        first = heapq.nsmallest(most, part, key=lambda row: order_in_files(row.place))
        _write(first, encoder, render, f"{folder}/{stem}")
    return {"vocab_size": encoder.vocab_size, "left_out": left_out, "rows": len(parts[0])}


def write_chat(job: DataJob, folder: Path) -> dict[str, int]:
    rows, left_out = _shuffled(job)
    if left_out:
        say(f'left out {left_out:,} row(s) whose "label" or "weight" marks a bad answer')
    rows, held_out = _split(job, rows)

    encoder = _encoder(job, rows, folder)
    render = _renderer(encoder, isinstance(job.recipe.tokenizer, Pretrained))
    tokens = _write(rows, encoder, render, f"{folder}/")
    if not tokens:
        raise InputError(f"{job.place}: the corpus is empty: its conversations have no turns")
    counts = {"vocab_size": encoder.vocab_size, "rows": len(rows), "train_tokens": tokens}
    counts |= {"left_out": left_out, "reading": READING}
    if not held_out:
        return counts
    if not _write(held_out, encoder, render, f"{folder}/{HELD_OUT}"):
        raise InputError(f"{job.place}: the rows that validate have no turns")
    questions = {content_key(row.question) for row in rows}
    seen = sum(content_key(row.question) in questions for row in held_out)
    if seen:
        warn(f"{job.place}: {seen:,} of the rows that validate ask what a training row asks")
    return counts | {"also_trained": seen}


def render_text(text: str, encoder: Encoder) -> Rendered:
    """Plain text, after the tokenizer's opening token if it has one. Every token is marked."""
    ids = encoder.tokenizer.encode(text).ids if text.strip() else []
    if ids and ids[-1] != encoder.eos:
        ids.append(encoder.eos)
    return ids, [True] * len(ids)


def _chat_template(encoder: Encoder, pretrained: bool) -> ChatTemplate | None:
    if not pretrained:
        return None
    template = ChatTemplate(encoder.folder)
    return template if template.tokenizer.chat_template else None


def _renderer(encoder: Encoder, pretrained: bool) -> Renderer:
    template = _chat_template(encoder, pretrained)
    if template:
        return template.render
    return lambda row: render_plainly(row.plain_turns, encoder)


def prompt_renderer(encoder: Encoder, pretrained: bool) -> Callable[[str, str], list[int]]:
    """A function from a user's words and their place to the tokens before the assistant's turn."""
    template = _chat_template(encoder, pretrained)
    if template:
        return template.prompt
    (opening,) = encoder.encode(["assistant:\n"])
    return lambda words, _: render_plainly([Turn("user", words)], encoder)[0] + opening


def render_plainly(turns: list[Turn], encoder: Encoder) -> Rendered:
    """Render turns with no template: the role on a line, the content, then EOS."""
    ids: list[int] = []
    mask: list[bool] = []
    for turn in turns:
        role, content = encoder.encode([f"{turn.role}:\n", turn.content])
        ids += [*role, *content, encoder.eos]
        mask += [False] * len(role) + [turn.is_target] * (len(content) + 1)
    return ids, mask
