"""Tokenizing conversations, with a mask that marks the assistant's tokens."""

import functools
import heapq
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from trunkline.base.errors import InputError
from trunkline.base.progress import Progress
from trunkline.data.blocks import up_to_bytes
from trunkline.data.conversations import TEXT, Conversation, Turn, conversations, from_rows
from trunkline.data.dataset_rows import dataset_rows
from trunkline.data.documents import check_unchanged
from trunkline.data.order import content_key
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder, ensure_tokenizer
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import TEMPLATE_DATE, Pretrained, Rows

# A conversation's tokens, and for each whether it is the assistant's.
Rendered = tuple[list[int], list[bool]]
# Stands for a turn's content, to see where a template puts it. No text has these characters.
MARK = "\ufdd0\ufdd1"
DATE_LETTERS = "aAbBdeFHIjmMpSTuwyY"


def _shuffled(job: DataJob) -> list[Conversation]:
    """The conversations in the order of their content keys.

    So neither their order nor the choice of `max_rows` depends on the order in the files.
    """
    choice, corpus = job.recipe.choice, job.recipe.corpus
    if isinstance(corpus, Rows):
        rows = from_rows(dataset_rows(job, corpus), choice)
    else:
        rows = conversations(job.files, choice)
    limit = choice.max_rows or 2**62
    return heapq.nsmallest(limit, rows, key=lambda row: content_key(_as_text(row[1])))


def write_chat(job: DataJob, folder: Path) -> dict[str, int]:
    """Write `tokens.bin`, `mask.bin` and `ends.bin`, where each conversation ends."""
    check_unchanged(job.files)
    rows = _shuffled(job)
    if not rows:
        raise InputError(f"{job.place}: the corpus is empty: its files hold no conversation")

    def sample(size: int) -> Iterator[str]:
        return up_to_bytes((_as_text(turns) for _, turns in rows), size)

    encoder = ensure_tokenizer(job, sample)
    render = _renderer(encoder, isinstance(job.recipe.tokenizer, Pretrained))
    progress = Progress("conversations", len(rows))
    ends = [0]
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "mask.bin").open("wb") as masks:
        for done, (place, turns) in enumerate(rows, 1):
            plain = len(turns) == 1 and turns[0].role == TEXT
            ids, mask = render_text(turns[0].content, encoder) if plain else render(turns, place)
            tokens.write(np.array(ids, token_type(encoder.vocab_size)).tobytes())
            masks.write(bytes(mask))
            ends.append(ends[-1] + len(ids))
            progress.report(done)
    if not ends[-1]:
        raise InputError(f"{job.place}: the corpus is empty: its conversations have no turns")
    (folder / "ends.bin").write_bytes(np.array(ends, "<i8").tobytes())
    return {"vocab_size": encoder.vocab_size, "rows": len(rows), "train_tokens": ends[-1]}


def _as_text(turns: list[Turn]) -> str:
    return "".join(f"{turn.role}:\n{turn.content}\n" for turn in turns)


def render_text(text: str, encoder: Encoder) -> Rendered:
    """Plain text, after the tokenizer's opening token if it has one. Every token is marked."""
    ids = encoder.tokenizer.encode(text).ids if text.strip() else []
    if ids and ids[-1] != encoder.eos:
        ids.append(encoder.eos)
    return ids, [True] * len(ids)


def _chat_template(encoder: Encoder, pretrained: bool) -> "_ChatTemplate | None":
    if not pretrained:
        return None
    template = _ChatTemplate(encoder.folder)
    return template if template.tokenizer.chat_template else None


def _renderer(encoder: Encoder, pretrained: bool) -> Callable[[list[Turn], str], Rendered]:
    template = _chat_template(encoder, pretrained)
    if template:
        return template.render
    return lambda turns, place: render_plainly(turns, encoder)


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
        spoken = turn.role == "assistant"
        mask += [False] * len(role) + [spoken] * (len(content) + 1)
    return ids, mask


def _shared(a: str, b: str) -> int:
    """The length of what both begin with."""
    unequal = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def _with_fixed_date(template: str) -> str:
    """A template for which today is `TEMPLATE_DATE`. Transformers lets no function be passed in."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in DATE_LETTERS]
    filled = "".join(f".replace('{code}', '{TEMPLATE_DATE.strftime(code)}')" for code in codes)
    # The new line goes with the tag before it.
    return "{% macro strftime_now(text) %}{{ text" + filled + " }}{% endmacro %}\n" + template


class _ChatTemplate:
    """Finds the assistant's tokens in the rendered turns, as few templates mark them."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    @functools.cached_property
    def _template(self) -> str:
        return _with_fixed_date(self.tokenizer.get_chat_template())

    def _text(self, turns: list[Turn], place: str, prompt: bool = False) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    chat_template=self._template,
                )
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise InputError(f"{place}: the chat template refuses this row: {error}") from None

    def prompt(self, words: str, place: str) -> list[int]:
        text = self._text([Turn("user", words)], place, prompt=True)
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _span(self, turns: list[Turn], index: int, text: str, place: str) -> slice:
        """Where an assistant's turn stands in the whole text, with what closes it."""
        before = self._text(turns[:index], place, prompt=True) if index else None
        through = self._text(turns[: index + 1], place)
        if before is not None and text.startswith(through) and through.startswith(before):
            return slice(len(before), len(through))
        # Some templates, such as Qwen3's, write a turn differently once another follows it.
        marked = [*turns[:index], Turn("assistant", MARK), *turns[index + 1 :]]
        head, found, tail = self._text(marked, place).partition(MARK)
        if not (found and text.endswith(tail)):
            raise InputError(
                f"{place}: the chat template does not show where the assistant's turn stands"
            )
        closing = self._text(marked[: index + 1], place).partition(MARK)[2]
        start = before if before is not None and text.startswith(before) else head
        end = len(text) - len(tail) + _shared(closing, tail)
        return slice(_shared(start, text), end)

    def render(self, turns: list[Turn], place: str) -> Rendered:
        if not turns:
            return [], []
        text = self._text(turns, place)
        spoken = np.zeros(len(text) + 1, bool)
        for index, turn in enumerate(turns):
            if turn.role == "assistant":
                spoken[self._span(turns, index, text, place)] = True
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        mask = [bool(spoken[start:end].any()) for start, end in encoded["offset_mapping"]]
        return encoded["input_ids"], mask
