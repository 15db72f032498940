"""Conversations and their turns, and reading one message of a row as a turn.

`turn_of` takes OpenAI's and ShareGPT's forms of a message, with its reasoning, its tool calls and
any flag that keeps it out of the loss. For a chat template that has no place for reasoning, calls
or tools, a turn or a conversation can write them as plain text.
"""

import functools
import json
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from trunkline.base.errors import InputError
from trunkline.data.documents import missing_field, text_of

# The role of the one turn of a row of plain text.
TEXT = "text"


class Turn(NamedTuple):
    role: str
    content: str
    # Whether it is a target, if it is the assistant's.
    learned: bool = True
    reasoning: str = ""
    # In the form of OpenAI's `tool_calls`, with each call's arguments as an object.
    calls: tuple[dict[str, Any], ...] = ()
    # The `name` and `tool_call_id` of a tool's turn.
    answers: tuple[tuple[str, str], ...] = ()

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.learned

    def with_calls_in_words(self) -> "Turn":
        calls = (f"<tool_call>\n{_as_json(call['function'])}\n</tool_call>" for call in self.calls)
        return self._replace(content="\n".join(filter(None, [self.content, *calls])), calls=())

    def with_reasoning_in_words(self) -> "Turn":
        thought = f"<think>\n{self.reasoning}\n</think>\n\n" if self.reasoning else ""
        return self._replace(content=thought + self.content, reasoning="")


class Conversation(NamedTuple):
    # Its file and line, for error messages.
    place: str
    turns: list[Turn]
    tools: tuple[dict[str, Any], ...] = ()
    # Whether its row marks it as an answer not to give.
    is_bad: bool = False
    # The version of the reader that first read its row as it is read now.
    reading: int = 1

    @property
    def is_text(self) -> bool:
        return len(self.turns) == 1 and self.turns[0].role == TEXT

    @property
    def tools_in_words(self) -> str:
        return "\n".join(["<tools>", *map(_as_json, self.tools), "</tools>"])

    @property
    def plain_turns(self) -> list[Turn]:
        """The turns with all their fields written into their content, after one for any tools."""
        tools = [Turn("tools", self.tools_in_words)] if self.tools else []
        return tools + [t.with_calls_in_words().with_reasoning_in_words() for t in self.turns]

    @property
    def text(self) -> str:
        return _as_text(self.plain_turns)

    @property
    def question(self) -> str:
        """All that comes before its last turn, or else that turn."""
        return _as_text(self.plain_turns[:-1]) or self.text


@functools.cache
def _adapter() -> TypeAdapter[Conversation]:
    return TypeAdapter(Conversation)


def stored_conversation(row: Conversation) -> list[Any]:
    """Convert a conversation to JSON, from which `conversation_from` makes it again."""
    return list(_adapter().dump_python(row, mode="json"))


def conversation_from(stored: list[Any]) -> Conversation:
    return _adapter().validate_python(stored)


def as_message(turn: Turn) -> dict[str, Any]:
    """Write a turn as a chat template takes it."""
    message: dict[str, Any] = {"role": turn.role, "content": turn.content, **dict(turn.answers)}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning)
    return message | {"tool_calls": list(turn.calls)} if turn.calls else message


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_text(turns: list[Turn]) -> str:
    return "".join(f"{turn.role}:\n{turn.content}\n" for turn in turns)


# One message of a row as a turn: its role, its parts, its reasoning, its calls and its weight.

Row = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool")
# ShareGPT's role for a turn that is nothing but a call.
CALL = "function_call"
OTHER_ROLES = {"human": "user", "gpt": "assistant", CALL: "assistant", "developer": "system"}
OTHER_ROLES |= dict.fromkeys(("observation", "function", "ipython"), "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
# Fields that say whether a turn is learned, each with the value for yes.
SWITCHES = {"weight": True, "train": True, "training": True, "loss": True, "masked": False}
PARTLY_LEARNED = ("train_detail", "training_detail", "message_field_training_detail")
TRUTHS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def truth_of(value: Any) -> bool | None:
    """Read a yes or no as people write one, or return None if this is neither."""
    return TRUTHS.get(str(value).strip().lower())


def objects(row: Row, key: str, fields: str, place: str) -> list[Row]:
    if key not in row:
        raise missing_field(row, key, place)
    items = row[key]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise InputError(f'{place}: "{key}" must be a list of objects with {fields}')
    return items


def _without_nulls(value: Any) -> Any:
    """Drop null fields, since a table gives each object the fields of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _decoded(value: Any, key: str, place: str) -> Any:
    """Decode a value that may stand in the row as JSON text."""
    try:
        found = json.loads(value) if isinstance(value, str) else _without_nulls(value)
        json.dumps(found, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError):
        raise InputError(f'{place}: "{key}" is not JSON: {str(value)[:40]!a}') from None
    return found


def functions_in(value: Any, key: str, place: str) -> tuple[Row, ...]:
    """Bring tools or calls into OpenAI's form. One may stand alone, or lack its wrapping."""
    found = _decoded(value, key, place) if value else []
    wrapped = []
    for item in found if isinstance(found, list) else [found]:
        function = item.get("function", item) if isinstance(item, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise InputError(f'{place}: each of "{key}" must be an object with a "name"')
        wrapped.append(item if "function" in item else {"type": "function", "function": item})
    return tuple(wrapped)


def _calls(value: Any, key: str, place: str) -> tuple[Row, ...]:
    calls = []
    for call in functions_in(value, key, place):
        function = call["function"]
        given = function.get("arguments") or function.get("parameters") or {}
        arguments = _decoded(given, f"{key}.arguments", place)
        calls.append(call | {"function": {"name": function["name"], "arguments": arguments}})
    return tuple(calls)


def _parts(message: Row, key: str, place: str) -> tuple[str, str]:
    """Split a message's content into its text and its reasoning."""
    if not isinstance(message.get(key), list):
        return text_of(message, key, place), ""
    words, thoughts = [], []
    for part in objects(message, key, '"text"', place):
        kind = part.get("type") or "text"
        if kind in REASONING:
            thoughts.append(text_of(part, kind if part.get(kind) else "text", place))
        elif "text" in str(kind) or part.get("text") is not None:
            words.append(text_of(part, "text", place))
        else:
            raise InputError(
                f'{place}: "{key}" has a part of the type "{kind}". Only text is read.'
            )
    return "".join(words), "".join(thoughts)


def _is_learned(message: Row, role: str, place: str) -> bool:
    learned = True
    for key in filter(message.get, PARTLY_LEARNED):
        raise InputError(
            f'{place}: "{key}" makes only a part of a turn a target, and a turn is learnt whole or '
            f'not at all. To learn all of it, add "ignore_fields: [{key}]".'
        )
    for key, yes in SWITCHES.items():
        if message.get(key) is None:
            continue
        truth = truth_of(message[key])
        if truth is None:
            raise InputError(f'{place}: a turn\'s "{key}" must be 0 or 1, not {message[key]!a}')
        if truth == yes and role != "assistant":
            raise InputError(
                f'{place}: "{key}" makes a turn of "{role}" a target, and only the assistant\'s '
                f'can be. To go on without it, add "ignore_fields: [{key}]".'
            )
        learned = learned and (truth == yes or role != "assistant")
    return learned


def turn_of(message: Row, place: str) -> Turn:
    """Check one message of a conversation, and read it as a turn."""
    speaker, words = ("from", "value") if message.get("from") else ("role", "content")
    written = text_of(message, speaker, place).strip().lower()
    role = OTHER_ROLES.get(written, written)
    if role not in ROLES:
        raise InputError(f'{place}: unknown role "{role}". Use {", ".join(ROLES)}.')
    learned = _is_learned(message, role, place)
    if written == CALL:
        return Turn(role, "", learned, calls=_calls(text_of(message, words, place), CALL, place))
    key = "tool_calls" if message.get("tool_calls") else CALL
    calls = _calls(message.get(key), key, place)
    reasoning = next((text_of(message, key, place) for key in REASONING if message.get(key)), "")
    if role == "tool" and isinstance(message.get(words), dict):
        content = json.dumps(_decoded(message[words], words, place), ensure_ascii=False)
    elif calls and message.get(words) is None:
        content = ""
    else:
        content, thoughts = _parts(message, words, place)
        reasoning += thoughts
    if (calls or reasoning) and role != "assistant":
        what = key if calls else REASONING[0]
        raise InputError(f'{place}: a turn of "{role}" has "{what}", which is the assistant\'s')
    names = ("name", "tool_call_id") if role == "tool" else ()
    answers = tuple((name, str(message[name])) for name in names if message.get(name))
    return Turn(role, content, learned, reasoning, calls, answers)
