"""A conversation in a model's own chat template, with the tokens that are targets."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import InputError
from trunkline.data.turns import Conversation, Turn
from trunkline.spec.recipes import TEMPLATE_DATE

# A conversation's tokens, and for each whether it is a target.
Rendered = tuple[list[int], list[bool]]
# Stands for a turn's content, to see where a template puts it. No text has these characters.
MARK = "\ufdd0\ufdd1"
DATE_LETTERS = "aAbBdeFHIjmMpSTuwyY"
TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
# For each part that a template may have no place for, a conversation with this word in that part.
PROBE = "probe_of_a_part"
ASKED, ANSWERED = Turn("user", "a"), Turn("assistant", "b")
FUNCTION = {"name": PROBE, "description": "c", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "012345678", "type": "function", "function": {"name": PROBE, "arguments": {}}}
PROBES = {
    "system": Conversation("", [Turn("system", PROBE), ASKED, ANSWERED]),
    "reasoning": Conversation("", [ASKED, ANSWERED._replace(reasoning=PROBE)]),
    "calls": Conversation("", [ASKED, Turn("assistant", "", calls=(CALL,))]),
    "tools": Conversation("", [ASKED, ANSWERED], ({"type": "function", "function": FUNCTION},)),
}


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


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content, **dict(turn.answers)}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning)
    return message | {"tool_calls": list(turn.calls)} if turn.calls else message


class ChatTemplate:
    """Takes the targets from a template's generation tags, and finds them where it has none."""

    def __init__(self, name: str | Path, **options: Any) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(name, **options)
        self._special = set(self.tokenizer.added_tokens_decoder)
        self._shows = functools.cache(self._probe)

    def _applied(self, row: Conversation, **options: Any) -> Any:
        tools = list(row.tools) or None
        try:
            template = _with_fixed_date(self.tokenizer.get_chat_template(tools=tools))
            messages = list(map(_message, row.turns))
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, **options
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise InputError(f"{row.place}: the chat template refuses this row: {error}") from None

    def _text(self, row: Conversation, turns: Sequence[Turn], prompt: bool = False) -> str:
        part = row._replace(turns=list(turns))
        return str(self._applied(part, tokenize=False, add_generation_prompt=prompt))

    def _probe(self, part: str) -> bool:
        try:
            return PROBE in self._text(PROBES[part], PROBES[part].turns)
        except InputError:
            return False

    def _as_shown(self, row: Conversation) -> Conversation:
        """A row with those of its parts in words that the template would drop."""
        turns, tools = row.turns, row.tools
        if any(turn.calls for turn in turns) and not self._shows("calls"):
            turns = [turn.with_calls_in_words() for turn in turns]
        if any(turn.reasoning for turn in turns) and not self._shows("reasoning"):
            turns = [turn.with_reasoning_in_words() for turn in turns]
        if tools and not self._shows("tools"):
            own = [turn.content for turn in turns[:1] if turn.role == "system"]
            system = Turn("system", "\n\n".join([*own, row.tools_in_words]))
            turns, tools = [system, *turns[len(own) :]], ()
        if turns[0].role == "system" and not self._shows("system"):
            part = "tools" if row.tools != tools else "system"
            raise InputError(f'{row.place}: the chat template has no place for "{part}"')
        return row._replace(turns=turns, tools=tools)

    def prompt(self, words: str, place: str) -> list[int]:
        text = self._text(Conversation(place, []), [Turn("user", words)], prompt=True)
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _span(self, row: Conversation, index: int, text: str) -> slice:
        """Where an assistant's turn stands in the whole text, with what closes it."""
        turns = row.turns
        before = self._text(row, turns[:index], prompt=True) if index else None
        through = self._text(row, turns[: index + 1])
        if before is not None and text.startswith(through) and through.startswith(before):
            return slice(len(before), len(through))
        # Some templates, such as Qwen3's, write a turn differently once another follows it.
        marked = [*turns[:index], Turn("assistant", MARK), *turns[index + 1 :]]
        head, found, tail = self._text(row, marked).partition(MARK)
        if not (found and text.endswith(tail)):
            raise InputError(
                f"{row.place}: the chat template does not show where the assistant's turn stands"
            )
        closing = self._text(row, marked[: index + 1]).partition(MARK)[2]
        start = before if before is not None and text.startswith(before) else head
        end = len(text) - len(tail) + _shared(closing, tail)
        return slice(_shared(start, text), end)

    def _found(self, row: Conversation, text: str, learned: bool) -> NDArray[np.bool_]:
        """The characters of the assistant's turns that are learned, or of those that are not."""
        spoken = np.zeros(len(text) + 1, bool)
        for index, turn in enumerate(row.turns):
            if turn.role == "assistant" and turn.learned == learned:
                spoken[self._span(row, index, text)] = True
        return spoken

    def _encoded(self, text: str) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)

    def _tokens_in(self, spoken: NDArray[np.bool_], text: str, encoded: Any) -> list[bool]:
        """The tokens with such a character. A special one needs its last, as many begin alike."""
        mask = []
        for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            length = len(text[start:end].rstrip()) if token in self._special else 0
            mask.append(bool(spoken[start + length - 1] if length else spoken[start:end].any()))
        return mask

    def _tagged(self, row: Conversation, text: str, encoded: Any) -> list[bool]:
        """What the template's tags mark, less each stretch that holds a turn not to learn."""
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        tagged = self._applied(row, **options)["assistant_masks"]
        unlearned = self._tokens_in(self._found(row, text, learned=False), text, encoded)
        mask: list[bool] = []
        for is_tagged, tokens in itertools.groupby(tagged):
            length = len(list(tokens))
            mask += [bool(is_tagged) and not any(unlearned[len(mask) :][:length])] * length
        return mask

    def render(self, row: Conversation) -> Rendered:
        if not row.turns:
            return [], []
        row = self._as_shown(row)
        text = self._text(row, row.turns)
        encoded = self._encoded(text)
        if TAG.search(self.tokenizer.get_chat_template(tools=list(row.tools) or None)):
            return encoded.input_ids, self._tagged(row, text, encoded)
        spoken = self._found(row, text, learned=True)
        return encoded.input_ids, self._tokens_in(spoken, text, encoded)

    def was_masked_otherwise(self, row: Conversation) -> bool:
        """Whether the first release, which marked any token that touched a turn, differs."""
        text = self._text(row, row.turns)
        spoken = self._found(row, text, learned=True)
        offsets = self._encoded(text).offset_mapping
        return [spoken[start:end].any() for start, end in offsets] != self.render(row)[1]
