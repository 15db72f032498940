"""What summaries are written with: Markdown helpers, and the blocks that a summary opens with.

A kind's `words` yields blocks of Markdown. Those that are an `Answer`, a `Doubt` or a `NextStep`
are gathered at the top of the summary.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

# Gives a table of the results, by its name.
Tables = Callable[[str], pd.DataFrame]


def if_there(tables: Tables, name: str) -> pd.DataFrame | None:
    """Read a table, or return None if these results lack it, as the published ones lack several."""
    try:
        return tables(name)
    except (FileNotFoundError, KeyError):
        return None


def escape(text: Any) -> str:
    """Keep a name from being read as Markdown, HTML or mathematics."""
    # An underscore inside a word is no emphasis.
    return re.sub(r"([\\`*\[\]<>|$&~#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", _one_line(text))


def code(text: Any) -> str:
    """Write text as a span of code, which no backtick in it can end. Not for a table's cell."""
    text = _one_line(text)
    runs = re.findall("`+", text)
    if not runs:
        return f"`{text}`"
    fence = max(runs) + "`"
    return f"{fence} {text} {fence}"


def _one_line(text: Any) -> str:
    return " ".join(str(text).splitlines())


def listed(items: Iterable[str], most: int = 6) -> str:
    """Join items as "a, b and c". Those beyond `most` are only counted."""
    words = list(items)
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def number(value: float | None, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def aligned(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a table for a terminal."""
    lines = [list(map(str, line)) for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def printable(text: Any) -> str:
    """Spell out a name's control characters, so that it cannot move a cursor."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


# The blocks that a summary opens with.


class Answer(str):
    """A paragraph or a list that answers the study's question."""


class Doubt(str):
    """One item under "How sure it is"."""


class NextStep(str):
    """One item under "What to run next"."""


def seeds_key(key: str, kept: Iterable[int], taken: Iterable[int], total: int) -> str:
    """Write a key such as `seeds: [1, 2, 3]`, with the kept seeds and new ones up to `total`."""
    seeds = sorted({int(seed) for seed in kept})
    first = int(max(taken)) + 1
    seeds += range(first, first + total - len(seeds))
    return code(f"{key}: {seeds}")
