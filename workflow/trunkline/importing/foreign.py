"""Reading anyone's table: delimited text, JSON, parquet, Excel, or a copy of a web page.

`read_foreign` tells the format by the content, and drops blank rows, repeated headers and totals.
The result, a `Foreign`, keeps every cell as text with its row's number, so that an error can say
where it is. A column is parsed only on demand, with a decimal point or a decimal comma.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from trunkline.base.conditions import Condition
from trunkline.base.errors import InputError, warn
from trunkline.base.numerals import MISSING, parse_number
from trunkline.base.spelling import misspelt
from trunkline.base.startup import without_collection
from trunkline.base.textfile import first_bytes, read_text
from trunkline.importing import pasted, records, sheets
from trunkline.tables import delimited
from trunkline.tables.delimited import MOST_COLUMNS

# Parsing a column of numbers.


def _plain_numbers(cells: "pd.Series[str]") -> "pd.Series[float] | None":
    """Read a column the quick way, if it is as plain as a program writes it."""
    given = cells[cells != ""]
    try:
        if not given.str.contains("_", regex=False).any():
            return given.astype(float).reindex(cells.index)
    except ValueError:
        pass
    return None


def parse_column(
    cells: "pd.Series[str]", place: Callable[[Any], str], comma: bool = False, counts: bool = False
) -> "pd.Series[float]":
    """Read a column with one decimal mark. Where both fit all its cells, it is the table's.

    `comma` says that other cells have a decimal comma, and `counts` that these are whole numbers.
    """
    plain = None if comma else _plain_numbers(cells)
    if plain is not None:
        return plain

    def refusal(cell: str, cause: str) -> InputError:
        return InputError(f'{place(cells.index[cells == cell][0])}: "{cell[:60]}" {cause}')

    distinct = cells.unique().tolist()
    with_point, with_comma = _read_with(distinct, "."), _read_with(distinct, ",")
    furthest = max(len(with_point), len(with_comma))
    if furthest < len(distinct):
        raise refusal(distinct[furthest], "is no number")
    if len(with_point) != len(with_comma):
        return cells.map(max(with_point, with_comma, key=len)).astype(float)
    for cell in distinct:
        if ("," in cell and comma == counts) or ("." in cell and comma):
            low, high = sorted([with_point[cell], with_comma[cell]])
            mark = "comma" if "," in cell else "point"
            raise refusal(cell, f"could be {low:g} or {high:g}. Write it without a {mark}.")
    return cells.map(with_comma if comma else with_point).astype(float)


def _read_with(cells: list[str], mark: str) -> dict[str, float]:
    """Parse cells with one decimal mark, up to the first cell that is no number."""
    numbers = {}
    for cell in cells:
        value = parse_number(cell, mark)
        if value is None:
            break
        numbers[cell] = value
    return numbers


# The table, and reading it from each format.

CHUNK_ROWS, SAMPLE_ROWS = 50_000, 200
FOOTER_ROWS = 5
TOTALS = ("total", "grand total", "sum", "mean", "average")
# The names of columns that count things, in which a comma can only group thousands.
COUNTS = re.compile(r"(^|_)((token|step|update|iter(ation)?)s?|samples|param(eter)?s)(_seen)?$")


def plain_name(name: str) -> str:
    """Put a column's name into lower case, with underscores between its words."""
    if re.fullmatch(r"[a-z]+([A-Z][a-z]+)+", name):
        name = re.sub(r"(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def fits_pattern(name: str, pattern: str) -> bool:
    """Test a name against one in which a * stands for any text. Case does not matter."""
    return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), name, re.I | re.S))


def first_row(chosen: "pd.Series[bool]") -> Any:
    """Find the number of the first row that is chosen, or None."""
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
        """Find the column that the user has named with `flag`, or suggest a near one."""
        columns = list(self.cells)
        if name in columns:
            return name
        found = self.like([plain_name(name)])
        if found:
            return self._only(found, flag)
        near = misspelt(name, map(str, columns))
        hint = f'Did you mean "{near}"?' if near else self._listing()
        raise InputError(f'{self.origin}: {flag}: no column "{name}". {hint}')

    def matching(self, patterns: Sequence[str], flag: str) -> list[str]:
        """Find the columns that the user has named with `flag`, where a * stands for any text."""
        found = []
        for pattern in patterns:
            is_a_name = "*" not in pattern or pattern in self.cells.columns
            fitting = [name for name in self.cells.columns if fits_pattern(name, pattern)]
            found += [self.named(pattern, flag)] if is_a_name or not fitting else fitting
        return list(dict.fromkeys(found))

    def like(self, names: Sequence[str]) -> list[str]:
        """List the columns whose plain names are among these."""
        return [column for column in self.cells.columns if plain_name(column) in names]

    def find(self, given: str | None, flag: str, patterns: Sequence[str]) -> str | None:
        """Find the column `given`, or else the one that fits the earliest pattern."""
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
        """Parse a column as numbers, with NaN where a cell says that it has none."""
        return parse_column(
            self.cells[column],
            lambda row: f'{self.place(row)}: "{column}"',
            self.decimal_comma,
            counts=bool(COUNTS.search(plain_name(column))),
        )

    @functools.cached_property
    def decimal_comma(self) -> bool:
        """Whether one of the first cells is a number only with a decimal comma."""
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
        """Read a column as numbers if all its cells are, so 1e-3 equals 0.001, else as text."""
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

    def without(self, patterns: Sequence[str]) -> "Foreign":
        """Drop the columns that `--ignore` names."""
        return replace(self, cells=self.cells.drop(columns=self.matching(patterns, "--ignore")))

    def where(self, condition: str) -> "Foreign":
        """Keep the rows that meet a condition such as `lr<0.01`."""
        try:
            read = Condition.of(condition)
        except ValueError as error:
            raise InputError(f"--where: {error}") from None
        column = self.named(read.name, "--where")
        values = self.numbers(column) if read.orders else self.labels(column)
        kept = read.test(values, read.number if values.dtype == float else read.wanted)
        if not kept.any():
            raise InputError(f'{self.origin}: no row is left after --where "{condition}"')
        return replace(self, cells=self.cells[kept])


def _whole_rows(
    rows: Iterator[delimited.Row], header: list[str], place: str, growing: bool
) -> Iterator[delimited.Row]:
    """Yield the rows that fit the header, each with a cell for every column.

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
    """Say whether the last row is a sheet's total, or only a remark in its first cell."""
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
    """Make a table from rows, of which the first has the columns' names."""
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
    """Read the table in a text of any form. If `growing`, its last line may be unfinished."""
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
    """Read the table in a file, whose format is found by its content."""
    origin, start = str(path), first_bytes(path)
    if start.startswith(sheets.PARQUET):
        return _checked(sheets.parquet_cells(path), origin, "row")
    if start.startswith(sheets.ZIP):
        return from_rows(sheets.workbook_rows(path), origin, "row")
    return from_text(read_text(path), origin, growing)
