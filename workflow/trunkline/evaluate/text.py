"""Loss and bits per byte of whole documents, each scored alone."""

from collections.abc import Iterator, Sequence

import numpy as np

from trunkline.base.errors import InputError
from trunkline.evaluate.scores import Coding, LanguageModel, Ratio, Scores, Tokens, Values, Window

# So many documents are tokenized at a time, since lists of Python's numbers are large.
BUNDLE = 256


def encoded(texts: Sequence[str], coding: Coding) -> Iterator[Tokens]:
    for first in range(0, len(texts), BUNDLE):
        for tokens in coding.encode(texts[first : first + BUNDLE]):
            yield np.array(tokens, np.int64)


def rolling_windows(tokens: Tokens, context: int) -> Iterator[Window]:
    """Windows in which each token after the first is a target once. The last is as full as any."""
    count = len(tokens) - 1
    for done in range(0, count, context):
        end = min(done + context, count)
        yield Window(tokens[max(0, end - context) : end + 1], end - done)


def rolling_nats(model: LanguageModel, sequences: Sequence[Tokens]) -> Values:
    """The summed loss of each sequence's tokens after its first."""
    cut = [list(rolling_windows(tokens, model.context)) for tokens in sequences]
    losses = -model.log_likelihoods([window for windows in cut for window in windows])
    owners = np.repeat(np.arange(len(cut)), list(map(len, cut)))
    return np.bincount(owners, losses, len(cut)).astype(float)


def score(model: LanguageModel, texts: Sequence[str], place: str) -> Scores:
    """Every token of a document is a target, so each of its bytes counts once."""
    coding = model.coding
    documents = list(encoded(texts, coding))
    counts = np.array(list(map(len, documents)), float)
    if not counts.sum():
        raise InputError(f"{place}: the evaluation is empty: the tokenizer finds no token in it")
    nats = rolling_nats(model, [np.insert(tokens, 0, coding.start) for tokens in documents])
    sizes = [len(text.encode()) for text in texts]
    pairs = zip(texts, documents, strict=True)
    # A tokenizer that drops characters is not charged for them, which flatters it.
    lossy = sum(coding.decode(tokens.tolist()).strip() != text.strip() for text, tokens in pairs)
    return Scores(
        {"loss": Ratio(nats, counts), "bits_per_byte": Ratio.bits_per_byte(nats, sizes)},
        {"tokens": int(counts.sum()), "bytes": sum(sizes), "lossy": lossy},
        (-nats).tolist(),
    )
