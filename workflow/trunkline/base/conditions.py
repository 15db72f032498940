"""Conditions on rows, such as `score>=3`: for `--where` on a table, and `where` on a corpus."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from trunkline.base.numerals import parse_number

TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


class Condition(NamedTuple):
    name: str
    sign: str
    wanted: str
    # What is wanted as a number, if it is one.
    number: float | None

    @classmethod
    def of(cls, text: str) -> "Condition":
        """Read a condition, or raise `ValueError`."""
        found = re.fullmatch(f"(.+?)({'|'.join(TESTS)})(.*)", text, re.DOTALL)
        if not found:
            raise ValueError(f'expected COLUMN=VALUE, or !=, <, <=, >, >=, not "{text}"')
        name, sign, wanted = (part.strip() for part in found.groups())
        number = parse_number(wanted)
        number = None if number is None or math.isnan(number) else number
        condition = cls(name, sign.replace("==", "="), wanted, number)
        if condition.orders and condition.number is None:
            raise ValueError(f'"{wanted}" is no number')
        return condition

    @property
    def orders(self) -> bool:
        return self.sign[0] in "<>"

    @property
    def test(self) -> Callable[[Any, Any], Any]:
        return TESTS[self.sign]

    def __str__(self) -> str:
        return f"{self.name}{self.sign}{self.wanted}"
