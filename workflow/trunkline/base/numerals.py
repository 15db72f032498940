"""Numbers as people and spreadsheets write them: 2e9, 2B, 2,000,000,000, and 3,25 for 3.25."""

import math
import re

MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "-nan", "none", "null"}  # noqa: RUF001
LONGEST = 400
POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
NUMBER = re.compile(r"([+-]?)([\d.,_' ]*\d[.,]?)(?:e([+-]?\d{1,4}))? ?([kmbgt]?)", re.ASCII)
# Plain digits, or groups of three with one mark between them.
WHOLE_PART = re.compile(r"\d*|[1-9]\d{0,2}([.,_' ])\d{3}(\1\d{3})*")


def parse_number(text: str, decimal: str = ".") -> float | None:
    """Read a number that has this decimal mark.

    Returns NaN for a cell that says that it has no number, and None for any other text.
    """
    text = re.sub(r"\s", " ", text).strip().casefold().replace("−", "-")  # noqa: RUF001
    if text in MISSING:
        return math.nan
    if re.fullmatch(r"[+-]?inf(inity)?", text):
        return float(text)
    found = NUMBER.fullmatch(text) if len(text) <= LONGEST else None
    if not found:
        return None
    sign, mantissa, exponent, suffix = found.groups()
    whole, _, fraction = mantissa.partition(decimal)
    if not WHOLE_PART.fullmatch(whole) or re.search(r"\D", fraction):
        return None
    digits = re.sub(r"\D", "", whole)
    power = int(exponent or 0) + POWERS[suffix]
    return float(f"{sign}{digits}.{fraction}e{power}")
