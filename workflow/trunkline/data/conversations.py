"""Reading fine-tuning data: rows in the usual forms, plain text, or Python's functions."""

import ast
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.data.documents import (
    json_list_or_rows,
    missing_field,
    parquet_rows,
    passages,
    python_source,
    text_of,
)
from trunkline.spec.files import SourceFile
from trunkline.spec.recipes import RowChoice

ROLES = ("system", "user", "assistant", "tool")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# The role of the one turn of a row of plain text.
TEXT = "text"
# The fields that tell a row's form, in the order in which they are tried.
FORMS = ("messages", "prompt", "conversations", "instruction", "text")


class Turn(NamedTuple):
    role: str
    content: str


# With its place, for a message.
Conversation = tuple[str, list[Turn]]


def conversations(
    files: Sequence[SourceFile], choice: RowChoice | None = None
) -> Iterator[Conversation]:
    for file in files:
        if file.format == "python":
            yield from ((file.path.name, turns) for turns in _functions(file.path))
        elif file.format == "text":
            texts = (text for text in passages(file.path) if text.strip())
            yield from ((file.path.name, [Turn(TEXT, text)]) for text in texts)
        else:
            read = parquet_rows if file.format == "parquet" else json_list_or_rows
            yield from from_rows(read(file.path), choice or RowChoice())


def from_rows(
    rows: Iterable[tuple[str, dict[str, Any]]], choice: RowChoice
) -> Iterator[Conversation]:
    for place, row in rows:
        yield from ((place, turns) for turns in _read_row(row, choice, place))


def _read_row(row: dict[str, Any], choice: RowChoice, place: str) -> list[list[Turn]]:
    # A table of several forms has nulls where a row has none.
    form = next((name for name in FORMS if row.get(name) is not None), None)
    if choice.prompt_field or choice.completion_field:
        form = "prompt"
    elif choice.messages_field or choice.text_field:
        form = "messages" if choice.messages_field else "text"
    if form in ("messages", "conversations"):
        return [_messages(row, choice.messages_field or form, place)]
    if form == "prompt":
        asked = _side(row, choice.prompt_field or "prompt", "user", place)
        return [asked + _side(row, choice.completion_field or "completion", "assistant", place)]
    if form == "instruction":
        return list(_instances(row, place))
    if form == "text":
        return [[Turn(TEXT, text_of(row, choice.text_field or "text", place))]]
    raise InputError(
        f'{place}: expected "messages", or "prompt" and "completion", or "text". It has: '
        f'{", ".join(row) or "none"}. Name the fields with "prompt_field" and "completion_field".'
    )


def _objects(row: dict[str, Any], key: str, fields: str, place: str) -> list[dict[str, Any]]:
    if key not in row:
        raise missing_field(row, key, place)
    items = row[key]
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise InputError(f'{place}: "{key}" must be a list of objects with {fields}')
    return items


def _messages(row: dict[str, Any], key: str, place: str) -> list[Turn]:
    turns = []
    for item in _objects(row, key, '"role" and "content"', place):
        speaker, words = ("from", "value") if "from" in item else ("role", "content")
        role = text_of(item, speaker, place).strip().lower()
        role = SHAREGPT_ROLES.get(role, role)
        if role not in ROLES:
            raise InputError(f'{place}: unknown role "{role}". Use {", ".join(ROLES)}.')
        if item.get("tool_calls"):
            raise InputError(f'{place}: "tool_calls" are not read. Write them into "content".')
        turns.append(Turn(role, _content(item, words, place)))
    return turns


def _content(message: dict[str, Any], key: str, place: str) -> str:
    if not isinstance(message.get(key), list):
        return text_of(message, key, place)
    return "".join(text_of(part, "text", place) for part in _objects(message, key, '"text"', place))


def _side(row: dict[str, Any], key: str, role: str, place: str) -> list[Turn]:
    if isinstance(row.get(key), list):
        return _messages(row, key, place)
    return [Turn(role, text_of(row, key, place))]


def _instances(row: dict[str, Any], place: str) -> Iterator[list[Turn]]:
    """An instruction's conversations. Alpaca's rows have one, and Self-Instruct's a list."""
    instruction = text_of(row, "instruction", place)
    cases = [row]
    if row.get("instances") is not None:
        cases = _objects(row, "instances", '"input" and "output"', place)
    for case in cases:
        given = [text_of(case, key, place) for key in ("input", "context") if case.get(key)]
        answer = text_of(case, "response" if "response" in case else "output", place)
        yield [Turn("user", "\n\n".join([instruction, *given])), Turn("assistant", answer)]


def _functions(path: Path) -> Iterator[list[Turn]]:
    """A conversation for each function: its docstring asks, and the rest of it answers."""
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
