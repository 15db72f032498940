"""Loss and bits per byte of whole documents, or of conversations' answers, each scored alone.

A document follows the tokenizer's start token. One that is longer than the context is scored in
rolling windows, in which each token is a target exactly once. A conversation has the tokens and the
targets that a fine-tune would give it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trunkline.base.errors import InputError
from trunkline.data.turns import conversation_from
from trunkline.evaluate.scores import Coding, LanguageModel, Ratio, Scores, Tokens, Values, Window

# So many documents are tokenized at a time, since lists of Python's numbers are large.
BUNDLE = 256


def encoded(texts: Sequence[str], coding: Coding) -> Iterator[Tokens]:
    for first in range(0, len(texts), BUNDLE):
        for tokens in coding.encode(texts[first : first + BUNDLE]):
            yield np.array(tokens, np.int64)


def rolling_windows(tokens: Tokens, context: int) -> Iterator[Window]:
    """Cut windows in which each token after the first is a target once.

    The last window reaches back into the one before, so that it has a full context too.
    """
    count = len(tokens) - 1
    for done in range(0, count, context):
        end = min(done + context, count)
        yield Window(tokens[max(0, end - context) : end + 1], end - done)


def answer_windows(tokens: Tokens, mask: Sequence[bool], context: int) -> Iterator[Window]:
    """Cut windows in which each target is one once, after as much as fits of what precedes it."""
    first = 1
    for is_target, stretch in itertools.groupby(mask[1:]):
        stop = first + len(list(stretch))
        for start in range(first, stop, context) if is_target else ():
            end = min(start + context, stop)
            yield Window(tokens[max(0, end - context - 1) : end], end - start)
        first = stop


def _nats(model: LanguageModel, cut: Sequence[list[Window]]) -> Values:
    losses = -model.log_likelihoods([window for windows in cut for window in windows])
    owners = np.repeat(np.arange(len(cut)), list(map(len, cut)))
    return np.bincount(owners, losses, len(cut)).astype(float)


def rolling_nats(model: LanguageModel, sequences: Sequence[Tokens]) -> Values:
    """Sum the loss of each sequence's tokens after its first."""
    return _nats(model, [list(rolling_windows(tokens, model.context)) for tokens in sequences])


def score(model: LanguageModel, items: Sequence[str | list[Any]], place: str) -> Scores:
    """Score documents and conversations. Each byte of a document or of an answer counts once."""
    coding, cut, sizes, lossy = model.coding, [], [], 0
    documents = encoded([item for item in items if isinstance(item, str)], coding)
    for item in items:
        if isinstance(item, str):
            tokens, text = next(documents), item
            cut.append(list(rolling_windows(np.insert(tokens, 0, coding.start), model.context)))
            # A tokenizer that drops characters is not charged for them, which flatters it.
            lossy += coding.decode(tokens.tolist()).strip() != text.strip()
        else:
            row = conversation_from(item)
            ids, mask = coding.render(row)
            cut.append(list(answer_windows(np.array(ids, np.int64), mask, model.context)))
            text = "".join(turn.content for turn in row.plain_turns if turn.is_target)
        sizes.append(len(text.encode()))
    counts = np.array([sum(window.targets for window in windows) for windows in cut], float)
    if not counts.sum():
        raise InputError(f"{place}: the evaluation is empty: the tokenizer finds no token in it")
    nats = _nats(model, cut)
    return Scores(
        {"loss": Ratio(nats, counts), "bits_per_byte": Ratio.bits_per_byte(nats, sizes)},
        {"tokens": int(counts.sum()), "bytes": sum(sizes), "lossy": lossy},
        (-nats).tolist(),
    )
