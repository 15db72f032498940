"""An evaluation's items, checked row by row: documents, conversations, questions or whole rows.

Whole rows are for a user's function. A question with choices may give its answer as an index, a
letter, a label or the choice's text, and an answer that could mean two choices is refused.
"""

import contextlib
import functools
import itertools
import json
import operator
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypedDict

from trunkline.base.errors import InputError
from trunkline.data.conversations import FORMS, question_and_answer, read_row
from trunkline.data.documents import (
    documents,
    json_list_or_rows,
    missing_field,
    parquet_rows,
    text_of,
)
from trunkline.data.turns import stored_conversation
from trunkline.spec.files import SourceFile
from trunkline.spec.load import short_path
from trunkline.spec.recipes import RowChoice

Row = dict[str, Any]
# A row, after its place for a message.
Placed = tuple[str, Row]
OTHER_FORMS = 'For items of another form, use a task of lm-evaluation-harness, under "harness".'


class Question(TypedDict):
    context: str
    choices: list[str]
    # The index of the right choice.
    answer: int


class Asked(TypedDict):
    """A question that the model answers in its own words."""

    # The turns before the answer, as `stored_conversation` gives them.
    conversation: list[Any]
    answer: str


def file_rows(files: Sequence[SourceFile], text_field: str | None) -> Iterator[Placed]:
    """Yield the rows of these files. A document of plain text becomes a row with one field."""
    for file in files:
        if file.format == "jsonl":
            yield from json_list_or_rows(file.path)
        elif file.format == "parquet":
            yield from parquet_rows(file.path)
        else:
            name = short_path(file.path)
            yield from ((name, {text_field or "text": text}) for text in documents([file], None))


def _with_nested(row: Row, keys: Iterable[str | None]) -> Row:
    """Add the values that dotted names such as `question.stem` stand for."""
    found = dict(row)
    for key in filter(None, keys):
        with contextlib.suppress(KeyError, TypeError):
            found.setdefault(key, functools.reduce(operator.getitem, key.split("."), row))
    return found


def _choices(row: Row, key: str, place: str) -> tuple[list[str], list[str]]:
    """Read a row's choices, and their labels if it gives any, as ARC does on the Hub."""
    if key not in row:
        raise InputError(f"{missing_field(row, key, place)} {OTHER_FORMS}")
    given, labels = row[key], []
    if isinstance(given, list) and all(isinstance(c, dict) and "label" in c for c in given):
        given = {name: [choice.get(name) for choice in given] for name in ("text", "label")}
    if isinstance(given, dict) and {"text", "label"} <= given.keys():
        given, labels = given["text"], given["label"]
    if not (isinstance(given, list) and isinstance(labels, list)) or len(given) < 2:
        raise InputError(f'{place}: "{key}" must be a list of two or more texts')
    choices = [text_of({key: choice}, key, place) for choice in given]
    if not all(choice.strip() for choice in choices):
        raise InputError(f'{place}: one of its "{key}" is empty')
    return choices, list(map(str, labels))


def _meanings(answer: Any, choices: list[str], labels: list[str]) -> set[int]:
    """Find the index of every choice that an answer could mean."""
    labelled = {labels.index(str(answer))} if str(answer) in labels else set()
    if isinstance(answer, int | float) and not isinstance(answer, bool):
        return labelled | {index for index in range(len(choices)) if index == answer}
    if labelled or not isinstance(answer, str):
        return labelled
    letters = list(string.ascii_uppercase[: len(choices)])
    indices = list(map(str, range(len(choices))))
    forms = (choices, letters, indices)
    return {form.index(answer) for form in forms if answer in form}


def question(row: Row, fields: RowChoice, place: str) -> Question:
    """Check a row as a multiple-choice item, and find which choice its answer names."""
    assert fields.context_field and fields.choices_field and fields.answer_field
    row = _with_nested(row, (fields.context_field, fields.choices_field, fields.answer_field))
    choices, labels = _choices(row, fields.choices_field, place)
    context, key = text_of(row, fields.context_field, place), fields.answer_field
    if key not in row:
        raise missing_field(row, key, place)
    meanings, shown = _meanings(row[key], choices, labels), json.dumps(row[key], default=repr)[:40]
    if len(meanings) > 1:
        raise InputError(
            f'{place}: "{key}" is {shown}, which is the text or label of one choice and the place '
            "of another. Give an index from 0 as a number, and a label as text."
        )
    if not meanings or max(meanings) >= len(choices):
        cause = (
            "the text of no choice, and out of range"
            if isinstance(row[key], str)
            else "out of range"
        )
        raise InputError(
            f'{place}: "{key}" is {shown}, which is {cause}: its {len(choices)} choices are '
            f"numbered 0 to {len(choices) - 1}"
        )
    return Question(context=context, choices=choices, answer=meanings.pop())


def asked(row: Row, fields: RowChoice, place: str) -> Asked:
    """Check a row as a question with its right answer, which may be a conversation's last turn."""
    row = _with_nested(row, (fields.prompt_field, fields.answer_field))
    conversation, answer = question_and_answer(row, fields.prompt_field, fields.answer_field, place)
    if answer is None:
        missing = missing_field(row, fields.answer_field or "answer", place)
        raise InputError(f'{missing} Name the answer\'s field with "answer_field".')
    return Asked(conversation=stored_conversation(conversation), answer=answer)


def _documents(rows: Iterable[Placed], key: str) -> Iterator[str | list[Any]]:
    for place, row in rows:
        if key not in row and "choices" in row:
            missing = missing_field(row, key, place)
            raise InputError(
                f"{missing} For questions with choices, the metric is multiple_choice."
            )
        if key == "text" and row.get(key) is None and any(map(row.get, FORMS)):
            for found in read_row(row, RowChoice(), place):
                if not found.is_bad and any(turn.is_target for turn in found.turns):
                    yield stored_conversation(found)
            continue
        text = text_of(row, key, place)
        if text.strip():
            yield text


def checked_items(kind: str, rows: Iterable[Placed], fields: RowChoice, place: str) -> list[Any]:
    """Check rows as items of this kind, up to `max_rows`, and refuse an empty evaluation."""
    items: Iterable[Any]
    if kind == "choices":
        items = (question(row, fields, at) for at, row in rows)
    elif kind == "questions":
        items = (asked(row, fields, at) for at, row in rows)
    elif kind == "rows":
        items = (row for _, row in rows)
    else:
        items = _documents(rows, fields.text_field or "text")
    found = list(itertools.islice(items, fields.max_rows))
    if not found:
        raise InputError(f"{place}: the evaluation is empty: its source has no item")
    return found
