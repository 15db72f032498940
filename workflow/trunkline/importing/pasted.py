"""Undoing what copying from a web page or a terminal does to a file.

`plain` removes colour codes, lookalikes of ASCII and a code viewer's line numbers. `viewer_table`
rebuilds a table that was copied from a dataset's viewer, whose rows are broken over lines.
"""

import re
import unicodedata
from typing import NamedTuple

from trunkline.base.errors import InputError
from trunkline.tables.delimited import Row

# Clutter stands at the top.
TOP_CHARACTERS = 100_000
GUTTER = re.compile(r"(?:^|\|)[ \t]*(1\s+2\s+3(?:\s+\d+)*+)\s*\|?[ \t]*\n?", re.MULTILINE)
RULE = re.compile(r"^\|(?: *:?-+:? *\|){2,}+[ \t]*\n", re.MULTILINE)
# What a dataset's viewer writes under a column's name.
TYPE = re.compile(
    r"(u?int|float)\d+\b|(large_)?string|bool\b|null\b|list|dict\b|timestamp\[|date\d"
)
PREVIEW = re.compile(r"preview|truncated|next page", re.IGNORECASE)
COLOUR = re.compile(r"\x1b\[[\d;]{0,40}[A-Za-z]")
# Odd spaces and full-width forms. To fold more would turn 10² into 102, and change names.
LOOKALIKES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000\uff01-\uff5e]+")


class ViewerTable(NamedTuple):
    rows: list[Row]
    # Whether the page says that it shows only a part.
    preview: bool


def plain(text: str) -> str:
    """Clean a text of a terminal's colours, lookalikes of ASCII and a viewer's line numbers."""
    if "\x1b" in text:
        text = COLOUR.sub("", text)
    if not text.isascii():
        text = LOOKALIKES.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
        text = unicodedata.normalize("NFC", text)
    return _without_gutter(text)


def _without_gutter(text: str) -> str:
    """Blank out a code viewer's line numbers, which come before the file, and all above them."""
    found = GUTTER.search(text, 0, TOP_CHARACTERS)
    if not found:
        return text
    numbers, rest = found[1].split(), text[found.end() :]
    counts = numbers == [str(number) for number in range(1, len(numbers) + 1)]
    # There is one for each line, which tells them from a row of a table.
    if not counts or abs(len(numbers) - rest.count("\n")) > max(3, len(numbers) // 10):
        return text
    if not (found[0].rstrip().endswith("|") or "\n" in found[1]):
        return text
    return "\n" * text.count("\n", 0, found.end()) + re.sub(r"\n\|\s*\Z", "\n", rest)


def _column_name(cell: str, first: bool) -> str:
    lines = [line.strip() for line in cell.split("\n") if line.strip()] or [""]
    typed = (at for at, line in enumerate(lines) if at and TYPE.match(line))
    # The page's own text comes before the first name.
    return lines[next(typed, 0 if first else 1) - 1]


def viewer_table(text: str, origin: str) -> ViewerTable | None:
    """Read a table with bars between its cells and rows broken over lines, if it is one."""
    rule = RULE.search(text, 0, TOP_CHARACTERS)
    if not rule:
        return None
    width = rule[0].count("|") - 1
    body = text[rule.end() :].lstrip()
    if body.partition("\n")[0].count("|") >= width - 1 and body.startswith("|"):
        return None
    heads = text[: rule.start()].rstrip().removesuffix("|").split("|")[-width:]
    rows = [(0, [_column_name(cell, first=at == 0) for at, cell in enumerate(heads)])]
    *cells, footer = body.split("|")
    # A row that opens with a bar has an empty cell before it.
    opening = 1 if body.startswith("|") else 0
    stride = width + opening
    if len(heads) != width or len(cells) % stride:
        raise InputError(
            f"{origin}: its {len(cells):,} cells do not make rows of {width}. A cell may hold a "
            "bar, or the copy may end in the middle of a row."
        )
    starts = enumerate(range(opening, len(cells), stride), 1)
    rows += [(number, cells[at : at + width]) for number, at in starts]
    return ViewerTable(rows, preview=bool(PREVIEW.search(footer)))
