"""A table's column of numbers, and which mark in it is the decimal one."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number


def _plain_numbers(cells: "pd.Series[str]") -> "pd.Series[float] | None":
    """The quick way, for a column that a program wrote."""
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
    """A column has one decimal mark. Where both fit all its cells, it is the table's own.

    `comma` says that other cells have a decimal comma, and `counts` that these are whole numbers.
    """
    if not comma and (plain := _plain_numbers(cells)) is not None:
        return plain

    def refusal(cell: str, cause: str) -> InputError:
        return InputError(f'{place(cells.index[cells == cell][0])}: "{cell[:60]}" {cause}')

    distinct, reads, unread = cells.unique().tolist(), {}, []
    for mark in ".,":
        read = dict(zip(distinct, _until_none(distinct, mark), strict=False))
        if len(read) == len(distinct):
            reads[mark] = read
        else:
            unread.append(len(read))
    if not reads:
        raise refusal(distinct[max(unread)], "is no number")
    for cell in distinct if len(reads) == 2 else ():
        if ("," in cell and comma == counts) or ("." in cell and comma):
            either = sorted(read[cell] for read in reads.values())
            mark = "comma" if "," in cell else "point"
            raise refusal(
                cell, f"could be {either[0]:g} or {either[1]:g}. Write it without a {mark}."
            )
    return cells.map(reads.get("," if comma else ".") or next(iter(reads.values()))).astype(float)


def _until_none(cells: list[str], mark: str) -> Iterator[float]:
    for cell in cells:
        if (value := parse_number(cell, mark)) is None:
            return
        yield value
