"""An evaluation's items, checked row by row: documents, questions with choices, or whole rows."""

import itertools
import json
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypedDict

from trunkline.base.errors import InputError
from trunkline.data.documents import (
    documents,
    json_list_or_rows,
    missing_field,
    parquet_rows,
    text_of,
)
from trunkline.spec.files import SourceFile
from trunkline.spec.load import short_path
from trunkline.spec.recipes import RowChoice

Row = dict[str, Any]
# A row, after its place for a message.
Placed = tuple[str, Row]


class Question(TypedDict):
    context: str
    choices: list[str]
    # The index of the right choice.
    answer: int


def file_rows(files: Sequence[SourceFile], text_field: str | None) -> Iterator[Placed]:
    """The rows of these files. A document of a file without fields is a row with only its text."""
    for file in files:
        if file.format == "jsonl":
            yield from json_list_or_rows(file.path)
        elif file.format == "parquet":
            yield from parquet_rows(file.path)
        else:
            name = short_path(file.path)
            yield from ((name, {text_field or "text": text}) for text in documents([file], None))


def _choices(row: Row, key: str, place: str) -> tuple[list[str], list[str]]:
    """A row's choices, and their labels if it gives any, as ARC does on the Hub."""
    if key not in row:
        raise missing_field(row, key, place)
    given, labels = row[key], []
    if isinstance(given, dict) and {"text", "label"} <= given.keys():
        given, labels = given["text"], given["label"]
    if not (isinstance(given, list) and isinstance(labels, list)) or len(given) < 2:
        raise InputError(f'{place}: "{key}" must be a list of two or more texts')
    choices = [text_of({key: choice}, key, place) for choice in given]
    if not all(choice.strip() for choice in choices):
        raise InputError(f'{place}: one of its "{key}" is empty')
    return choices, list(map(str, labels))


def _meanings(answer: Any, choices: list[str], labels: list[str]) -> set[int]:
    """The index of every choice that an answer could mean."""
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
    assert fields.context_field and fields.choices_field and fields.answer_field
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


def _documents(rows: Iterable[Placed], key: str) -> Iterator[str]:
    for place, row in rows:
        if key not in row and "choices" in row:
            missing = missing_field(row, key, place)
            raise InputError(
                f"{missing} For questions with choices, the metric is multiple_choice."
            )
        text = text_of(row, key, place)
        if text.strip():
            yield text


def checked_items(kind: str, rows: Iterable[Placed], fields: RowChoice, place: str) -> list[Any]:
    """The first items of these rows, for data of this kind. There is at least one."""
    items: Iterable[Any]
    if kind == "choices":
        items = (question(row, fields, at) for at, row in rows)
    elif kind == "rows":
        items = (row for _, row in rows)
    else:
        items = _documents(rows, fields.text_field or "text")
    found = list(itertools.islice(items, fields.max_rows))
    if not found:
        raise InputError(f"{place}: the evaluation is empty: its source has no item")
    return found
