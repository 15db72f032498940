"""Reading a row as a word problem, and checking a response against its answer.

A final answer stands in a LaTeX box or after `####`, as MATH and GSM8K write it, or else alone in a
short field. `canonical` gives it one spelling, so that 0.5 equals 1/2. A response earns GRPO's
reward if its own answer has the same spelling.
"""

import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.data.conversations import rows_in
from trunkline.data.documents import text_of
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import RowChoice

NUMBER = re.compile(r"(?<![\d)])-?\$?\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")
BOX = re.compile(r"\\(?:boxed|fbox)\s*")
LEAD_IN = re.compile(r"^(?:(?:so|thus),?\s+)?(?:the\s+)?(?:final\s+)?answer(?:\s+is:?|:)\s*", re.I)
SCIENTIFIC = re.compile(r"-?\d+(?:\.\d+)?e[-+]?\d{1,2}", re.I)
# Words with which a number in a sentence is not that number.
MODIFIERS = {
    *("hundred", "thousand", "million", "billion", "trillion", "dozen", "half", "pi", "sqrt"),
    *("root", "squared", "cubed", "minus", "negative", "not", "than", "least", "most"),
}
# No answer is this long, and arithmetic on a longer one could take for ever.
LONGEST = 200
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\[dt]frac", r"\\frac"),
        (r"(?<=[\d}])\s*\\(?:text|mbox)\{\s+[^{}]*\}(?:\^\d)?$", ""),
        (r"\\(?:text|textbf|mbox|mathrm)\{([^{}]*)\}", r"\1"),
        (r"\\\\", ";"),
        (r"\\left|\\right|\^\{?\\circ\}?|\\?[%$]|\\[!,; ]|\s|\.$", ""),
        (r"^[a-z]=", ""),
        (r"\\frac(\d)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\}|\\sqrt)(\w)", r"\1{\2}"),
        (r"^(-?)\\frac\{(-?\d+)\}\{(\d+)\}$", r"\1\2/\3"),
    )
]


def _boxed(text: str) -> str | None:
    """Extract the content of the last box, if it is closed."""
    boxes = list(BOX.finditer(text))
    if not boxes:
        return None
    rest = text[boxes[-1].end() :]
    if not rest.startswith("{"):
        return rest.partition("$")[0]
    depth = 0
    for at, character in enumerate(rest):
        if character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        if not depth:
            return rest[1:at]
    return None


def marked_answer(text: str) -> str | None:
    """Extract the answer that a text marks: its last box, or what follows its last `####`."""
    boxed = _boxed(text)
    if boxed is not None or "####" not in text:
        return boxed
    return text.rpartition("####")[2].strip().partition("\n")[0]


def bare_answer(text: str) -> str | None:
    """Extract the answer from a few words that mark none, or None if it is ambiguous."""
    text = LEAD_IN.sub("", text.strip())
    if SCIENTIFIC.fullmatch(text):
        return f"{Decimal(text):f}"
    if text.lower() == "nan":
        return ""
    numbers = NUMBER.findall(text)
    words = re.sub(r"[.,!%$]", " ", NUMBER.sub(" ", text)).split()
    # "18 dollars" is prose around a number, and "2 pi" or "3 million" is not.
    is_prose = all(word.replace("'", "").isalpha() for word in words) and " " in text
    is_prose = is_prose and any(len(word) > 2 for word in words)
    if not (numbers and is_prose):
        return text
    is_clear = len(numbers) == 1 and not MODIFIERS.intersection(map(str.lower, words))
    return numbers[0] if is_clear else None


def canonical(answer: str) -> str:
    """Give an answer its one spelling. A number becomes a reduced fraction."""
    answer = answer.strip()[:LONGEST]
    for pattern, replacement in REWRITES:
        answer = pattern.sub(replacement, answer)
    digits = answer.replace("{,}", ",")
    if re.fullmatch(r"-?((\d{1,3}(,\d{3})+|\d+)(\.\d+)?|\.\d+|\d+/0*[1-9]\d*)", digits, re.ASCII):
        return str(Fraction(digits.replace(",", "")))
    return answer


def is_right(response: str, answer: str) -> bool:
    """Say whether a response gives the answer. If it marks none, its last number counts."""
    given = marked_answer(response) or "".join(NUMBER.findall(response)[-1:])
    return canonical(given) == answer


def matches(response: str, reference: str) -> bool:
    """Say whether a response is a reference's text, or gives the final answer that it holds."""
    marked = marked_answer(reference)
    is_short = len(reference.split()) <= BARE_WORDS
    answer = canonical((bare_answer(reference) if is_short and marked is None else marked) or "")
    return response.strip() == reference.strip() or (bool(answer) and is_right(response, answer))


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
    """Choose the field that the study names, or else the first usual one that the row has."""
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
