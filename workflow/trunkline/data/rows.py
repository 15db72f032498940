"""Prepared conversations as batches for fine-tuning: cut, shuffled, and padded or packed.

`ChatRows` maps the tokens and masks that `chat.py` wrote, cuts them to `max_length`, and drops rows
without targets. Each epoch has a seeded permutation, so a batch follows from its position.
`FullRows` is the worst case for memory, and `first_rows` decodes rows for the user to inspect.
"""

import bisect
import functools
import itertools
import json
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from trunkline.data.order import permutation, random_bits
from trunkline.data.stream import token_type
from trunkline.data.tokenizer import Encoder
from trunkline.store.entries import read_json

# The target of a position that has no loss.
IGNORED = -100
# The prefix of the validation rows' files, and the file that says where each row came from.
HELD_OUT, PLACES = "held-out-", "places.json"


class Arrays(NamedTuple):
    """A batch, as [rows, length]. Targets are already shifted, and positions restart per text."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]


class LongRow(TypedDict):
    """A step's longest conversation, beside the median length of all."""

    place: str
    tokens: int
    usual_tokens: int


def order_in_files(place: str) -> tuple[str, int]:
    """Turn a row's place into a sort key: its file's name, and its line or row there."""
    name, line = re.findall(r"(.*?)(?:(?:line|row) (\d+)\D*)?$", place)[0]
    return name, int(line or 0)


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Put items into bins by best fit: the longest first, into the fullest bin that takes it."""
    bins: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        best = bisect.bisect_left(room, (lengths[item], 0))
        if best == len(room):
            free, number = capacity, len(bins)
            bins.append([])
        else:
            free, number = room.pop(best)
        bins[number].append(item)
        if free > lengths[item]:
            bisect.insort(room, (free - lengths[item], number))
    return bins


class ChatRows:
    """The rows of a fine-tune. A row is a list of spans of the tokens, several if it is packed."""

    def __init__(
        self, folder: Path, max_length: int, packing: bool, seed: int, part: str = ""
    ) -> None:
        meta, self._stem = read_json(folder, "meta.json"), f"{folder}/{part}"
        self.tokens = np.memmap(f"{self._stem}tokens.bin", token_type(meta["vocab_size"]), "r")
        self.mask = np.memmap(f"{self._stem}mask.bin", bool, "r")
        self._ends = ends = np.fromfile(f"{self._stem}ends.bin", "<i8").tolist()
        self.counts = {"conversations": len(ends) - 1, "cut": 0, "without_targets": 0}
        extra = "also_trained" if part else "left_out"
        if meta.get(extra):
            self.counts[extra] = meta[extra]
        kept = []
        for first, end in itertools.pairwise(ends):
            # Plain text, whose first token is marked too, goes on in further rows.
            text = first < end and self.mask[first]
            starts = range(first, end - 1, max_length - 1) if text else [first]
            spans = (slice(start, min(end, start + max_length)) for start in starts)
            taught = [span for span in spans if self.mask[span][1:].any()]
            kept += taught
            if not text and end - first > max_length:
                self.counts["cut"] += 1
            if not taught:
                self.counts["without_targets"] += 1
        if packing:
            bins = pack([span.stop - span.start for span in kept], max_length)
            self.rows = [[kept[item] for item in items] for items in bins]
        else:
            self.rows = [[span] for span in kept]
        self.seed = seed
        # The positions in an epoch. Those beyond its rows are empty.
        self.period = len(self.rows)
        self._epoch, self._order = -1, np.empty(0, np.intp)

    @property
    def is_only_text(self) -> bool:
        return all(self.mask[first] for first, end in itertools.pairwise(self._ends) if first < end)

    def in_whole_steps(self, step_rows: int) -> None:
        """Pad each epoch to whole steps, so that no step takes rows from two epochs."""
        self.period = math.ceil(len(self.rows) / step_rows) * step_rows

    def _row_at(self, position: int) -> list[slice]:
        epoch, within = divmod(position, self.period)
        if within >= len(self.rows):
            return []
        if epoch != self._epoch:
            self._epoch, self._order = epoch, permutation(len(self.rows), self.seed, epoch)
        return self.rows[self._order[within]]

    @functools.cached_property
    def _places(self) -> list[str]:
        path = Path(self._stem + PLACES)
        # The first release kept none.
        return json.loads(path.read_text()) if path.exists() else ["a row"] * len(self._ends)

    def place_of(self, span: slice) -> str:
        return self._places[bisect.bisect_right(self._ends, span.start) - 1]

    def order_in_files(self, span: slice) -> tuple[str, int, int]:
        return *order_in_files(self.place_of(span)), span.start

    def longest(self, position: int, count: int) -> LongRow:
        spans = (span for at in range(position, position + count) for span in self._row_at(at))
        span = max(spans, key=lambda span: span.stop - span.start)
        usual = statistics.median_low(s.stop - s.start for row in self.rows for s in row)
        return LongRow(place=self.place_of(span), tokens=span.stop - span.start, usual_tokens=usual)

    def __len__(self) -> int:
        return len(self.rows)

    def lengths(self, position: int, count: int) -> list[int]:
        rows = (self._row_at(position + offset) for offset in range(count))
        return [sum(span.stop - span.start for span in row) for row in rows]

    def take(self, position: int, count: int, multiple: int = 1) -> Arrays:
        """Make a batch of rows from this position on, padded to a multiple of `multiple`.

        Padding is on the right, where a causal model never looks, and masked by position.
        """
        rows = list(filter(None, (self._row_at(position + offset) for offset in range(count))))
        length = math.ceil(max(2, *self.lengths(position, count)) / multiple) * multiple
        # A rank with no rows still has to take part in the step, on a row without targets.
        shape = (max(1, len(rows)), length)
        inputs, positions = np.zeros(shape, np.int64), np.tile(np.arange(length), (shape[0], 1))
        targets = np.full(shape, IGNORED, np.int64)
        for number, row in enumerate(rows):
            at = 0
            for span in row:
                tokens = self.tokens[span].astype(np.int64)
                end = at + len(tokens)
                inputs[number, at:end] = tokens
                # Shifted within the document, so none predicts the first token of the next.
                targets[number, at : end - 1] = np.where(self.mask[span], tokens, IGNORED)[1:]
                positions[number, at:] = np.arange(length - at)
                at = end
        return Arrays(inputs, targets, positions)


class FullRows:
    """Random rows that ask the most of memory for their length: no padding, and all targets."""

    def __init__(self, length: int, vocab_size: int) -> None:
        self.length, self.vocab_size = length, vocab_size

    def lengths(self, position: int, count: int) -> list[int]:
        return [self.length] * count

    def take(self, position: int, count: int, multiple: int = 1) -> Arrays:
        drawn = random_bits(2 * count * self.length, position) % self.vocab_size
        inputs, targets = drawn.astype(np.int64).reshape(2, count, self.length)
        return Arrays(inputs, targets, np.tile(np.arange(self.length), (count, 1)))


# Prepared rows as words again, with their targets marked.


class Stretch(TypedDict):
    text: str
    target: bool


class ShownRow(TypedDict):
    """One conversation, as far as the model sees it."""

    place: str
    tokens: int
    targets: int
    stretches: list[Stretch]


def _shown(rows: ChatRows, span: slice, encoder: Encoder) -> ShownRow:
    # Nothing predicts a row's first token.
    mask = [False, *rows.mask[span][1:].tolist()]
    pairs = zip(rows.tokens[span].tolist(), mask, strict=True)
    stretches = []
    for is_target, stretch in itertools.groupby(pairs, lambda pair: pair[1]):
        text = encoder.tokenizer.decode([token for token, _ in stretch], skip_special_tokens=False)
        stretches.append(Stretch(text=text, target=is_target))
    place = rows.place_of(span)
    return ShownRow(place=place, tokens=len(mask), targets=sum(mask), stretches=stretches)


def first_rows(rows: ChatRows, encoder: Encoder, count: int) -> list[ShownRow]:
    """Decode the `count` rows that come first in their files, with their targets marked."""
    spans = sorted((span for row in rows.rows for span in row), key=rows.order_in_files)
    return [_shown(rows, span, encoder) for span in spans[:count]]
