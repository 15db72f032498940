"""A table's column of numbers, and which mark in it is the decimal one."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number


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
    """Each cell's number under one decimal mark, up to the first cell that has none."""
    numbers = {}
    for cell in cells:
        value = parse_number(cell, mark)
        if value is None:
            break
        numbers[cell] = value
    return numbers
