"""Splitting text into rows of cells, at commas, semicolons, tabs, bars or spaces.

A table from outside may have titles or comments above its column names. So the header row and the
delimiter are both guessed from the first lines. Each row keeps its line's number, for messages.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number

DELIMITERS = "\t;,|"
HEAD_LINES = 40
MOST_COLUMNS = 10_000
# Cells can hold delimiters of their own, and spaces can align them.
MOST_MARKS = 50 * MOST_COLUMNS
# A row's cells, with its number in the file.
Row = tuple[int, list[str]]
Item = TypeVar("Item")


def lines_of(text: str) -> Iterator[str]:
    """Yield a text's lines with their ends, never all in memory at once."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + 2**20) + 1 or len(text)
        *whole, rest = text[start:end].split("\n")
        yield from [line + "\n" for line in whole]
        if rest:
            yield rest
        start = end


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Group items into lists of `size`, of which the last may be shorter."""
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def header_among(rows: Sequence[list[str]]) -> int | None:
    """Find the index of the row of column names.

    It is the first row with two cells, unless that is a title: a fuller row of names follows it,
    with numbers below.
    """

    def filled(row: list[str]) -> list[str]:
        return [cell for cell in map(str.strip, row) if cell and not re.fullmatch(":?-+:?", cell)]

    def has_numbers(row: list[str]) -> bool:
        return any(parse_number(c, mark) is not None for c in filled(row)[:50] for mark in ".,")

    def is_wide(row: list[str]) -> bool:
        # pandas and R give their index no name.
        return len(filled(row)) > 1 or (len(row) == 2 and not row[0] and bool(filled(row)))

    wide = [at for at, row in enumerate(rows) if is_wide(row)]
    if not wide:
        return None
    first = wide[0]
    for at, below in itertools.pairwise(wide):
        fuller = len(filled(rows[at])) > len(filled(rows[first])) or has_numbers(rows[first])
        alike = len(rows[at]) == len(rows[below])
        if alike and not has_numbers(rows[at]) and has_numbers(rows[below]):
            return at if fuller else first
    return first


def _unquoted(line: str) -> str:
    """Strip a line's quoted cells of their quotes, and of all that could split them."""
    return re.sub(r'"[^"]*"', lambda cell: re.sub(rf'["\s{DELIMITERS}]', "", cell[0]), line)


def check_width(text: str, origin: str) -> None:
    """Refuse a line of far too many cells at once, since looking at each would take minutes."""
    for number, line in enumerate(itertools.islice(lines_of(text), HEAD_LINES), 1):
        if max(map(line.count, f"{DELIMITERS} ")) > MOST_MARKS:
            raise InputError(
                f"{origin}: line {number}: it has over {MOST_COLUMNS:,} columns, which is the limit"
            )


def _head(lines: list[str]) -> tuple[int, str | None]:
    """Find the line of column names and its delimiter, which is None for spaces."""
    # Excel can open a file with a line that names the delimiter.
    bare = ["" if re.match(r"\s*$|# |sep=.$|```", line) else _unquoted(line) for line in lines]
    # A row with decimal commas can have more of those than of its semicolons.
    marks = [max(DELIMITERS, key=line.count) for line in bare]
    for at in range(1, len(bare)):
        if 0 < bare[at].count(marks[at - 1]) == bare[at - 1].count(marks[at - 1]):
            marks[at] = marks[at - 1]
    start = header_among([line.split(mark) for line, mark in zip(bare, marks, strict=True)])
    if start is not None:
        return start, marks[start]
    start = header_among([line.split() for line in bare])
    if start is None:
        start = next((at for at, line in enumerate(bare) if line), 0)
    return start, None


def rows(text: str, origin: str) -> Iterator[Row]:
    """Yield a text's rows with their line numbers, from the column names on."""
    start, delimiter = _head(list(itertools.islice(lines_of(text), HEAD_LINES)))
    lines = itertools.islice(lines_of(text), start, None)
    body = ("\n" if line.startswith("```") else line for line in lines) if "```" in text else lines
    if delimiter is None:
        yield from enumerate(map(str.split, body), start + 1)
        return
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield start + reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{origin}: line {start + reader.line_num}: {error}") from None
