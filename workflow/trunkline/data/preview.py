"""Prepared rows as words again, with their targets marked."""

import itertools
from typing import TypedDict

from trunkline.data.rows import ChatRows
from trunkline.data.tokenizer import Encoder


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
    """Those that come first in their files."""
    spans = sorted((span for row in rows.rows for span in row), key=rows.order_in_files)
    return [_shown(rows, span, encoder) for span in spans[:count]]
