"""Reading chat data: JSONL rows, or the functions and docstrings of Python source."""

import ast
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.data.documents import json_rows, python_source, text_of
from trunkline.errors import InputError
from trunkline.plan.jobs import SourceFile

ROLES = ("system", "user", "assistant")


class Turn(NamedTuple):
    role: str
    content: str


def conversations(files: Sequence[SourceFile]) -> Iterator[tuple[str, list[Turn]]]:
    """Each conversation, with its place for a message."""
    for file in files:
        if file.format == "python":
            yield from ((file.path.name, turns) for turns in _functions(file.path))
        else:
            yield from ((place, _turns(row, place)) for place, row in json_rows(file.path))


def _turns(row: dict[str, Any], place: str) -> list[Turn]:
    if "messages" not in row:
        if "prompt" not in row:
            raise InputError(f'{place}: expected "messages", or "prompt" and "completion"')
        return [
            Turn("user", text_of(row, "prompt", place)),
            Turn("assistant", text_of(row, "completion", place)),
        ]
    messages = row["messages"]
    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        raise InputError(f'{place}: "messages" must be a list of objects with "role" and "content"')
    turns = [
        Turn(text_of(item, "role", place).strip().lower(), text_of(item, "content", place))
        for item in messages
    ]
    for turn in turns:
        if turn.role not in ROLES:
            raise InputError(f'{place}: unknown role "{turn.role}". Use {", ".join(ROLES)}.')
    return turns


def _functions(path: Path) -> Iterator[list[Turn]]:
    """A docstring is the request, and its function without it is the answer."""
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
        if docstring := ast.get_docstring(node):
            head = lines[node.lineno - 1 : node.body[0].lineno - 1]
            body = lines[node.body[0].end_lineno : node.end_lineno]
            request = docstring.encode(errors="replace").decode()
            yield [
                Turn("user", request),
                Turn("assistant", textwrap.dedent("\n".join(head + body))),
            ]
