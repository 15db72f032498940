"""The keys of the finetune section. Those of `FinetuneSetup` are also those of a variant's arm."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trunkline.spec.arms import Process, model_by_source
from trunkline.spec.base import Count, Seeds, Text, Whole
from trunkline.spec.parts import FinetuneSettings, FreshModel
from trunkline.spec.sources import (
    ConversationSource,
    FolderName,
    HubName,
    Tokenizer,
    ValidatedSource,
    WinnerName,
)
from trunkline.studies.finetune.grid import Grid, combinations, grids_in, with_values


def _any_model(value: Any) -> Any:
    if isinstance(value, dict) and "winner" in value:
        return WinnerName.model_validate(value)
    return value if isinstance(value, WinnerName) else model_by_source(value)


class FinetuneSetup(FinetuneSettings, Process):
    data: ConversationSource
    """The rows to train on. With `builtin`, each row has a Python docstring as its prompt and that
    function as its answer."""
    model: Annotated[FreshModel | HubName | FolderName, BeforeValidator(model_by_source)]
    """The model, which is pretrained or has random weights."""
    tokenizer: Tokenizer | None = None
    """The tokenizer for a model with random weights. Without this key, each byte is a token."""

    @model_validator(mode="before")
    @classmethod
    def _one_length(cls, value: Any) -> Any:
        """A null takes back the steps that an earlier layer has set."""
        if not (isinstance(value, dict) and value.get("epochs") is not None):
            return value
        if value.get("steps") is not None:
            raise ValueError('give "steps" or "epochs", not both')
        return {key: item for key, item in value.items() if key != "steps"}

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if not isinstance(self.model, FreshModel) and self.tokenizer is not None:
            raise ValueError('a pretrained model brings its own tokenizer: remove "tokenizer"')
        return self


class FinetuneRun(FinetuneSetup):
    """All that a grid can change."""

    data: ValidatedSource
    """The rows to train on. Here it can also say which rows to validate on."""
    model: Annotated[  # type: ignore[assignment]
        FreshModel | HubName | FolderName | WinnerName, BeforeValidator(_any_model)
    ]
    """The model to start from. Here it can also be a winner of the `horizon` section."""
    validations: Annotated[Count, Field(le=1000)] = 8
    """How many times a run is validated, at evenly spaced steps up to the last. It keeps the
    weights of the best of those steps."""

    @model_validator(mode="after")
    def _no_cap(self) -> Self:
        if self.cap_mib:
            raise ValueError('"cap_mib" is for the arms of "variants", and not for "finetune"')
        return self


class FinetuneStudy(FinetuneRun):
    grid: Annotated[Grid | list[Grid], BeforeValidator(grids_in)] = []
    """The keys to tune, each with a list of values, as in `{lr: [1e-4, 1e-3]}`. Every combination
    is tried. A list of such grids tries those of each."""
    seed: Whole = 42
    """The seed sets the order of the rows, and what is random in the model."""
    seeds: Seeds | None = None
    """Several seeds to train each configuration with, in place of `seed`."""
    choose_by: Text | None = None
    """The name of an evaluation that picks the winner, in place of the validation loss."""
    prune: Literal["none", "race", "model"] = "none"
    """The policy that stops hopeless runs early, after a quarter or after half of their steps."""
    threads: Count = 1
    """• CPU threads for each rank."""

    @model_validator(mode="before")
    @classmethod
    def _required_from_the_grid(cls, value: Any) -> Any:
        """The model and the data may stand in the grid alone."""
        if not (isinstance(value, dict) and value.get("grid")):
            return value
        first = next(combinations(grids_in(value["grid"])))
        lacking = {"model", "data"} - value.keys()
        return with_values(value, {k: v for k, v in first.items() if k.split(".")[0] in lacking})

    @model_validator(mode="after")
    def _one_key_for_seeds(self) -> Self:
        if self.seeds and "seed" in self.model_fields_set:
            raise ValueError('give "seed" or "seeds", not both')
        return self

    @property
    def grids(self) -> list[Grid]:
        return grids_in(self.grid)

    @property
    def all_seeds(self) -> list[int]:
        return sorted(self.seeds or [self.seed])

    @property
    def base(self) -> dict[str, Any]:
        """The keys of a run that it sets."""
        return self.model_dump(exclude_unset=True, include=set(FinetuneRun.model_fields))
