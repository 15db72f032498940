"""The study keys that say where data, pretrained models and tokenizers come from.

A source of data names exactly one of `files`, `builtin`, `hub` and, for pretraining, `tokens`.
`TextSource` is a corpus to pretrain on, and `RowSource` has the rows of a fine-tune or a GRPO task.
A key that has no meaning for the chosen source is refused.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from trunkline.base.conditions import Condition
from trunkline.spec.base import Amount, Count, Names, Positive, Share, Spec, Text, as_amount
from trunkline.spec.parts import BYTE_VOCABULARY

# The keys that each kind of text source has.
TEXT_KEYS = {
    "files": {"text_field", "validation_fraction", "where"},
    "builtin": {"text_field", "validation_fraction"},
    "hub": {
        *("subset", "revision", "split", "text_field"),
        *("validation_split", "validation_documents", "where"),
    },
    "tokens": {"validation_tokens", "validation_fraction", "vocab_size", "dtype"},
}


class DataSource(Spec):
    files: Names | None = None
    """File names or patterns, such as `data/**/*.parquet`. Only their content counts, so moving
    them trains nothing."""
    builtin: Literal["python-stdlib", "python-code", "python-prose"] | None = None
    """Text that needs no download: the installed Python's standard library without its tests. You
    can take all of it, its functions (`python-code`) or its docstrings (`python-prose`)."""

    @property
    def kind(self) -> str:
        kinds = [key for key in TEXT_KEYS if key in type(self).model_fields]
        given = [key for key in kinds if getattr(self, key) is not None]
        if len(given) != 1:
            *others, last = (f'"{key}"' for key in kinds)
            raise ValueError(f"give exactly one of {', '.join(others)} and {last}")
        return given[0]

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        assert self.kind
        return self


class RowSource(DataSource):
    """Conversations, prompts with completions, or plain text."""

    hub: Text | None = None
    """The name of a dataset on the Hugging Face Hub, or a folder that is laid out like one."""
    subset: Text | None = None
    """With `hub`: the name of the dataset's subset, which the Hub calls a configuration."""
    revision: Text | None = None
    """With `hub`: a branch, tag or commit. By default it is `main`."""
    split: Text = "train"
    """With `hub`: the split to read."""
    max_rows: Amount | None = None
    """Read only this many rows: the first ones from `hub`, and otherwise a fixed sample."""
    messages_field: Text | None = None
    """The field that holds the turns, if it has an unusual name."""
    prompt_field: Text | None = None
    """The field that holds the prompt or question, if it has an unusual name."""
    completion_field: Text | None = None
    """The field that holds the completion or answer, if it has an unusual name."""
    text_field: Text | None = None
    """The field that holds plain text, if it has an unusual name."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        fields = sorted(key for key in given if key.endswith("_field"))
        foreign = given & {"subset", "revision", "split"} if self.kind != "hub" else set()
        if self.builtin:
            foreign |= set(fields)
        if foreign:
            raise ValueError(f'"{min(foreign)}" has no meaning with "{self.kind}"')
        if self.builtin not in (None, "python-stdlib"):
            raise ValueError(f'"{self.builtin}" has no rows. Use "python-stdlib".')
        if len(fields) > 1 and fields != ["completion_field", "prompt_field"]:
            raise ValueError(f'"{fields[0]}" and "{fields[-1]}" are two forms of row: keep one')
        return self


class ConversationSource(RowSource):
    last_turn_only: bool = False
    """Learn only the assistant's last turn of each conversation."""
    ignore_fields: Annotated[Names, AfterValidator(sorted)] = []
    """Fields of a row or of its turns that are ignored, where they would otherwise be used or
    refused."""


class ValidatedSource(ConversationSource):
    validation_fraction: Share | None = None
    """The share of the rows that is held out, to validate on."""
    validation_files: Names | None = None
    """Files of rows to validate on, in place of `validation_fraction`."""
    validation_split: Text | None = None
    """With `hub`: the split to validate on, in place of `validation_fraction`."""

    @model_validator(mode="after")
    def _one_validation(self) -> Self:
        given = [key for key, value in self if key.startswith("validation_") and value]
        if len(given) > 1:
            raise ValueError(f'give "{given[0]}" or "{given[1]}", not both')
        if self.validation_split and not self.hub:
            raise ValueError(f'"validation_split" has no meaning with "{self.kind}"')
        if self.validation_split == self.split:
            raise ValueError('"validation_split" is the split that is trained on')
        return self


def _conditions(texts: list[str]) -> list[str]:
    """Write conditions in one way, so that their spaces and their order change no identity."""
    conditions = set(map(Condition.of, texts))
    for each in conditions:
        if re.search(r"[<>=]|^['\"]", each.wanted):
            raise ValueError(
                f'"{each}" is not one condition with a plain value. Write it without quotes, and '
                "several as a list."
            )
    return sorted(map(str, conditions))


class TextSource(DataSource):
    hub: Text | None = None
    """The name of a dataset on the Hugging Face Hub, which is streamed, or a folder that is laid
    out like one."""
    tokens: Names | None = None
    """Files of text that is already tokenized, with 16 or 32 bits a token. They are read where they
    lie, in this order."""
    text_field: Text = "text"
    """The field of each row that holds the text."""
    validation_fraction: Share = 0.02
    """The share of the data that is held out for validation. It cannot be used with `hub`."""
    subset: Text | None = None
    """With `hub`: the name of the dataset's subset, which the Hub calls a configuration."""
    revision: Text | None = None
    """With `hub`: a branch, tag or commit. By default it is `main`."""
    split: Text = "train"
    """With `hub`: the split to train on."""
    validation_split: Text | None = None
    """With `hub`: the split to validate on. Without this key, the first 10,000 documents are held
    out."""
    validation_documents: Amount | None = None
    """With `hub`: the number of documents to validate on."""
    validation_tokens: Names | None = None
    """With `tokens`: files of tokens to validate on. Without this key, the end of the training
    tokens is held out."""
    vocab_size: Annotated[Count, Field(ge=2, le=2**24)] | None = None
    """With `tokens`: the size of their vocabulary."""
    dtype: Literal["uint16", "uint32"] | None = None
    """With `tokens`: the type of the numbers in raw files. By default it is `uint16` if the
    vocabulary fits into that."""
    where: Annotated[Names, AfterValidator(_conditions)] | None = None
    """Read only the rows that meet a condition such as `score>=3`, or all of a list of them. A dot
    reaches into a field, as in `meta.language=en`."""
    max_tokens: Amount | None = None
    """Train on only this many of its tokens. It then counts as a corpus of that size."""
    allow_repeats: bool = False
    """• Allow runs that are so long that they read the corpus more than once."""

    @model_validator(mode="after")
    def _keys_fit_the_source(self) -> Self:
        given = {key for key in self.model_fields_set if getattr(self, key) is not None}
        foreign = given - {self.kind, "allow_repeats", "max_tokens"} - TEXT_KEYS[self.kind]
        if foreign:
            raise ValueError(f'"{min(foreign)}" has no meaning with "{self.kind}"')
        if {"validation_tokens", "validation_fraction"} <= given:
            raise ValueError('give "validation_tokens" or "validation_fraction", not both')
        if self.validation_split == self.split:
            raise ValueError('"validation_split" is the split that is trained on. Leave it out.')
        return self


class HubName(Spec):
    hub: Text
    """The name of a pretrained model on the Hugging Face Hub."""
    revision: Text | None = None
    """With `hub`: a branch, tag or commit. By default it is `main`."""


class FolderName(Spec):
    folder: Text
    """A folder that `save_pretrained` wrote. Only its content counts, so moving it trains
    nothing."""


class WinnerName(Spec):
    stage: Text | None = None
    """The stage whose winner it starts from: `horizon`, `finetune` or an entry of `stages`. Each of
    that stage's lines goes on as a line, and each seed continues the run with that seed."""
    winner: Names | None = None
    """Only the line that has these names, such as `muon` or `[small, muon]`. Without `stage`, it
    names one line of `horizon`, whose run with the lowest seed starts every run."""
    horizon: Annotated[Positive, BeforeValidator(as_amount)] | None = None
    """The horizon whose winner is taken. By default it is the longest."""

    @property
    def words(self) -> str:
        """How a table names the model."""
        at = f" at {self.horizon:g}" if self.horizon else ""
        named = " in ".join(filter(None, [", ".join(self.winner or ()), self.stage]))
        return f"the winner of {named}{at}"

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not (self.stage or self.winner):
            raise ValueError('give "stage" or "winner"')
        return self


class Tokenizer(Spec):
    vocab_size: Annotated[Count, Field(ge=BYTE_VOCABULARY, le=2**24)]
    """The size of the vocabulary. The least is 257, for the bytes and EOS, and a larger one learns
    a byte-level BPE. With `hub`, give the size that the tokenizer has."""
    sample_bytes: Amount = 4_000_000
    """The bytes of training text that the BPE learns from."""
    hub: Text | None = None
    """A repository on the Hub whose tokenizer is used, so that none is learned."""
    revision: Text | None = None
    """With `hub`: a branch, tag or commit. By default it is `main`."""

    @model_validator(mode="after")
    def _trained_or_fetched(self) -> Self:
        if self.revision and not self.hub:
            raise ValueError('"revision" needs "hub"')
        if self.hub and "sample_bytes" in self.model_fields_set:
            raise ValueError('a tokenizer from the Hub is not trained: remove "sample_bytes"')
        return self


class SweepTokenizer(Tokenizer):
    vocab_size: Annotated[Count, Field(ge=BYTE_VOCABULARY, le=2**24)] = BYTE_VOCABULARY
    corpus: Text | None = None
    """With several `corpora`: the one that the tokenizer learns from."""

    @property
    def learns(self) -> bool:
        return not self.hub and self.vocab_size > BYTE_VOCABULARY

    @model_validator(mode="after")
    def _size_and_corpus(self) -> Self:
        if self.hub and self.corpus:
            raise ValueError('a tokenizer from the Hub is not trained: remove "corpus"')
        if (self.hub or self.corpus) and "vocab_size" not in self.model_fields_set:
            raise ValueError('the key "vocab_size" is missing')
        return self
