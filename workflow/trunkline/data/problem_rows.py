"""A row as a word problem: its question, and the answer that earns a reward."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.data.answers import LONGEST, bare_answer, canonical, marked_answer
from trunkline.data.conversations import rows_in
from trunkline.data.documents import text_of
from trunkline.spec.jobs import DataJob
from trunkline.spec.recipes import RowChoice

QUESTIONS, ANSWERS = ("question", "problem", "prompt"), ("answer", "solution")
# A field with more words than this is a worked solution, which has to mark its answer.
BARE_WORDS = 8


class WordProblem(NamedTuple):
    question: str
    # In the canonical spelling. It is empty where the row has none.
    answer: str
    place: str
    # Whether the first release took another answer from its row.
    is_corrected: bool


def _field(row: dict[str, Any], named: str | None, usual: Sequence[str]) -> str:
    """The field that the study names, or else the first of the usual ones that the row has."""
    return named or next((name for name in usual if row.get(name) is not None), usual[0])


def read_problem(row: dict[str, Any], choice: RowChoice, place: str) -> WordProblem:
    question = text_of(row, _field(row, choice.prompt_field, QUESTIONS), place)
    solved = _field(row, choice.completion_field, ANSWERS)
    if type(row.get(solved)) in (int, float):
        text = str(row[solved])
        is_known = isinstance(row[solved], int) or math.isfinite(row[solved])
        answer = canonical(f"{Decimal(text):f}") if is_known else ""
        return WordProblem(question, answer, place, answer != canonical(text))
    text = text_of(row, solved, place)
    marked = marked_answer(text)
    is_short = len(text.split()) <= BARE_WORDS and len(text) <= LONGEST
    bare = bare_answer(text) if is_short and marked is None else marked
    if bare is None:
        raise InputError(f'{place}: "{solved}" marks no final answer with #### or \\boxed{{}}')
    answer = canonical(bare)
    return WordProblem(question, answer, place, marked is None and answer != canonical(text))


def problems_of(job: DataJob) -> Iterator[WordProblem]:
    for file in job.files if job.recipe.corpus_is_files else ():
        if file.format == "text":
            raise InputError(f'{job.place}.files: "{file.path.name}": use JSONL, JSON or parquet')
    return (read_problem(row, job.recipe.choice, place) for place, row in rows_in(job))
