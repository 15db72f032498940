"""Scanning a printed log into a table of its entries, and the numbers that each logs.

A log can have millions of lines. So its numbers are cut out in bulk, and lines are grouped by the
shape that remains. `line_reader.py` reads each shape once, and NumPy then picks the values from all
its lines at a time.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trunkline.importing.logs.line_reader import (
    LIKE_A_LOSS,
    NUMBER,
    Entry,
    Value,
    Wording,
    entries_of,
)
from trunkline.importing.logs.runs import Floats, Ints, as_a_count, is_loss

CHUNK_CHARACTERS, LONGEST_LINE = 4_000_000, 20_000
# Enough for a header of source code, and then some steps.
SAMPLE_CHARACTERS = 500_000
# An entry's place is its line's number times this, plus its own number in that line.
PER_LINE = 8
FORMS = ("line", "block", "dict", "bar", "wiped")
COUNTS = ("step", "iter", "planned", "rank")


@dataclass
class Scanned:
    # By place, in order: its `form`, the number of its `wording`, and each of `COUNTS` or else NaN.
    entries: pd.DataFrame
    # By name: the places of the entries that have it, in order, and its values.
    metrics: dict[str, tuple[Ints, Floats]]
    tallies: dict[str, tuple[Ints, Floats]]
    wordings: list[Wording]
    # For each line that looks as if it held a loss, by its number from 0: a number for its shape.
    like_losses: "pd.Series[int]"
    # The metric that has turned out to be the step.
    counter: str = ""

    def column(self, names: Iterable[str]) -> "pd.Series[float]":
        """Collect each entry's value of the first of these numbers that it has, by its place."""
        found = (self.metrics.get(name) or self.tallies[name] for name in names)
        parts = [pd.Series(values, places) for places, values in found]
        values: pd.Series[float] = pd.concat(parts or [pd.Series(np.empty(0), np.empty(0, int))])
        return values if len(parts) < 2 else values[~values.index.duplicated()].sort_index()


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + CHUNK_CHARACTERS)
        end = len(text) if end < 0 else end
        yield text[start:end]
        start = end + 1


def _read(shape: str) -> tuple[list[Entry], bool]:
    """Read a shape's entries, and say whether it looks as if it held a loss."""
    if len(shape) > LONGEST_LINE:
        return [], bool(LIKE_A_LOSS.search(shape))
    # A progress bar is wiped with spaces before a message is printed, and then drawn again.
    if len(shape) > 8 and shape.isspace():
        return [Entry("wiped")], False
    has_a_value = "#" in shape or re.search("(?i)nan|inf", shape)
    return entries_of(shape)[:PER_LINE] if has_a_value else [], bool(LIKE_A_LOSS.search(shape))


def _taken(value: Value, numbers: Floats, firsts: Ints) -> Floats:
    if value.index is None:
        return np.full(len(firsts), value.factor)
    return value.factor * numbers[firsts + value.index]


def _spelled(
    name: str, indexes: tuple[int, ...], texts: list[str], firsts: Ints
) -> Iterator[tuple[str, "slice | Ints"]]:
    """Fill in the numbers of a metric's name, and yield each result with its lines."""
    if not indexes:
        yield name, slice(None)
        return
    template = name.replace("%", "%%").replace("#", "%s")
    names = [template % tuple(texts[first + at] for at in indexes) for first in firsts.tolist()]
    for each, rows in pd.Series(names).groupby(names).indices.items():
        yield str(each), np.asarray(rows)


def _is_written_whole(value: Value, values: Floats, texts: list[str], firsts: Ints) -> bool:
    if value.index is None or (values != values.round()).any():
        return False
    return texts[firsts[0] + value.index].replace(",", "").isdigit()


class _Scan:
    def __init__(self) -> None:
        self.read = functools.cache(_read)
        self.lines = 0
        self.entries: dict[str, list[NDArray[Any]]] = defaultdict(lambda: [np.empty(0, int)])
        self.metrics: dict[tuple[str, Wording], list[tuple[Ints, Floats]]] = defaultdict(list)
        self.tallies: dict[str, list[tuple[Ints, Floats]]] = defaultdict(list)
        # All of those but the losses that are always written with no decimals.
        self.no_counts: set[tuple[str, Wording]] = set()
        self.wordings: dict[Wording, int] = {}
        self.like_losses: dict[str, list[Ints]] = defaultdict(list)

    def add(self, chunk: str) -> None:
        parts = NUMBER.split(chunk.replace("#", " "))
        texts = parts[1::2]
        plain = " ".join(texts).replace(",", "").split() if "," in chunk else texts
        numbers = np.fromiter(map(float, plain), float, len(texts))
        codes, shapes = pd.factorize(np.array("#".join(parts[::2]).split("\n"), object))
        counts = np.array([shape.count("#") for shape in shapes])[codes]
        all_firsts = np.cumsum(counts) - counts
        order = np.argsort(codes, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        for shape, rows in zip(shapes, groups, strict=True):
            entries, is_like_a_loss = self.read(shape)
            lines, firsts = self.lines + rows, all_firsts[rows]
            if is_like_a_loss:
                self.like_losses[" ".join(shape.replace("-", "").split())].append(lines)
            for number, entry in enumerate(entries):
                places = lines * PER_LINE + number
                self._add_entry(entry, places, numbers, firsts)
                for (name, indexes), value in entry.metrics.items():
                    values = _taken(value, numbers, firsts)
                    is_a_count = is_loss(name) and _is_written_whole(value, values, texts, firsts)
                    for each, kept in _spelled(name, indexes, texts, firsts):
                        self.metrics[each, entry.wording].append((places[kept], values[kept]))
                        self.no_counts |= set() if is_a_count else {(each, entry.wording)}
                for name, value in entry.tallies.items():
                    self.tallies[name].append((places, _taken(value, numbers, firsts)))
        self.lines += len(codes)

    def _add_entry(self, entry: Entry, places: Ints, numbers: Floats, firsts: Ints) -> None:
        self.entries["place"].append(places)
        self.entries["form"].append(np.full(len(places), FORMS.index(entry.form), np.int8))
        wording = self.wordings.setdefault(entry.wording, len(self.wordings))
        self.entries["wording"].append(np.full(len(places), wording, np.int32))
        for name in COUNTS:
            value = entry.counts.get(name, Value(None, np.nan))
            self.entries[name].append(_taken(value, numbers, firsts))


def _in_order(parts: list[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    places, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(places, kind="stable")
    return places[order], values[order]


def scan(text: str) -> Scanned | None:
    """Scan a whole log. Return None if no line has a named number or looks like a loss."""
    found = _Scan()
    for chunk in _chunks(text):
        found.add(chunk)
    if not (found.metrics or found.like_losses):
        return None
    names = ("place", "form", "wording", *COUNTS)
    columns = {name: np.concatenate(found.entries[name]) for name in names}
    entries = pd.DataFrame(columns).astype({"place": int}).set_index("place").sort_index()
    entries["form"] = pd.Categorical.from_codes(entries["form"].astype(int), pd.Index(FORMS))
    by_name: dict[str, list[tuple[Ints, Floats]]] = defaultdict(list)
    for (name, wording), parts in found.metrics.items():
        by_name[name if (name, wording) in found.no_counts else as_a_count(name)] += parts
    metrics = {name: _in_order(parts) for name, parts in by_name.items()}
    tallies = {name: _in_order(parts) for name, parts in found.tallies.items()}
    lines = [np.empty(0, int), *map(np.concatenate, found.like_losses.values())]
    shapes = pd.Series(np.repeat(range(len(lines)), [*map(len, lines)]), np.concatenate(lines))
    return Scanned(entries, metrics, tallies, list(found.wordings), shapes)


def _is_a_point(entry: Entry) -> bool:
    has_a_step = entry.form != "line" or bool(entry.counts.keys() & {"step", "iter"})
    return has_a_step and any(is_loss(n) or "reward" in n.lower() for n, _ in entry.metrics)


def is_printed(text: str) -> bool:
    """Say whether a line near either end logs a loss or a reward, to spare a table the scan."""
    sample = text[:SAMPLE_CHARACTERS] + "\n" + text[SAMPLE_CHARACTERS:][-SAMPLE_CHARACTERS:]
    shapes = set(NUMBER.sub("#", sample.replace("#", " ")).split("\n"))
    return any(_is_a_point(entry) for shape in shapes for entry in _read(shape)[0])
