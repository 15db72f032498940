"""Rendering a conversation with a model's own chat template, and finding its targets.

The targets are the assistant's tokens. Few templates mark them with `{% generation %}` tags, so for
the others each turn is located by rendering the conversation up to it and through it. Tool calls,
tools and reasoning that a template would drop are written into the turns as text.

No template is trusted. A row is refused if any of its text is not in what the template made of it,
or if nothing that could be learnt marks the end of an answer.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import InputError
from trunkline.data.plain_chat import Rendered
from trunkline.data.turns import Conversation, Turn, as_message
from trunkline.spec.base import leaves
from trunkline.spec.recipes import TEMPLATE_DATE

# Stands for a turn's content, to see where a template puts it. No text has these characters.
MARK = "\ufdd0\ufdd1"
DATE_LETTERS = "aAbBdeFHIjmMpSTuwyY"
TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
THINK_TAGS = re.compile("</?think>")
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
    """Measure the common prefix of two texts."""
    unequal = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def with_fixed_date(template: str) -> str:
    """Make today `TEMPLATE_DATE` in a template.

    This takes a macro, since Transformers lets no function be passed in.
    """
    if "strftime_now" not in template or template.startswith("{% macro strftime_now"):
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in DATE_LETTERS]
    filled = "".join(f".replace('{code}', '{TEMPLATE_DATE.strftime(code)}')" for code in codes)
    # The new line goes with the tag before it.
    return "{% macro strftime_now(text) %}{{ text" + filled + " }}{% endmacro %}\n" + template


def _has(text: str, part: str) -> bool:
    """Say whether a text has all the words of a part in order. A template may trim or escape it."""
    if part.strip() in text:
        return True
    at = 0
    for word in re.findall(r"\w+", THINK_TAGS.sub(" ", part)):
        at = text.find(word, at)
        if at < 0:
            return False
        at += len(word)
    return True


def _parts(row: Conversation) -> Iterator[tuple[str, str]]:
    """Yield each text of a row that the model has to see, after its name for a message."""
    yield from (('"tools"', tool["function"]["name"]) for tool in row.tools)
    for number, turn in enumerate(row.turns, 1):
        whose = f"turn {number} ({turn.role})"
        is_context = turn.role == "assistant" and not turn.learned
        # A model that is asked again does not see what it thought before, either.
        yield whose, turn.content.rpartition("</think>")[2] if is_context else turn.content
        yield f"the reasoning of {whose}", "" if is_context else turn.reasoning
        for call in turn.calls:
            values = leaves(call["function"]).values()
            yield from ((f"a call of {whose}", text) for text in values if isinstance(text, str))


def _with_marks(row: Conversation) -> Conversation:
    """Put a word of its own in the place of each text, since a short one can occur by chance."""

    def marked(number: int, turn: Turn) -> Turn:
        call = CALL | {"function": {"name": f"{PROBE}_call_{number}_", "arguments": {}}}
        return turn._replace(
            content=turn.content.strip() and f"{PROBE}_content_{number}_",
            reasoning=turn.reasoning.strip() and f"{PROBE}_reasoning_{number}_",
            calls=(call,) * len(turn.calls),
        )

    return row._replace(turns=list(itertools.starmap(marked, enumerate(row.turns))))


class Ending(NamedTuple):
    """How a template ends an answer."""

    # The text after the last answer of a conversation.
    closing: str
    # Where that is blank: the special token that opens the next turn, and so ends this one.
    by_the_next: str | None


class ChatTemplate:
    """Takes the targets from a template's generation tags, and finds them where it has none."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._special = set(tokenizer.added_tokens_decoder)
        self._shows, self._ending = functools.cache(self._probe), functools.cache(self._ending_of)
        # The sequences of roles and parts of which nothing is dropped.
        self._kept_shapes: set[str] = set()

    @classmethod
    def load(cls, name: str | Path, **options: Any) -> Self:
        from transformers import AutoTokenizer

        return cls(AutoTokenizer.from_pretrained(name, **options))

    def _applied(self, row: Conversation, **options: Any) -> Any:
        tools = list(row.tools) or None
        try:
            template = with_fixed_date(self.tokenizer.get_chat_template(tools=tools))
            messages = list(map(as_message, row.turns))
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, **options
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise InputError(f"{row.place}: the chat template refuses this row: {error}") from None

    def _text(self, row: Conversation, turns: Sequence[Turn], prompt: bool = False) -> str:
        part = row._replace(turns=list(turns))
        return str(self._applied(part, tokenize=False, add_generation_prompt=prompt))

    def _probe(self, part: str) -> bool:
        """Say whether the template renders a part of a conversation, by its key in `PROBES`."""
        try:
            return PROBE in self._text(PROBES[part], PROBES[part].turns)
        except InputError:
            return False

    def _as_shown(self, row: Conversation) -> Conversation:
        """Write the parts of a row that the template would drop into its turns, as text."""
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

    def _check_kept(self, row: Conversation, text: str, prompt: bool = False) -> None:
        """Refuse a row of which the template has dropped anything."""
        marked = _with_marks(row)
        shape, rendered = repr((marked.turns, bool(row.tools), prompt)), [(row, text)]
        if shape not in self._kept_shapes:
            rendered.append((marked, self._text(marked, marked.turns, prompt)))
        for each, shown in rendered:
            for name, _ in (part for part in _parts(each) if not _has(shown, part[1])):
                raise InputError(
                    f"{row.place}: the chat template drops text from {name}, so the model would "
                    "never see it. Use a template that keeps it, or take it out of the row. If it "
                    'is the reasoning before an earlier answer, add "last_turn_only: true".'
                )
        self._kept_shapes.add(shape)

    def shown(self, row: Conversation, prompt: bool = False) -> tuple[Conversation, str]:
        """Give a row as the template can take it, and its text, in which nothing is lacking."""
        row = self._as_shown(row)
        text = self._text(row, row.turns, prompt)
        self._check_kept(row, text, prompt)
        return row, text

    def prompt(self, row: Conversation) -> list[int]:
        """Tokenize some turns, and what opens the answer to them."""
        return list(self._encoded(self.shown(row, prompt=True)[1]).input_ids)

    def _specials(self, text: str) -> list[int]:
        return [token for token in self._encoded(text).input_ids if token in self._special]

    def _ending_of(self, next_role: str) -> Ending:
        turns = [ASKED, Turn("assistant", MARK)]
        closing = self._text(Conversation("", []), turns).partition(MARK)[2]
        if closing.strip():
            return Ending(closing, None)
        rest = self._text(Conversation("", []), [*turns, Turn(next_role, "c")]).partition(MARK)[2]
        first = map(self.tokenizer.convert_ids_to_tokens, self._specials(rest)[:1])
        return Ending(closing, next((t for t in first if rest.lstrip().startswith(t)), None))

    def stop_tokens(self) -> list[int]:
        """List the special tokens with which an answer ends, with a call or without."""
        closing, by_the_next = self._ending("user")
        stops = self._specials(by_the_next or closing)[:1]
        if self._shows("calls"):
            text = self._text(PROBES["calls"], PROBES["calls"].turns)
            after_a_call = self._ending("tool").by_the_next or text.rpartition(PROBE)[2]
            stops += self._specials(after_a_call)[-1:]
        return list(dict.fromkeys(stops))

    @functools.cached_property
    def _earlier_closing(self) -> str:
        """The token that ends an earlier answer, if it is not the last one's, as in gpt-oss."""
        turns, closing = [ASKED, Turn("assistant", MARK), ASKED], self._ending("user").closing
        rest = self._text(Conversation("", []), turns).partition(MARK)[2]
        token = "".join(self.tokenizer.convert_ids_to_tokens(self._specials(rest)[:1]))
        return token if self._specials(closing) and token not in closing else ""

    def _span(self, row: Conversation, index: int, text: str) -> slice:
        """Locate an assistant's turn in the whole text, with the tokens that close it."""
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
        end = len(text) - len(tail) + _shared(self._earlier_closing or closing, tail)
        return slice(_shared(start, text), end)

    def _found(self, row: Conversation, text: str, learned: bool) -> NDArray[np.bool_]:
        """Mark the characters of the assistant's learned turns, or of its other turns."""
        spoken = np.zeros(len(text) + 1, bool)
        for index, turn in enumerate(row.turns):
            if turn.role == "assistant" and turn.learned == learned:
                spoken[self._span(row, index, text)] = True
        return spoken

    def _encoded(self, text: str) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)

    def _tokens_in(self, spoken: NDArray[np.bool_], text: str, encoded: Any) -> list[bool]:
        """Mark each token that has a character which `spoken` marks.

        For a special token only the last character counts, since many of them begin alike.
        """
        mask = []
        for token, (start, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True):
            length = len(text[start:end].rstrip()) if token in self._special else 0
            mask.append(bool(spoken[start + length - 1] if length else spoken[start:end].any()))
        return mask

    def _tagged(self, row: Conversation, text: str, encoded: Any) -> list[bool]:
        """Take the mask from the template's tags, less each span with a turn not to learn."""
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        tagged = self._applied(row, **options)["assistant_masks"]
        unlearned = self._tokens_in(self._found(row, text, learned=False), text, encoded)
        mask: list[bool] = []
        for is_tagged, tokens in itertools.groupby(tagged):
            length = len(list(tokens))
            mask += [bool(is_tagged) and not any(unlearned[len(mask) :][:length])] * length
        return mask

    def _first_mask(self, row: Conversation, text: str, encoded: Any) -> list[bool]:
        if TAG.search(self.tokenizer.get_chat_template(tools=list(row.tools) or None)):
            return self._tagged(row, text, encoded)
        return self._tokens_in(self._found(row, text, learned=True), text, encoded)

    @functools.cached_property
    def _learns_its_closing(self) -> bool:
        """Whether a token after an answer's own text is a target, as the template has it."""
        row = Conversation("", [ASKED, Turn("assistant", PROBE)])
        text = self._text(row, row.turns)
        encoded, end = self._encoded(text), text.rfind(PROBE) + len(PROBE)
        targets = itertools.compress(encoded.offset_mapping, self._first_mask(row, text, encoded))
        return any(text[max(start, end) : stop].strip() for start, stop in targets)

    def _with_ends(self, row: Conversation, text: str, mask: list[bool]) -> Rendered:
        """Make targets of the tokens from each learnt answer's last one up to the end of its turn.

        In some templates, such as GLM's, that is the token which opens the next turn.
        """
        spans = [self._span(row, at, text) for at, turn in enumerate(row.turns) if turn.is_target]
        is_open = not self._ending("user").closing.strip()
        if is_open and spans:
            last = row.turns[-1]
            token = self._ending("tool" if last.calls else "user").by_the_next
            if not token:
                raise InputError(
                    f"{row.place}: the chat template ends an answer with no token, so the model "
                    'would never learn to stop. Add "{{ eos_token }}" to it, after the answer.'
                )
            text += token if last.is_target else ""
        encoded = self._encoded(text)
        ids, starts = encoded.input_ids, [start for start, _ in encoded.offset_mapping]
        mask = mask + [False] * (len(ids) - len(mask))
        for span in spans:
            first, stop = (bisect.bisect_left(starts, at) for at in (span.start, span.stop))
            first = max((at for at in range(first, stop) if mask[at]), default=first)
            if is_open:
                special = (at for at in range(stop, len(ids)) if ids[at] in self._special)
                stop = next(special, stop - 1) + 1
            mask[first:stop] = [True] * (stop - first)
        return ids, mask

    def render(self, row: Conversation) -> Rendered:
        if not row.turns:
            return [], []
        row, text = self.shown(row)
        encoded = self._encoded(text)
        mask = self._first_mask(row, text, encoded)
        if self._learns_its_closing:
            return encoded.input_ids, mask
        return self._with_ends(row, text, mask)

    def reading_of(self, row: Conversation) -> int:
        """Find the version of the reader that first gave a row the targets that it has now."""
        _, mask = self.render(row)
        has_earlier = any(turn.is_target and not turn.calls for turn in row.turns[:-1])
        is_tagged = TAG.search(self.tokenizer.get_chat_template(tools=list(row.tools) or None))
        if not self._learns_its_closing or (
            has_earlier and not is_tagged and self._earlier_closing
        ):
            return 3
        # The first took any token that touches a turn.
        text = self._text(row, row.turns)
        spoken, offsets = self._found(row, text, True), self._encoded(text).offset_mapping
        return 1 if [spoken[start:end].any() for start, end in offsets] == mask else 2
