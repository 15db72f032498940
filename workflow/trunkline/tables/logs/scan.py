"""A printed log as a table of its entries, and the numbers that each logs."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trunkline.tables.logs.line_reader import LIKE_A_LOSS, NUMBER, Entry, Value, entries_of
from trunkline.tables.logs.runs import Floats, Ints, is_loss

CHUNK_CHARACTERS, LONGEST_LINE = 4_000_000, 20_000
# Enough for a header of source code, and then some steps.
SAMPLE_CHARACTERS = 500_000
# An entry's place is its line's number times this, plus its own number in that line.
PER_LINE = 8
FORMS = ("line", "block", "dict", "bar", "wiped")
COUNTS = ("step", "iter", "planned", "rank")


@dataclass
class Scanned:
    # By place, in order: its `form`, and each of `COUNTS` or else NaN.
    entries: pd.DataFrame
    # By name: the places of the entries that have it, in order, and its values.
    metrics: dict[str, tuple[Ints, Floats]]
    # The numbers, from 0, of the lines that look as if they held a loss.
    like_losses: Ints


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = text.find("\n", start + CHUNK_CHARACTERS)
        end = len(text) if end < 0 else end
        yield text[start:end]
        start = end + 1


def _read(shape: str) -> tuple[list[Entry], bool]:
    """A shape's entries, and whether it looks like a loss."""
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
    """Each name that a name with numbers in it stands for, and the lines that have that one."""
    if not indexes:
        yield name, slice(None)
        return
    template = name.replace("%", "%%").replace("#", "%s")
    names = [template % tuple(texts[first + at] for at in indexes) for first in firsts.tolist()]
    for each, rows in pd.Series(names).groupby(names).indices.items():
        yield str(each), np.asarray(rows)


class _Scan:
    def __init__(self) -> None:
        self.read = functools.cache(_read)
        self.lines = 0
        self.entries: dict[str, list[NDArray[Any]]] = defaultdict(lambda: [np.empty(0, int)])
        self.metrics: dict[str, list[tuple[Ints, Floats]]] = defaultdict(list)
        self.like_losses = [np.empty(0, np.int64)]

    def add(self, chunk: str) -> None:
        parts = NUMBER.split(chunk.replace("#", " "))
        texts = parts[1::2]
        numbers = np.array(" ".join(texts).replace(",", "").split(), float)
        codes, shapes = pd.factorize(np.array("#".join(parts[::2]).split("\n"), object))
        counts = np.array([shape.count("#") for shape in shapes])[codes]
        all_firsts = np.cumsum(counts) - counts
        order = np.argsort(codes, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
        for shape, rows in zip(shapes, groups, strict=True):
            entries, is_like_a_loss = self.read(shape)
            lines, firsts = self.lines + rows, all_firsts[rows]
            if is_like_a_loss:
                self.like_losses.append(lines)
            for number, entry in enumerate(entries):
                places = lines * PER_LINE + number
                self._add_entry(entry, places, numbers, firsts)
                for (name, indexes), value in entry.metrics.items():
                    values = _taken(value, numbers, firsts)
                    for each, kept in _spelled(name, indexes, texts, firsts):
                        self.metrics[each].append((places[kept], values[kept]))
        self.lines += len(codes)

    def _add_entry(self, entry: Entry, places: Ints, numbers: Floats, firsts: Ints) -> None:
        self.entries["place"].append(places)
        self.entries["form"].append(np.full(len(places), FORMS.index(entry.form), np.int8))
        for name in COUNTS:
            value = entry.counts.get(name, Value(None, np.nan))
            self.entries[name].append(_taken(value, numbers, firsts))


def _in_order(parts: list[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    places, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(places, kind="stable")
    return places[order], values[order]


def scan(text: str) -> Scanned | None:
    """None if no line of the text has a name with a number."""
    found = _Scan()
    for chunk in _chunks(text):
        found.add(chunk)
    if not (found.metrics or len(found.like_losses) > 1):
        return None
    columns = {name: np.concatenate(found.entries[name]) for name in ("place", "form", *COUNTS)}
    entries = pd.DataFrame(columns).astype({"place": int}).set_index("place").sort_index()
    entries["form"] = pd.Categorical.from_codes(entries["form"].astype(int), pd.Index(FORMS))
    metrics = {name: _in_order(parts) for name, parts in found.metrics.items()}
    return Scanned(entries, metrics, np.sort(np.concatenate(found.like_losses)))


def _is_a_point(entry: Entry) -> bool:
    has_a_step = entry.form != "line" or bool(entry.counts.keys() & {"step", "iter"})
    return has_a_step and any(is_loss(n) or "reward" in n.lower() for n, _ in entry.metrics)


def is_printed(text: str) -> bool:
    """Whether a line near either end logs a loss or a reward. This spares a table the scan."""
    sample = text[:SAMPLE_CHARACTERS] + "\n" + text[SAMPLE_CHARACTERS:][-SAMPLE_CHARACTERS:]
    shapes = set(NUMBER.sub("#", sample.replace("#", " ")).split("\n"))
    return any(_is_a_point(entry) for shape in shapes for entry in _read(shape)[0])
