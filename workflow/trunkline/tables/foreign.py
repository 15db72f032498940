"""Anyone's table, as text cells, each of which knows its place for a message."""

import csv
import difflib
import io
import json
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from trunkline.errors import InputError
from trunkline.tables.numbers import MISSING, parse_number, parse_numbers
from trunkline.textfile import read_text

DELIMITERS = "\t;,|"
# A title may stand above the column names.
HEAD_LINES = 20
TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
Rows = list[tuple[int, list[str]]]


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@dataclass(frozen=True)
class Foreign:
    origin: str
    # The index holds each row's number in the file.
    cells: pd.DataFrame
    unit: str = "line"

    def place(self, row: Any) -> str:
        return f"{self.origin}: {self.unit} {row}"

    def named(self, name: str, flag: str) -> str:
        """The column that the user has named."""
        columns = list(self.cells)
        if found := [name] * (name in columns) or self.like([plain_name(name)]):
            return self._only(found, flag)
        near = difflib.get_close_matches(name, map(str, columns), n=1)
        hint = f'Did you mean "{near[0]}"?' if near else self._listing()
        raise InputError(f'{self.origin}: {flag}: no column "{name}". {hint}')

    def like(self, names: Sequence[str]) -> list[str]:
        return [column for column in self.cells.columns if plain_name(column) in names]

    def find(self, given: str | None, flag: str, patterns: Sequence[str]) -> str | None:
        """The named column, or else the one that fits the first of the patterns that any fits."""
        if given is not None:
            return self.named(given, flag)
        for pattern in patterns:
            if found := [c for c in self.cells.columns if re.fullmatch(pattern, plain_name(c))]:
                return self._only(found, flag)
        return None

    def require(self, given: str | None, flag: str, patterns: Sequence[str]) -> str:
        if (found := self.find(given, flag, patterns)) is None:
            remedy = f" Name it with {flag}." if flag else ""
            raise InputError(f'{self.origin}: no column "{patterns[0]}".{remedy} {self._listing()}')
        return found

    def _only(self, found: list[str], flag: str) -> str:
        if len(found) > 1:
            remedy = f"Name one with {flag}." if flag else "Keep one."
            raise InputError(
                f'{self.origin}: both "{found[0]}" and "{found[1]}" could be meant. {remedy}'
            )
        return found[0]

    def _listing(self) -> str:
        return f"The columns are: {', '.join(self.cells.columns)}."

    def numbers(self, column: str) -> "pd.Series[float]":
        """NaN where a cell says that it has none."""
        values = parse_numbers(
            dict(self.cells[column].items()), lambda row: f'{self.place(row)}: "{column}"'
        )
        return pd.Series(values, self.cells.index, float)

    def positive(self, column: str) -> "pd.Series[float]":
        values = self.numbers(column)
        for row in values.index[~((values > 0) & (values < math.inf))]:
            cell = self.cells[column].loc[row]
            raise InputError(f'{self.place(row)}: "{column}" must be above zero, not "{cell}"')
        return values

    def labels(self, column: str) -> "pd.Series[Any]":
        """Numbers where all its cells are, so that 1e-3 equals 0.001, and otherwise text."""
        try:
            values = self.numbers(column)
        except InputError:
            return self.cells[column]
        return self.cells[column] if values.isna().any() else values

    def where(self, condition: str) -> "Foreign":
        if not (found := re.fullmatch(f"(.+?)({'|'.join(TESTS)})(.*)", condition, re.DOTALL)):
            raise InputError(
                f'--where: expected COLUMN=VALUE, or !=, <, <=, >, >=, not "{condition}"'
            )
        column, test, wanted = self.named(found[1].strip(), "--where"), found[2], found[3].strip()
        values, number = self.labels(column), parse_number(wanted)
        if test[0] in "<>":
            if number is None:
                raise InputError(f'--where: "{wanted}" is no number')
            kept = TESTS[test](self.numbers(column), number)
        else:
            kept = TESTS[test](values, number if values.dtype == float else wanted)
        if not kept.any():
            raise InputError(f'{self.origin}: no row is left after --where "{condition}"')
        return replace(self, cells=self.cells[kept])


def _head(lines: list[str]) -> tuple[int, str | None]:
    """The line of column names, which is the first with two, and what separates them."""
    # Excel can open a file with a line that names the delimiter.
    top = [n for n, line in enumerate(lines[:HEAD_LINES]) if not re.match(r"\s*$|# |sep=.$", line)]
    for number in top:
        bare = re.sub(r'"[^"]*"', "x", lines[number])
        delimiter = max(DELIMITERS, key=bare.count)
        if sum(bool(cell.strip()) for cell in bare.split(delimiter)) > 1:
            return number, delimiter
    return min(top, default=0), None


def _delimited(text: str, origin: str) -> Rows:
    lines = ["" if line.startswith("```") else line for line in text.split("\n")]
    start, delimiter = _head(lines)
    if delimiter is None:
        return [(n, line.split()) for n, line in enumerate(lines, 1) if n > start]
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
    try:
        return [(start + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InputError(f"{origin}: line {start + reader.line_num}: {error}") from None


def _records(text: str, origin: str) -> Rows:
    """A list of objects, or one on each line."""
    pieces = [(0, text)] if text.lstrip().startswith("[") else enumerate(text.split("\n"))
    records: list[Any] = []
    for before, piece in pieces:
        try:
            found = json.loads(piece) if piece.strip() else []
        except (ValueError, RecursionError) as error:
            line = before + getattr(error, "lineno", 1)
            raise InputError(
                f"{origin}: line {line}: not JSON with an object for each run"
            ) from None
        records += found if isinstance(found, list) else [found]
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{origin}: expected JSON with an object for each run")
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = ([r.get(key) for key in header] for r in records)
    return list(enumerate([header, *(["" if v is None else str(v) for v in row] for row in rows)]))


def read_foreign(path: Path) -> Foreign:
    origin, text = str(path), unicodedata.normalize("NFKC", read_text(path))
    is_json = bool(re.match(r'\s*(\[\s*[{\]]|\{\s*")', text))
    unit = "record" if is_json else "line"
    rows = [
        (n, [cell.strip() for cell in row])
        for n, row in (_records if is_json else _delimited)(text, origin)
    ]
    # Blank rows, and the rule under the head of a Markdown table.
    rows = [(n, row) for n, row in rows if not all(re.fullmatch(r"(:?--+:?)?", c) for c in row)]
    if len(rows) < 2:
        raise InputError(f"{origin}: expected a line of column names, and rows under it")
    (_, header), *body = rows
    names = [name for name in header if name]
    for name in names:
        if names.count(name) > 1:
            raise InputError(f'{origin}: two columns have the name "{name}"')
    least = max((at + 1 for at, name in enumerate(header) if name), default=0)
    cells = {}
    for number, row in body:
        if len(row) < least or any(cell.casefold() not in MISSING for cell in row[len(header) :]):
            raise InputError(
                f"{origin}: {unit} {number}: it has {len(row)} cells, under {len(header)} columns"
            )
        # Files that were joined repeat their head.
        if row != header:
            cells[number] = {name: cell for name, cell in zip(header, row, strict=False) if name}
    if not cells:
        raise InputError(f"{origin}: expected a line of column names, and rows under it")
    return Foreign(origin, pd.DataFrame.from_dict(cells, orient="index"), unit)
