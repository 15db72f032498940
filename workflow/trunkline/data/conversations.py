"""Reading fine-tuning data as conversations: from rows, plain text, or Python's functions.

`read_row` tells a row's form by its fields: messages, prompt and completion, ShareGPT, Alpaca, a
preference pair or text. It then adds the system prompt, history, reasoning and tools. A field that
bears on the conversation is either used or refused, and never dropped silently.
"""

import ast
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.data.documents import (
    json_list_or_rows,
    missing_field,
    parquet_rows,
    passages,
    python_source,
    text_of,
)
from trunkline.data.turns import (
    TEXT,
    Conversation,
    Row,
    Turn,
    functions_in,
    objects,
    truth_of,
    turn_of,
)
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import SourceFile
from trunkline.spec.recipes import RowChoice, Rows

# The fields that tell a row's form, in the order in which they are tried.
FORMS = ("messages", "prompt", "conversations", "instruction", "text", "chosen")
INPUTS, COMPLETIONS = ("input", "context"), ("completion", "response")
QUESTIONS = ("prompt", "question", "problem", "instruction", "messages", "conversations")
ANSWERS = ("answer", "solution", "ground_truth", *COMPLETIONS, "output")
SYSTEM = ("system", "system_prompt")
LABELS, WEIGHTS = ("label", "kto_tag"), ("weight", "sample_weight")
# Labels that may mark a bad answer, and may as well name a class.
DOUBTFUL_LABELS = {"0", "0.0", "-1", "no", "bad", "negative", "rejected", "wrong", "incorrect"}
UNREAD = ("image", "images", "audio", "audios", "video", "videos", "chat_template_kwargs")


def _refusal(key: str, cause: str, place: str) -> InputError:
    return InputError(
        f'{place}: "{key}" {cause}. To go on without it, add "ignore_fields: [{key}]".'
    )


def without(value: Any, ignored: list[str]) -> Any:
    """Remove the ignored fields from a row, and from its turns too."""
    if isinstance(value, dict):
        return {key: without(item, ignored) for key, item in value.items() if key not in ignored}
    return [without(item, ignored) for item in value] if isinstance(value, list) else value


def _messages(row: Row, key: str, place: str) -> list[Turn]:
    return [turn_of(item, place) for item in objects(row, key, '"role" and "content"', place)]


def _side(row: Row, key: str, role: str, place: str) -> list[Turn]:
    """Read a field that holds one turn's words, one turn, or several."""
    if isinstance(row.get(key), list):
        return _messages(row, key, place)
    if isinstance(row.get(key), dict):
        return [turn_of(row[key], place)]
    return [Turn(role, text_of(row, key, place))]


def _answer(row: Row, key: str, place: str) -> list[Turn]:
    """Read the answer under `key`. A preference pair has none there."""
    is_pair = row.get(key) is None and row.get("chosen") is not None
    return [] if is_pair else _side(row, key, "assistant", place)


def _instances(row: Row, place: str) -> Iterator[list[Turn]]:
    """Yield an instruction's conversations: one for Alpaca, and several for Self-Instruct."""
    instruction = text_of(row, "instruction", place)
    cases = [row]
    if row.get("instances") is not None:
        cases = objects(row, "instances", '"input" and "output"', place)
    for case in cases:
        given = [text_of(case, key, place) for key in ("input", "context") if case.get(key)]
        answer = _answer(case, "response" if "response" in case else "output", place)
        yield [Turn("user", "\n\n".join([instruction, *given])), *answer]


def _first_given(row: Row, names: Sequence[str], place: str) -> str | None:
    """Find the first of these fields that has a value. Refuse a row that has only nulls there."""
    # A table of several forms has nulls where a row has none.
    given = next((name for name in names if row.get(name) is not None), None)
    for name in (name for name in names if name in row and given is None):
        raise InputError(f'{place}: "{name}" is null')
    return given


def _form(row: Row, choice: RowChoice, place: str) -> str:
    if choice.prompt_field or choice.completion_field:
        return "prompt"
    if choice.messages_field or choice.text_field:
        return "messages" if choice.messages_field else "text"
    form = _first_given(row, FORMS, place)
    if form == "chosen" and not isinstance(row[form], list):
        raise InputError(
            f'{place}: "chosen" answers no "prompt". If another field has the question, name it '
            'with "prompt_field".'
        )
    if form is None:
        raise InputError(
            f'{place}: expected "messages", or "prompt" and "completion", or "text". It has: '
            f"{', '.join(row) or 'none'}. Name the fields with "
            '"prompt_field" and "completion_field".'
        )
    return form


def _asked(row: Row, choice: RowChoice, place: str) -> list[Turn]:
    """Read a prompt, with any input that belongs to it. Earlier answers in it are not learnt."""
    key = choice.prompt_field or "prompt"
    asked = [
        turn._replace(learned=turn.role != "assistant") for turn in _side(row, key, "user", place)
    ]
    for other in (name for name in INPUTS if name not in (key, choice.completion_field)):
        given = row.get(other)
        if isinstance(given, str) and not any(given.strip() in turn.content for turn in asked):
            if key != "instruction" or len(asked) != 1:
                raise _refusal(other, f'may belong to the prompt, and "{key}" lacks it', place)
            asked = [Turn("user", f"{asked[0].content}\n\n{text_of(row, other, place)}")]
    return asked


def _own_turns(row: Row, form: str, choice: RowChoice, place: str) -> list[list[Turn]]:
    if form == "prompt":
        asked = _asked(row, choice, place)
        if choice.completion_field:
            return [asked + _side(row, choice.completion_field, "assistant", place)]
        key = next((name for name in COMPLETIONS if row.get(name) is not None), None)
        if key is None and row.get("chosen") is None and "completion" not in row:
            missing = missing_field(row, "completion", place)
            raise InputError(f'{missing} Name the answer\'s field with "completion_field".')
        return [asked + _answer(row, key or "completion", place)]
    if form == "instruction":
        return list(_instances(row, place))
    return [_messages(row, choice.messages_field or form, place)]


def _said(turns: list[Turn]) -> list[Turn]:
    """Leave out which turns are learnt, so that turns can be compared by what they say."""
    return [turn._replace(learned=True) for turn in turns]


def _with_chosen(turns: list[Turn], row: Row, place: str) -> list[Turn]:
    """Append a preference pair's chosen answer, which may repeat the prompt, to the turns."""
    if row.get("chosen") is None or isinstance(row["chosen"], bool):
        return turns
    chosen = _side(row, "chosen", "assistant", place)
    if turns and turns[-1].role == "assistant":
        if _said(turns[-1:]) != _said(chosen[-1:]):
            raise _refusal("chosen", "is another answer than the row's own", place)
        return turns
    asked, answered = _said(turns), _said(chosen)
    if answered[-1 - len(turns) : -1] == asked:
        return [*chosen[: -1 - len(turns)], *turns, *chosen[-1:]]
    shared = next((n for n in range(len(chosen), 0, -1) if asked[-n:] == answered[:n]), 0)
    return turns + chosen[shared:]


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
    """Put the row's system prompt and its history before the turns."""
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
    """Say whether a row's label or weight marks it as an answer not to give."""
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


def _reading_of(own: list[Turn], row: Row, form: str, choice: RowChoice, place: str) -> int:
    """Find the version of the reader that first read a row's own turns as they are read now."""
    if form == "prompt":
        then = _side(row, choice.prompt_field or "prompt", "user", place)
        now = own[: len(then)]
        # The second dropped a prompt's input, and learnt an earlier answer in it.
        if _said(now) != _said(then) if choice.last_turn_only else now != then:
            return 3
        own = then + own[len(then) :]
    return 1 if own == [Turn(t.role, t.content, answers=t.answers) for t in own] else 2


def read_row(row: Row, choice: RowChoice, place: str) -> Iterator[Conversation]:
    """Yield the conversations in one row, whatever its form."""
    row = without(row, choice.ignore_fields) if choice.ignore_fields else row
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
        reading = 2 if tools or is_bad or turns != own else 1
        reading = max(reading, _reading_of(own, row, form, choice, place))
        turns = _only_the_last(turns) if choice.last_turn_only else turns
        yield Conversation(place, turns, tools, is_bad, reading)


def _answer_text(row: Row, key: str, place: str) -> str:
    if type(row[key]) in (int, float):
        return str(row[key])
    return "".join(turn.content for turn in _side(row, key, "assistant", place)[-1:])


def question_and_answer(
    row: Row, prompt_field: str | None, answer_field: str | None, place: str
) -> tuple[Conversation, str | None]:
    """Read the turns that a model is to answer, and the right answer if the row has one."""
    key = prompt_field or _first_given(row, QUESTIONS, place)
    if key is None:
        missing = missing_field(row, "prompt", place)
        raise InputError(f'{missing} Name the question\'s field with "prompt_field".')
    for name in filter(row.get, UNREAD):
        raise InputError(f'{place}: "{name}" cannot be put to the model')
    names = [answer_field] if answer_field else ANSWERS
    answers = (_answer_text(row, name, place) for name in names if row.get(name) is not None)
    choice, answer = RowChoice(prompt_field=key, completion_field=answer_field), next(answers, None)
    turns = _with_opening(_asked(row, choice, place), row, place)
    if turns and turns[-1].role == "assistant":
        *turns, last = turns
        answer = last.content if answer is None else answer
    if not any(turn.content.strip() for turn in turns):
        raise InputError(f'{place}: "{key}" is empty')
    return Conversation(place, turns, functions_in(row.get("tools"), "tools", place)), answer


def _file_rows(file: SourceFile) -> Iterator[tuple[str, Row]]:
    return (parquet_rows if file.format == "parquet" else json_list_or_rows)(file.path)


def rows_in(job: DataJob) -> Iterator[tuple[str, Row]]:
    """Yield each row of a job's dataset or files, with its place for a message."""
    if not isinstance(job.recipe.corpus, Rows):
        return (row for file in job.files for row in _file_rows(file))
    # Planning seldom needs this, and it would slow every start.
    from trunkline.data.dataset_rows import dataset_rows

    return dataset_rows(job, job.recipe.corpus)


def conversations(
    files: Sequence[SourceFile], choice: RowChoice | None = None
) -> Iterator[Conversation]:
    for file in files:
        if file.format == "python":
            yield from (Conversation(file.path.name, turns) for turns in _functions(file.path))
        elif file.format == "text":
            texts = (text for text in passages(file.path) if text.strip())
            yield from (Conversation(file.path.name, [Turn(TEXT, text)]) for text in texts)
        else:
            for place, row in _file_rows(file):
                yield from read_row(row, choice or RowChoice(), place)


def conversations_of(job: DataJob) -> Iterator[Conversation]:
    choice = job.recipe.choice
    if job.recipe.corpus_is_files:
        return conversations(job.files, choice)
    return (found for place, row in rows_in(job) for found in read_row(row, choice, place))


def _functions(path: Path) -> Iterator[list[Turn]]:
    """Make a conversation of each function: its docstring asks, and its code answers."""
    source = python_source(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = ast.parse(source).body
    except SyntaxError:  # Some distributions ship templates among the library's files.
        return
    lines = source.split("\n")
    methods = [item for node in nodes if isinstance(node, ast.ClassDef) for item in node.body]
    for node in nodes + methods:
        if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
            continue
        docstring = ast.get_docstring(node)
        if not docstring:
            continue
        head = lines[node.lineno - 1 : node.body[0].lineno - 1]
        body = lines[node.body[0].end_lineno : node.end_lineno]
        request = docstring.encode(errors="replace").decode()
        answer = textwrap.dedent("\n".join(head + body))
        yield [Turn("user", request), Turn("assistant", answer)]
