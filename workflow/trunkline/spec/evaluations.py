"""The keys of one of a study's evaluations."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trunkline.spec.base import Amount, Count, Names, Text
from trunkline.spec.functions import FunctionName, Option, OptionName
from trunkline.spec.sources import DataSource

Metric = Literal["text", "multiple_choice"]
SOURCES = ("files", "builtin", "hub", "tokens", "corpus")
# The keys that only one source has, and those that only one way of scoring has.
SOURCE_KEYS = {"hub": {"subset", "revision", "split"}, "tokens": {"vocab_size", "dtype"}}
SCORING_KEYS = {
    "text": {"metric", "text_field"},
    "multiple_choice": {"metric", "context_field", "choices_field", "answer_field"},
    "function": {"options", "sources", "ignored"},
}


class Evaluation(DataSource):
    hub: Text | None = None
    """A Hub dataset, or a folder that is laid out like one."""
    tokens: Names | None = None
    """Files of 16- or 32-bit tokens. They give a loss, and no bits per byte."""
    corpus: Text | None = None
    """The documents that the sweep holds out of one of its `corpora`, or out of `data`."""
    metric: Metric = "text"
    """How the items are scored."""
    limit: Amount | None = None
    """Score only the first so many items. For `tokens`, so many tokens."""
    text_field: Text = "text"
    """`text`: the field that holds a document."""
    context_field: Text = "context"
    """`multiple_choice`: the field that holds the text before the choices, which may be empty."""
    choices_field: Text = "choices"
    """`multiple_choice`: the field that holds the list of choices."""
    answer_field: Text = "answer"
    """`multiple_choice`: the field that holds the right choice, as its index from 0, its letter or
    its text."""
    subset: Text | None = None
    """`hub`: the dataset's configuration."""
    revision: Text | None = None
    """`hub`: a branch, tag or commit, or else `main`."""
    split: Text = "test"
    """`hub`: the split to read."""
    vocab_size: Annotated[Count, Field(ge=2, le=2**24)] | None = None
    """`tokens`: the size of their vocabulary, which is required."""
    dtype: Literal["uint16", "uint32"] | None = None
    """`tokens`: the type of raw files, or else `uint16` if the vocabulary fits."""
    function: FunctionName | None = None
    """Your own `module:function`, in place of `metric`. It needs no source."""
    options: dict[OptionName, Option] = {}
    """`function`: values for its arguments, by name."""
    sources: Names | None = None
    """`function`: more files that it reads."""
    ignored: Names | None = None
    """• `function`: files and folders that it reads and that decide no result."""

    @property
    def kind(self) -> str:
        """The key of its source, or "function" for a function without one."""
        given = [key for key in SOURCES if getattr(self, key) is not None]
        if self.function and not given:
            return "function"
        if len(given) != 1:
            listed = ", ".join(f'"{key}"' for key in SOURCES)
            raise ValueError(f'give exactly one of {listed}, or a "function"')
        return given[0]

    @property
    def scored_by(self) -> str:
        return "function" if self.function else self.metric

    @model_validator(mode="after")
    def _keys_fit(self) -> Self:
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        for keys, chosen in ((SOURCE_KEYS, self.kind), (SCORING_KEYS, self.scored_by)):
            foreign = (given & set().union(*keys.values())) - keys.get(chosen, set())
            if foreign:
                raise ValueError(f'"{min(foreign)}" has no meaning with "{chosen}"')
        has_fields = self.kind in ("files", "hub")
        if "text_field" in given and not has_fields:
            raise ValueError(f'"text_field" has no meaning with "{self.kind}"')
        if self.metric == "multiple_choice" and not has_fields:
            raise ValueError(f'"{self.kind}" has no choices. Use "files" or "hub".')
        if self.limit and self.kind == "function":
            raise ValueError('"limit" needs a source of items')
        if self.tokens and self.function:
            raise ValueError('a "function" takes rows, and "tokens" has none')
        if self.tokens and not self.vocab_size:
            raise ValueError('it has tokens, so it needs their "vocab_size"')
        return self


EvaluationsStudy = Annotated[dict[Text, Evaluation], Field(min_length=1)]
