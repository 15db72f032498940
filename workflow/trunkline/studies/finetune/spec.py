"""The keys of the finetune section, which are also those of a variant's arm."""

from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from trunkline.spec.arms import Process, model_by_source
from trunkline.spec.base import (
    Count,
    Whole,
)
from trunkline.spec.parts import (
    FinetuneSettings,
    FreshModel,
)
from trunkline.spec.sources import FolderName, HubName, RowSource, Tokenizer


class FinetuneSetup(FinetuneSettings, Process):
    data: RowSource
    """The rows. With `builtin`, docstrings ask and functions answer."""
    model: Annotated[FreshModel | HubName | FolderName, BeforeValidator(model_by_source)]
    """The model, which is pretrained or has random weights."""
    tokenizer: Tokenizer | None = None
    """The tokenizer for a model with random weights. Without one, a token is a byte."""

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if not isinstance(self.model, FreshModel) and self.tokenizer is not None:
            raise ValueError('a pretrained model brings its own tokenizer: remove "tokenizer"')
        return self


class FinetuneStudy(FinetuneSetup):
    seed: Whole = 42
    """The seed sets the order of the rows, and what is random in the model."""
    threads: Count = 1
    """• CPU threads for each rank."""

    @model_validator(mode="after")
    def _no_cap(self) -> Self:
        if self.cap_mib:
            raise ValueError('"cap_mib" is for the arms of "variants", and not for a single run')
        return self
