"""What every metric asks of a model, and what it gives back. None of this needs torch.

A metric cuts its items into `Window`s, and asks a `LanguageModel` for their log-likelihoods. It
returns `Scores`, in which each value is a `Ratio` that keeps every item's own amount and weight.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trunkline.data.turns import Conversation
from trunkline.store.evaluations import LARGEST_METRIC

Tokens = NDArray[np.int64]
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Coding:
    """A tokenizer. It adds no token, and a text that spells out a special one is only text."""

    encode: Callable[[Sequence[str]], list[list[int]]]
    decode: Callable[[Sequence[int]], str]
    # What stands before a document, or in place of an empty context.
    start: int
    # Gives a conversation the tokens and the targets that a fine-tune would.
    render: Callable[[Conversation], tuple[list[int], list[bool]]]
    # Whether the model expects that token before any context, as Llama's own tokenizer does.
    always_starts: bool = False


class Window(NamedTuple):
    """Tokens for one pass of a model. The last `targets` of them are scored."""

    tokens: Tokens
    targets: int


class LanguageModel(Protocol):
    @property
    def context(self) -> int:
        """The most tokens that it reads at once."""

    @property
    def coding(self) -> Coding: ...

    def log_likelihoods(self, windows: Sequence[Window]) -> Values:
        """Sum the log-probabilities of each window's targets."""


class Ratio(NamedTuple):
    """A metric item by item. Its value is the sum of `amounts` over the sum of `weights`."""

    amounts: Values
    weights: Values

    @classmethod
    def mean(cls, values: Sequence[float]) -> "Ratio":
        return cls(np.array(values, float), np.ones(len(values)))

    @classmethod
    def bits_per_byte(cls, nats: Values, sizes: Sequence[int]) -> "Ratio":
        return cls(nats / math.log(2), np.array(sizes, float))

    @property
    def value(self) -> float | None:
        """The metric, or None if it is not finite (JSON has no NaN) or stands for infinity."""
        value = float(self.amounts.sum() / self.weights.sum())
        return value if abs(value) < LARGEST_METRIC else None


class Sample(NamedTuple):
    """One answer of a model."""

    prompt: str
    generated: str
    # What was found in it, the right answer, and whether they match if that is what is asked.
    extracted: str | None
    answer: str
    correct: bool | None


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, Ratio]
    # Counts that go with them, such as `bytes`, or the items that were `cut`.
    facts: dict[str, float] = field(default_factory=dict)
    # For each item, the log-likelihood of the document or those of the choices.
    log_likelihoods: list[Any] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)

    def result(self) -> dict[str, Any]:
        """Summarize the scores for a record: each metric's value and items, and the facts."""
        return {
            "metrics": {name: ratio.value for name, ratio in self.metrics.items()},
            "items": {name: len(ratio.weights) for name, ratio in self.metrics.items()},
            **self.facts,
        }
