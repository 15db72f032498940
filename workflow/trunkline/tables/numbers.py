"""Numbers as people and spreadsheets write them: 2e9, 2B, 2,000,000,000, and 3,25 for 3.25."""

import math
import re
from collections.abc import Callable
from typing import Any

from trunkline.errors import InputError

MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "-nan", "none", "null"}  # noqa: RUF001
POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
NUMBER = re.compile(r"([+-]?)([\d.,_' ]*\d[.,]?)(?:e([+-]?\d{1,4}))? ?([kmbgt]?)", re.ASCII)


def parse_number(text: str, decimal: str = ".") -> float | None:
    """With this decimal mark. NaN for a cell that says it has none, and None for any other text."""
    text = re.sub(r"\s", " ", text).strip().casefold().replace("−", "-")  # noqa: RUF001
    if text in MISSING or text.lstrip("+-") in ("inf", "infinity"):
        return math.nan if text in MISSING else float(text)
    if not (found := NUMBER.fullmatch(text)):
        return None
    whole, _, fraction = found[2].partition(decimal)
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}([.,_' ])\d{3}(\1\d{3})*", whole) or re.search(
        r"\D", fraction
    ):
        return None
    digits = re.sub(r"\D", "", whole)
    return float(f"{found[1]}{digits}.{fraction}e{int(found[3] or 0) + POWERS[found[4]]}")


def parse_numbers(cells: dict[Any, str], place: Callable[[Any], str]) -> dict[Any, float]:
    """A column has one decimal mark. It is a point, unless only a comma fits all its cells."""
    by_point, by_comma = ({k: parse_number(c, mark) for k, c in cells.items()} for mark in ".,")
    unread = [
        [key for key, value in read.items() if value is None] for read in (by_point, by_comma)
    ]
    if all(unread):
        key = min(unread, key=len)[0]
        raise InputError(f'{place(key)}: "{cells[key]}" is no number')
    if not any(unread):
        for key, cell in cells.items():
            if "," in cell:
                raise InputError(
                    f'{place(key)}: "{cell}" could be {by_comma[key]:g} or {by_point[key]:g}. '
                    "Write it without a comma."
                )
    read = by_comma if unread[0] else by_point
    return {key: value for key, value in read.items() if value is not None}
