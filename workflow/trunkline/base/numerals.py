"""Numbers as people and spreadsheets write them: 2e9, 2B, 2,000,000,000, and 3,25 for 3.25."""

import math
import re

MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "-nan", "none", "null"}  # noqa: RUF001
LONGEST = 400
POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
NUMBER = re.compile(r"([+-]?)([\d.,_' ]*\d[.,]?)(?:e([+-]?\d{1,4}))? ?([kmbgt]?)", re.ASCII)


def parse_number(text: str, decimal: str = ".") -> float | None:
    """With this decimal mark. NaN for a cell that says it has none, and None for any other text."""
    text = re.sub(r"\s", " ", text).strip().casefold().replace("−", "-")  # noqa: RUF001
    if text in MISSING or re.fullmatch(r"[+-]?inf(inity)?", text):
        return math.nan if text in MISSING else float(text)
    if len(text) > LONGEST or not (found := NUMBER.fullmatch(text)):
        return None
    whole, _, fraction = found[2].partition(decimal)
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}([.,_' ])\d{3}(\1\d{3})*", whole) or re.search(
        r"\D", fraction
    ):
        return None
    digits = re.sub(r"\D", "", whole)
    return float(f"{found[1]}{digits}.{fraction}e{int(found[3] or 0) + POWERS[found[4]]}")
