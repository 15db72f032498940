"""Anyone's table, as text cells, each of which knows its place for a message."""

import difflib
import functools
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.base.numerals import MISSING, parse_number
from trunkline.base.startup import without_collection
from trunkline.base.textfile import first_bytes, read_text
from trunkline.tables import delimited, pasted, records, sheets
from trunkline.tables.numbers import parse_column

MOST_COLUMNS = 10_000
CHUNK_ROWS, SAMPLE_ROWS = 50_000, 200
FOOTER_ROWS = 5
TOTALS = ("total", "grand total", "sum", "mean", "average")
# The names of columns that count things, in which a comma can only group thousands.
COUNTS = re.compile(r"(^|_)(tokens?|steps?|iter(ation)?s?|samples|param(eter)?s)(_seen)?$")
TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def plain_name(name: str) -> str:
    if re.fullmatch(r"[a-z]+([A-Z][a-z]+)+", name):
        name = re.sub(r"(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


@dataclass(frozen=True)
class Foreign:
    origin: str
    # The index holds each row's number in the file.
    cells: pd.DataFrame
    unit: str = "line"
    # Whether its source says that it shows only the first rows.
    preview: bool = False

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
        return parse_column(
            self.cells[column],
            lambda row: f'{self.place(row)}: "{column}"',
            self.decimal_comma,
            counts=bool(COUNTS.search(plain_name(column))),
        )

    @functools.cached_property
    def decimal_comma(self) -> bool:
        """Whether one of the first cells is a number only with that mark."""
        cells = {cell for cell in self.cells.head(SAMPLE_ROWS).to_numpy().flat if "," in cell}
        return any(parse_number(c, ",") is not None and parse_number(c) is None for c in cells)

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
        except InputError as error:
            sample = self.cells[column].head(SAMPLE_ROWS)
            if sum(parse_number(cell) is None for cell in sample) < len(sample) / 10:
                warn(f"{error}, so this column's values are compared as text")
            return self.cells[column]
        return self.cells[column] if values.isna().any() else values

    def refuse_two_spellings(self, column: str) -> None:
        seen: dict[str, str] = {}
        for row, name in self.cells[column].drop_duplicates().items():
            if (first := seen.setdefault(name.casefold().rstrip("."), name)) != name:
                raise InputError(
                    f'{self.place(row)}: "{column}" has both "{first}" and "{name}". Spell them '
                    "alike, or more unlike."
                )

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


def _whole_rows(
    rows: Iterator[delimited.Row], header: list[str], place: str, growing: bool
) -> Iterator[delimited.Row]:
    """Lines of one cell may follow the table, as a page's or a sheet's footer does."""
    least, width = max(at + 1 for at, name in enumerate(header) if name), len(header)
    short: list[delimited.Row] = []

    def refusal(number: int, row: list[str]) -> InputError:
        return InputError(f"{place} {number}: it has {len(row)} cells, under {width} columns")

    for number, row in rows:
        if len(row) < least or (len(row) > width and not set(map(_bare, row[width:])) <= MISSING):
            short += [(number, row)] * bool("".join(row).strip(" \t|"))
        elif short and "".join(row).strip():
            raise refusal(*short[0])
        else:
            yield number, row if len(row) == width else (row + [""] * width)[:width]
    # A file that is still being written can end in the middle of a row.
    cut = growing and len(short) == 1 and len(short[0][1]) < least
    for number, row in () if cut else short:
        if len(row) > 1 or parse_number(row[0]) is not None:
            raise refusal(number, row)
    if short:
        warn(f"{place} {short[0][0]}: left out what follows the table's last whole row")


def _bare(cell: str) -> str:
    return cell.strip().casefold()


def _frame(rows: Sequence[delimited.Row], header: list[str]) -> pd.DataFrame:
    numbers, cells = zip(*rows, strict=True)
    columns = zip(header, zip(*cells, strict=True), strict=True)
    frame = pd.DataFrame(
        {name: pd.array(list(map(str.strip, own)), "str") for name, own in columns if name}, numbers
    )
    # Blank rows, the rule under the head of a Markdown table, and the head of a joined file.
    first = frame.iloc[:, 0]
    odd = frame[(first == "") | first.str.startswith(("--", ":-")) | (first == frame.columns[0])]
    blank = odd.apply(lambda own: own.str.fullmatch(r"(:?--+:?)?")).all(axis=1)
    return frame.drop(odd.index[blank | (odd == list(frame)).all(axis=1)]) if len(odd) else frame


def _is_footer(cells: pd.DataFrame) -> bool:
    """The last row, if it is a sheet's total, or a remark in its first cell."""
    label, *rest = cells.iloc[-1]
    remark = len(rest) > 1 and not any(rest) and parse_number(label) is None
    return (remark or _bare(label) in TOTALS) and (cells.iloc[:, 0] == label).sum() == 1


def _checked(cells: pd.DataFrame, origin: str, unit: str) -> Foreign:
    if cells.shape[1] > MOST_COLUMNS:
        raise InputError(f"{origin}: it has over {MOST_COLUMNS:,} columns, which is the limit")
    if not cells.size:
        raise InputError(f"{origin}: expected a line of column names, and rows under it")
    return Foreign(origin, cells, unit)


def from_rows(
    rows: Iterable[delimited.Row], origin: str, unit: str = "line", growing: bool = False
) -> Foreign:
    """The first row has the columns' names."""
    rows = iter(rows)
    header = [name.strip() for name in next(rows, (0, []))[1]]
    for name, count in Counter(filter(None, header)).most_common(1):
        if count > 1:
            raise InputError(f'{origin}: two columns have the name "{name}"')
    if not 0 < sum(map(bool, header)) <= MOST_COLUMNS:
        return _checked(pd.DataFrame(columns=[name for name in header if name]), origin, unit)
    body = _whole_rows(rows, header, f"{origin}: {unit}", growing)
    size = max(1, CHUNK_ROWS * 8 // max(8, len(header)))
    chunks = iter(lambda: list(itertools.islice(body, size)), [])
    cells = pd.concat([_frame(chunk, header) for chunk in chunks] or [pd.DataFrame()])
    for _ in range(FOOTER_ROWS):
        if len(cells) > 2 and _is_footer(cells):
            warn(f'{origin}: {unit} {cells.index[-1]}: left out the row "{cells.iloc[-1, 0]!s}"')
            cells = cells.iloc[:-1]
    return _checked(cells, origin, unit)


def from_records(found: Iterable[Any], origin: str) -> Foreign:
    return _checked(records.as_cells(found, origin, MOST_COLUMNS), origin, "record")


def from_text(text: str, origin: str, growing: bool = False) -> Foreign:
    """`growing` is for a log, whose last line may be unfinished."""
    text = pasted.plain(text)
    if (found := records.find_json(text, origin, growing)) is not None:
        return from_records(records.listed(found, origin), origin)
    if viewed := pasted.viewer_table(text, origin):
        return replace(from_rows(viewed[0], origin, "row"), preview=viewed[1])
    return from_rows(delimited.rows(text, origin), origin, growing=growing)


@without_collection()
def read_foreign(path: Path, growing: bool = False) -> Foreign:
    """Its format is found by its content."""
    origin, start = str(path), first_bytes(path)
    if start.startswith(sheets.PARQUET):
        return _checked(sheets.parquet_cells(path), origin, "row")
    if start.startswith(sheets.ZIP):
        return from_rows(sheets.workbook_rows(path), origin, "row")
    return from_text(read_text(path), origin, growing)
