"""Anyone's table, as text cells, each of which knows its place for a message."""

import difflib
import functools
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
from trunkline.tables.delimited import MOST_COLUMNS
from trunkline.tables.numbers import parse_column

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
    """A column's name in lower case, with underscores between its words."""
    if re.fullmatch(r"[a-z]+([A-Z][a-z]+)+", name):
        name = re.sub(r"(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def first_row(chosen: "pd.Series[bool]") -> Any:
    """The number of the first row that is chosen, or None."""
    return chosen.idxmax() if chosen.any() else None


@dataclass(frozen=True)
class Foreign:
    """A table from outside, with the ways to find its columns and read them."""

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
        if name in columns:
            return name
        found = self.like([plain_name(name)])
        if found:
            return self._only(found, flag)
        near = difflib.get_close_matches(name, map(str, columns), n=1)
        hint = f'Did you mean "{near[0]}"?' if near else self._listing()
        raise InputError(f'{self.origin}: {flag}: no column "{name}". {hint}')

    def like(self, names: Sequence[str]) -> list[str]:
        """The columns whose plain names are among these."""
        return [column for column in self.cells.columns if plain_name(column) in names]

    def find(self, given: str | None, flag: str, patterns: Sequence[str]) -> str | None:
        """The named column, or else the one that fits the first of the patterns that any fits."""
        if given is not None:
            return self.named(given, flag)
        for pattern in patterns:
            found = [name for name in self.cells.columns if re.fullmatch(pattern, plain_name(name))]
            if found:
                return self._only(found, flag)
        return None

    def require(self, given: str | None, flag: str, patterns: Sequence[str]) -> str:
        found = self.find(given, flag, patterns)
        if found is None:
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
        """A column as numbers, with NaN where a cell says that it has none."""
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
        row = first_row(~((values > 0) & (values < math.inf)))
        if row is not None:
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
            first = seen.setdefault(name.casefold().rstrip("."), name)
            if first != name:
                raise InputError(
                    f'{self.place(row)}: "{column}" has both "{first}" and "{name}". Spell them '
                    "alike, or more unlike."
                )

    def where(self, condition: str) -> "Foreign":
        """The rows that meet a condition such as `lr<0.01`."""
        found = re.fullmatch(f"(.+?)({'|'.join(TESTS)})(.*)", condition, re.DOTALL)
        if not found:
            raise InputError(
                f'--where: expected COLUMN=VALUE, or !=, <, <=, >, >=, not "{condition}"'
            )
        name, test, wanted = (part.strip() for part in found.groups())
        column = self.named(name, "--where")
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
    """The rows that fit the header, each with a cell for every column.

    Any other is refused, but for lines of one cell after the table, such as a page's footer.
    """
    width = len(header)
    least = max(at + 1 for at, name in enumerate(header) if name)
    short: list[delimited.Row] = []

    def refusal(number: int, row: list[str]) -> InputError:
        return InputError(f"{place} {number}: it has {len(row)} cells, under {width} columns")

    for number, row in rows:
        if len(row) < least or (len(row) > width and not set(map(_bare, row[width:])) <= MISSING):
            if "".join(row).strip(" \t|"):
                short.append((number, row))
        elif short and "".join(row).strip():
            raise refusal(*short[0])
        else:
            yield number, row if len(row) == width else (row + [""] * width)[:width]
    if not short:
        return
    first_number, first_cells = short[0]
    # A file that is still being written can end in the middle of a row.
    unfinished = growing and len(short) == 1 and len(first_cells) < least
    if not unfinished:
        for number, row in short:
            if len(row) > 1 or parse_number(row[0]) is not None:
                raise refusal(number, row)
    warn(f"{place} {first_number}: left out what follows the table's last whole row")


def _bare(cell: str) -> str:
    return cell.strip().casefold()


def _frame(rows: Sequence[delimited.Row], header: list[str]) -> pd.DataFrame:
    numbers, cells = zip(*rows, strict=True)
    columns = zip(header, zip(*cells, strict=True), strict=True)
    named = {name: pd.array(list(map(str.strip, texts)), "str") for name, texts in columns if name}
    frame = pd.DataFrame(named, numbers)
    # Blank rows, the rule under the head of a Markdown table, and the head of a joined file.
    first = frame.iloc[:, 0]
    odd = frame[(first == "") | first.str.startswith(("--", ":-")) | (first == frame.columns[0])]
    if odd.empty:
        return frame
    blank = odd.apply(lambda column: column.str.fullmatch(r"(:?--+:?)?")).all(axis=1)
    header_again = (odd == list(frame)).all(axis=1)
    return frame.drop(odd.index[blank | header_again])


def _is_footer(cells: pd.DataFrame) -> bool:
    """Whether the last row is a sheet's total, or only a remark in its first cell."""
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
    """A table from rows, of which the first has the columns' names."""
    rows = iter(rows)
    header = [name.strip() for name in next(rows, (0, []))[1]]
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        name, _ = Counter(names).most_common(1)[0]
        raise InputError(f'{origin}: two columns have the name "{name}"')
    if not 0 < len(names) <= MOST_COLUMNS:
        return _checked(pd.DataFrame(columns=names), origin, unit)
    body = _whole_rows(rows, header, f"{origin}: {unit}", growing)
    size = max(1, CHUNK_ROWS * 8 // max(8, len(header)))
    frames = [_frame(chunk, header) for chunk in delimited.chunks(body, size)]
    cells = pd.concat(frames or [pd.DataFrame()])
    for _ in range(FOOTER_ROWS):
        if len(cells) > 2 and _is_footer(cells):
            warn(f'{origin}: {unit} {cells.index[-1]}: left out the row "{cells.iloc[-1, 0]!s}"')
            cells = cells.iloc[:-1]
    return _checked(cells, origin, unit)


def from_records(found: Iterable[Any], origin: str) -> Foreign:
    return _checked(records.as_cells(found, origin, MOST_COLUMNS), origin, "record")


def from_text(text: str, origin: str, growing: bool = False) -> Foreign:
    """The table in a text of any form. `growing` says that its last line may be unfinished."""
    text = pasted.plain(text)
    found = records.find_json(text, origin, growing)
    if found is not None:
        return from_records(records.listed(found, origin), origin)
    delimited.check_width(text, origin)
    viewed = pasted.viewer_table(text, origin)
    if viewed:
        return replace(from_rows(viewed.rows, origin, "row"), preview=viewed.preview)
    return from_rows(delimited.rows(text, origin), origin, growing=growing)


@without_collection()
def read_foreign(path: Path, growing: bool = False) -> Foreign:
    """The table in a file, whose format is found by its content."""
    origin, start = str(path), first_bytes(path)
    if start.startswith(sheets.PARQUET):
        return _checked(sheets.parquet_cells(path), origin, "row")
    if start.startswith(sheets.ZIP):
        return from_rows(sheets.workbook_rows(path), origin, "row")
    return from_text(read_text(path), origin, growing)
