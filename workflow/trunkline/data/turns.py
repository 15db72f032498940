"""A conversation as it is read, and as plain words for a model that has no form for its parts."""

import json
from typing import Any, NamedTuple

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
    # Of a tool's turn: its `name` and `tool_call_id`.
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
    # For a message.
    place: str
    turns: list[Turn]
    tools: tuple[dict[str, Any], ...] = ()
    # Whether its row marks it as an answer not to give.
    is_bad: bool = False
    # Whether the first release dropped a field of its row.
    is_corrected: bool = False

    @property
    def is_text(self) -> bool:
        return len(self.turns) == 1 and self.turns[0].role == TEXT

    @property
    def tools_in_words(self) -> str:
        return "\n".join(["<tools>", *map(_as_json, self.tools), "</tools>"])

    @property
    def plain_turns(self) -> list[Turn]:
        """Its turns with everything in their content, and its tools as a first turn."""
        tools = [Turn("tools", self.tools_in_words)] if self.tools else []
        return tools + [t.with_calls_in_words().with_reasoning_in_words() for t in self.turns]

    @property
    def text(self) -> str:
        return _as_text(self.plain_turns)

    @property
    def question(self) -> str:
        """All that comes before its last turn, or else that turn."""
        return _as_text(self.plain_turns[:-1]) or self.text


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_text(turns: list[Turn]) -> str:
    return "".join(f"{turn.role}:\n{turn.content}\n" for turn in turns)
