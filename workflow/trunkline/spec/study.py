"""The study file. `config/README.md` describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trunkline.spec.base import (
    Count,
    Device,
    NonNegative,
    Seeds,
    Spec,
    Text,
)
from trunkline.spec.parts import (
    FinetuneSettings,
    FreshModel,
    GrpoSettings,
)
from trunkline.spec.sources import HubName, Source, Tokenizer
from trunkline.spec.sweep import HorizonStudy

# Some of a base's keys. `spec.load` checks them once they are laid over it.
Change = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


def _model_by_source(value: Any) -> Any:
    """Choose the model's form first, so that an error speaks of that form alone."""
    if isinstance(value, FreshModel | HubName):
        return value
    from_hub = isinstance(value, dict) and "hub" in value
    return (HubName if from_hub else FreshModel).model_validate(value)


class FinetuneSetup(FinetuneSettings):
    data: Source
    model: Annotated[FreshModel | HubName, BeforeValidator(_model_by_source)]
    tokenizer: Tokenizer | None = None

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if isinstance(self.model, HubName) and self.tokenizer is not None:
            raise ValueError('a model from the Hub brings its own tokenizer: remove "tokenizer"')
        return self


class Arms(Spec):
    a: Change
    b: Change


class VariantsStudy(Spec):
    base: Change
    arms: Arms = Arms(a={"loss": "nll"}, b={"loss": "chunked_nll"})
    changes: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    seeds: Seeds = [42]
    threads: Count = 1


class OomSetup(GrpoSettings):
    risk_tier: Text | None = None


class OomStudy(Spec):
    base: Change
    configurations: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    seeds: Seeds = [42]
    threads: Count = 1


class Keep(Spec):
    """What a sweep leaves in the store beside its results."""

    weights: Literal["all", "winners", "none"] = "all"
    states: Literal["forks", "last", "none"] = "forks"


class Study(Spec):
    store: Text = "results/store"
    device: Device = "cpu"
    hardware: Text | None = None
    checkpoint_seconds: NonNegative = 600.0
    keep: Keep = Keep()
    demonstration: bool = False
    published: bool = False
    horizon: HorizonStudy | None = None
    variants: VariantsStudy | None = None
    oom: OomStudy | None = None

    @property
    def hardware_label(self) -> str:
        return self.hardware or self.device

    @property
    def store_path(self) -> Path:
        return Path(self.store).expanduser().absolute()
