"""Reading rows for TRL's objectives: preference pairs, answers with a label, or prompts.

A row is read as a fine-tune's would be, so it has the same forms and goes through the same chat
template. Such rows are stored as text, in the order of their files, and TRL tokenizes them.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from trunkline.base.errors import InputError
from trunkline.data.conversations import (
    LABELS,
    QUESTIONS,
    question_and_answer,
    read_row,
    rows_in,
    without,
)
from trunkline.data.documents import missing_field
from trunkline.data.turns import Conversation, Row, Turn, truth_of
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import RowChoice
from trunkline.store.entries import check_entry

FILE = "examples.json"
PAIR = ("chosen", "rejected")


class Example(NamedTuple):
    # Its place among the rows.
    number: int
    # The prompt with each answer: the chosen and the rejected one, a single one, or an empty one.
    conversations: list[Conversation]
    # The turns of the prompt.
    asked: int = 0
    label: bool | None = None
    # For a reward: the right answer, the row's other fields, and whether its prompt is only text.
    answer: str | None = None
    fields: dict[str, Any] | None = None
    is_plain: bool = False

    @property
    def first(self) -> Conversation:
        return self.conversations[0]

    @property
    def text(self) -> str:
        return "".join(row.text for row in self.conversations)


def _answered(row: Row, choice: RowChoice, place: str) -> Conversation:
    found, *more = read_row(row, choice, place)
    if more or len(found.turns) < 2 or found.turns[-1].role != "assistant":
        raise InputError(f"{place}: expected a prompt and one answer to it")
    return found


def _pair(number: int, row: Row, choice: RowChoice, place: str) -> Example:
    for key in (key for key in PAIR if not isinstance(row.get(key), str | list | dict)):
        raise InputError(f"{missing_field(without(row, [key]), key, place)} A pair needs both.")
    # A dataset often has the chosen answer once more, for plain fine-tuning.
    is_repeated = row.get("messages") == row["chosen"]
    rest = {k: v for k, v in row.items() if k not in PAIR and not (k == "messages" and is_repeated)}
    sides = [_answered(rest | {"chosen": row[key]}, choice, place) for key in PAIR]
    turns = zip(*(side.turns[:-1] for side in sides), strict=False)
    asked = len(list(itertools.takewhile(lambda both: both[0] == both[1], turns)))
    if not asked or any(side.turns[asked].role != "assistant" for side in sides):
        raise InputError(f'{place}: "chosen" and "rejected" do not answer the same prompt')
    return Example(number, sides, asked)


def _labelled(number: int, row: Row, choice: RowChoice, place: str) -> Example:
    key = next((name for name in LABELS if row.get(name) is not None), None)
    if key is None and row.get("rejected") is not None:
        return _pair(number, row, choice, place)
    if key is None:
        raise InputError(f"{missing_field(row, 'label', place)} It says whether an answer is good.")
    label = truth_of(row[key])
    if label is None:
        raise InputError(f'{place}: "{key}" must be true or false, not {row[key]!a}')
    found = _answered({k: v for k, v in row.items() if k not in LABELS}, choice, place)
    return Example(number, [found], len(found.turns) - 1, label)


def _prompt(number: int, row: Row, choice: RowChoice, place: str) -> Example:
    named = choice.prompt_field or choice.messages_field
    found, answer = question_and_answer(row, named, choice.completion_field, place)
    is_plain = not any(isinstance(row.get(key), list) for key in (named or "", *QUESTIONS))
    fields = json.loads(json.dumps({k: v for k, v in row.items() if k != "prompt"}, default=str))
    closed = found._replace(turns=[*found.turns, Turn("assistant", "")])
    return Example(number, [closed], len(found.turns), None, answer, fields, is_plain)


READERS = {"dpo": _pair, "kto": _labelled, "grpo": _prompt}


def examples_of(job: DataJob) -> Iterator[Example]:
    """Read a job's rows. Their files' names are in no identity, so neither may be their order."""
    kind, choice = job.recipe.kind, job.recipe.choice
    for file in job.files if job.recipe.corpus_is_files else ():
        if file.format not in ("jsonl", "parquet"):
            raise InputError(f'{job.place}: "{kind}" needs rows from JSONL, JSON or parquet')
    ordered = job.model_copy(update={"files": sorted(job.files, key=lambda file: file.sha256)})
    sizes = set()
    for number, (place, row) in enumerate(rows_in(ordered)):
        example = READERS[kind](number, without(row, choice.ignore_fields), choice, place)
        sizes.add(len(example.conversations))
        if len(sizes) > 1:
            raise InputError(
                f'{place}: some rows are pairs and some have a "label". Keep one form.'
            )
        if example.first.tools and kind != "dpo":
            raise InputError(f'{place}: "tools" can be used with "dpo", and not with "{kind}"')
        yield example


def write_examples(folder: Path, trained: list[Example], held_out: list[Example]) -> None:
    (folder / FILE).write_bytes(TypeAdapter(list[list[Example]]).dump_json([trained, held_out]))


def read_examples(folder: Path) -> tuple[list[Example], list[Example]]:
    """Read the examples that are trained on, and those that are held out."""
    check_entry(folder, FILE)
    trained, held_out = TypeAdapter(list[list[Example]]).validate_json((folder / FILE).read_bytes())
    return trained, held_out
