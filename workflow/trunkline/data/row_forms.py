"""A row of fine-tuning data as conversations. A field that bears on them is used or refused."""

from collections.abc import Iterator
from typing import Any

from trunkline.base.errors import InputError
from trunkline.data.documents import text_of
from trunkline.data.messages import Row, functions_in, objects, truth_of, turn_of
from trunkline.data.turns import TEXT, Conversation, Turn
from trunkline.spec.recipes import RowChoice

# The fields that tell a row's form, in the order in which they are tried.
FORMS = ("messages", "prompt", "conversations", "instruction", "text", "chosen")
SYSTEM = ("system", "system_prompt")
LABELS, WEIGHTS = ("label", "kto_tag"), ("weight", "sample_weight")
# Labels that may mark a bad answer, and may as well name a class.
DOUBTFUL_LABELS = {"0", "0.0", "-1", "no", "bad", "negative", "rejected", "wrong", "incorrect"}
UNREAD = ("image", "images", "audio", "audios", "video", "videos", "chat_template_kwargs")


def _refusal(key: str, cause: str, place: str) -> InputError:
    return InputError(
        f'{place}: "{key}" {cause}. To go on without it, add "ignore_fields: [{key}]".'
    )


def _without(value: Any, ignored: list[str]) -> Any:
    """A row without some fields, be they its own or those of its turns."""
    if isinstance(value, dict):
        return {key: _without(item, ignored) for key, item in value.items() if key not in ignored}
    return [_without(item, ignored) for item in value] if isinstance(value, list) else value


def _messages(row: Row, key: str, place: str) -> list[Turn]:
    return [turn_of(item, place) for item in objects(row, key, '"role" and "content"', place)]


def _side(row: Row, key: str, role: str, place: str) -> list[Turn]:
    """A field that holds one turn's words, one turn, or several."""
    if isinstance(row.get(key), list):
        return _messages(row, key, place)
    if isinstance(row.get(key), dict):
        return [turn_of(row[key], place)]
    return [Turn(role, text_of(row, key, place))]


def _answer(row: Row, key: str, place: str) -> list[Turn]:
    """The answer under `key`. A preference pair has none there."""
    is_pair = row.get(key) is None and row.get("chosen") is not None
    return [] if is_pair else _side(row, key, "assistant", place)


def _instances(row: Row, place: str) -> Iterator[list[Turn]]:
    """An instruction's conversations. Alpaca's rows have one, and Self-Instruct's a list."""
    instruction = text_of(row, "instruction", place)
    cases = [row]
    if row.get("instances") is not None:
        cases = objects(row, "instances", '"input" and "output"', place)
    for case in cases:
        given = [text_of(case, key, place) for key in ("input", "context") if case.get(key)]
        answer = _answer(case, "response" if "response" in case else "output", place)
        yield [Turn("user", "\n\n".join([instruction, *given])), *answer]


def _form(row: Row, choice: RowChoice, place: str) -> str:
    if choice.prompt_field or choice.completion_field:
        return "prompt"
    if choice.messages_field or choice.text_field:
        return "messages" if choice.messages_field else "text"
    # A table of several forms has nulls where a row has none.
    form = next((name for name in FORMS if row.get(name) is not None), None)
    if form is None or (form == "chosen" and not isinstance(row[form], list)):
        raise InputError(
            f'{place}: expected "messages", or "prompt" and "completion", or "text". It has: '
            f"{', '.join(row) or 'none'}. Name the fields with "
            '"prompt_field" and "completion_field".'
        )
    return form


def _own_turns(row: Row, form: str, choice: RowChoice, place: str) -> list[list[Turn]]:
    if form == "prompt":
        asked = _side(row, choice.prompt_field or "prompt", "user", place)
        if choice.completion_field:
            return [asked + _side(row, choice.completion_field, "assistant", place)]
        return [asked + _answer(row, "completion", place)]
    if form == "instruction":
        return list(_instances(row, place))
    return [_messages(row, choice.messages_field or form, place)]


def _with_chosen(turns: list[Turn], row: Row, place: str) -> list[Turn]:
    """A preference pair's prompt with its better answer, which may repeat that prompt."""
    if row.get("chosen") is None or isinstance(row["chosen"], bool):
        return turns
    chosen = _side(row, "chosen", "assistant", place)
    if turns and turns[-1].role == "assistant":
        if turns[-1:] != chosen[-1:]:
            raise _refusal("chosen", "is another answer than the row's own", place)
        return turns
    shared = next((n for n in range(len(chosen), 0, -1) if turns[-n:] == chosen[:n]), 0)
    return chosen if chosen[-1 - len(turns) : -1] == turns else turns + chosen[shared:]


def _history(row: Row, place: str) -> list[Turn]:
    history = row.get("history") or []
    if isinstance(history, list) and all(isinstance(item, dict) for item in history):
        return [turn_of(item, place) for item in history]
    pairs = history if isinstance(history, list) else [history]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise _refusal("history", "must be a list of [question, answer] pairs, or of turns", place)
    sides = (side for pair in history for side in zip(("user", "assistant"), pair, strict=True))
    return [Turn(role, text_of({"history": words}, "history", place)) for role, words in sides]


def _with_opening(turns: list[Turn], row: Row, place: str) -> list[Turn]:
    """The turns after the row's system prompt and its history."""
    system = [turn for turn in turns[:1] if turn.role == "system"]
    rest = _history(row, place) + turns[len(system) :]
    for key in filter(row.get, SYSTEM):
        given = [Turn("system", text_of(row, key, place))]
        if system not in ([], given):
            raise _refusal(key, "differs from the row's other system prompt", place)
        system = given
    return system + rest


def _with_reasoning(turns: list[Turn], row: Row, place: str) -> list[Turn]:
    key = "reasoning_content"
    if not row.get(key):
        return turns
    reasoning = text_of(row, key, place)
    if not (turns and turns[-1].role == "assistant" and turns[-1].reasoning in ("", reasoning)):
        raise _refusal(key, "belongs to no answer of the row", place)
    return [*turns[:-1], turns[-1]._replace(reasoning=reasoning)]


def _is_bad(row: Row, place: str) -> bool:
    """Whether a row is marked as an answer not to give."""
    marks = []
    for key in (*LABELS, "chosen"):
        word = str(row.get(key)).strip().lower()
        if key in LABELS and word in DOUBTFUL_LABELS:
            cause = f'is "{word}", which may mark a bad answer. If so, write true and false'
            raise _refusal(key, cause, place)
        marks.append(word == "false" if key in LABELS else row.get(key) is False)
    for key in WEIGHTS:
        truth = True if row.get(key) is None else truth_of(row[key])
        if truth is None:
            raise _refusal(key, f"is {row[key]!a}, and a row can only have 0 or 1", place)
        marks.append(not truth)
    return any(marks)


def _only_the_last(turns: list[Turn]) -> list[Turn]:
    last = max((at for at, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    return [turn._replace(learned=False) for turn in turns[:last]] + turns[last:]


def read_row(row: Row, choice: RowChoice, place: str) -> Iterator[Conversation]:
    row = _without(row, choice.ignore_fields) if choice.ignore_fields else row
    form = _form(row, choice, place)
    if form == "text":
        yield Conversation(place, [Turn(TEXT, text_of(row, choice.text_field or "text", place))])
        return
    # A field that the study names for another part is that, and nothing else.
    named = (choice.prompt_field, choice.completion_field, choice.messages_field)
    others = {key: value for key, value in row.items() if key not in named}
    if choice.completion_field or choice.messages_field in ("chosen", "rejected"):
        others.pop("chosen", None)
    for key in filter(others.get, UNREAD):
        raise _refusal(key, "cannot be trained on", place)
    tools, is_bad = functions_in(others.get("tools"), "tools", place), _is_bad(others, place)
    for own in _own_turns(row, form, choice, place):
        turns = _with_chosen(own, others, place)
        turns = _with_reasoning(_with_opening(turns, others, place), others, place)
        as_released = [Turn(turn.role, turn.content, answers=turn.answers) for turn in own]
        is_corrected = bool(tools) or is_bad or turns != as_released
        turns = _only_the_last(turns) if choice.last_turn_only else turns
        yield Conversation(place, turns, tools, is_bad, is_corrected)
