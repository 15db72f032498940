"""The keys of one of a study's evaluations.

An evaluation has a source of items and a way to score them: a built-in metric, or a user's
function, which may do without items. Tasks of lm-evaluation-harness bring both with them. A key
that belongs to another source or way is refused.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from trunkline.spec.base import LISTED, Amount, Count, Names, Text, Whole
from trunkline.spec.functions import FunctionName, Option, OptionName
from trunkline.spec.sources import DataSource

Metric = Literal["text", "multiple_choice", "generate"]
SOURCES = ("files", "builtin", "hub", "tokens", "corpus", "harness")
# The keys that only one source has, and those that only one way of scoring has.
SOURCE_KEYS = {"hub": {"subset", "revision", "split"}, "tokens": {"vocab_size", "dtype"}}
SCORING_KEYS = {
    "text": {"metric", "text_field"},
    "multiple_choice": {"metric", "context_field", "choices_field", "answer_field"},
    "generate": {"metric", "prompt_field", "answer_field", "max_new_tokens", "extract"},
    "harness": {"include_path", "num_fewshot", "apply_chat_template", "sources", "ignored"},
    "function": {"options", "sources", "ignored", "hub_models", "try_first", "higher_is_better"},
}


def _a_pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"this is no regular expression: {error}") from None
    if groups > 1:
        raise ValueError('it has several groups. Keep the answer\'s, and begin others with "(?:".')
    return text


class Evaluation(DataSource):
    hub: Text | None = None
    """The name of a dataset on the Hugging Face Hub, or a folder that is laid out like one."""
    tokens: Names | None = None
    """Files of text that is already tokenized, with 16 or 32 bits a token. They give a loss, but no
    bits per byte."""
    corpus: Text | None = None
    """The name of one of the sweep's `corpora`, or `data`. The documents that the sweep holds out
    of it are scored."""
    harness: Names | None = None
    """Tasks or groups of lm-evaluation-harness, which needs the extra `harness`."""
    metric: Metric = "text"
    """How the items are scored."""
    limit: Amount | None = None
    """Score only this many items, from the start. With `tokens`, it counts tokens."""
    text_field: Text = "text"
    """For `text`: the field that holds a document. A row without it may be a conversation."""
    context_field: Text = "context"
    """For `multiple_choice`: the field that holds the text before the choices, which may be
    empty."""
    choices_field: Text = "choices"
    """For `multiple_choice`: the field that holds the list of choices."""
    answer_field: Text = "answer"
    """For `multiple_choice`: the field that holds the right choice, as its index from 0, its letter
    or its text. For `generate`: the one that holds the right answer."""
    prompt_field: Text | None = None
    """For `generate`: the field that holds the question, or the turns before the answer. By default
    it is `prompt`, `question`, `problem` or `messages`."""
    max_new_tokens: Count = 256
    """For `generate`: the most tokens in an answer."""
    extract: Annotated[str, AfterValidator(_a_pattern)] | None = None
    """For `generate`: a regular expression that finds the answer, as its group or else its whole
    match. By default the whole text counts."""
    include_path: Text | None = None
    """With `harness`: a folder of your own tasks."""
    num_fewshot: Whole | None = None
    """With `harness`: the number of examples before each item. By default it is the task's own."""
    apply_chat_template: bool = False
    """With `harness`: put each item to the model as a user's turn."""
    subset: Text | None = None
    """With `hub`: the name of the dataset's subset, which the Hub calls a configuration."""
    revision: Text | None = None
    """With `hub`: a branch, tag or commit. By default it is `main`."""
    split: Text = "test"
    """With `hub`: the split to read."""
    vocab_size: Annotated[Count, Field(ge=2, le=2**24)] | None = None
    """With `tokens`: the size of their vocabulary, which is required."""
    dtype: Literal["uint16", "uint32"] | None = None
    """With `tokens`: the type of the numbers in raw files. By default it is `uint16` if the
    vocabulary fits into that."""
    function: FunctionName | None = None
    """A function of your own that scores the model, as `module:function`, in place of `metric`. It
    works with or without a source of items."""
    options: dict[OptionName, Option] = {}
    """With `function`: values for its arguments, by name."""
    sources: Names | None = None
    """With `function` or `include_path`: files that it reads and that Trunkline does not find by
    itself."""
    ignored: Names | None = None
    """• With `function` or `include_path`: files and folders that it reads and that decide no
    result."""
    hub_models: Names | None = None
    """With `function`: the models that it loads from the Hub, each as NAME or NAME@REVISION."""
    higher_is_better: Annotated[list[Text], LISTED] | None = None
    """• With `function`: those of its metrics of which more is better. Of all others, less is."""
    try_first: bool = True
    """• With `function`: try it on an untrained model and a few items before anything is
    trained."""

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
        return "function" if self.function else "harness" if self.harness else self.metric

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
        if self.metric == "generate" and not has_fields:
            raise ValueError(f'"{self.kind}" has no questions. Use "files" or "hub".')
        if self.harness and self.function:
            raise ValueError('give "harness" or "function", not both')
        if self.limit and self.kind == "function":
            raise ValueError('"limit" needs a source of items')
        if self.tokens and self.function:
            raise ValueError('a "function" takes rows, and "tokens" has none')
        if self.tokens and not self.vocab_size:
            raise ValueError('it has tokens, so it needs their "vocab_size"')
        return self


EvaluationsStudy = Annotated[dict[Text, Evaluation], Field(min_length=1)]
