"""The study file. `config/README.md` describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trunkline.spec.base import (
    DISTINCT,
    LISTED,
    Beta,
    Count,
    Device,
    LossName,
    NonNegative,
    Positive,
    Precision,
    Share,
    Spec,
    Text,
    Whole,
)
from trunkline.spec.parts import (
    BYTE_VOCABULARY,
    FinetuneSettings,
    FreshModel,
    GrpoSettings,
    Optimizer,
    PretrainModel,
    Wsd,
)

Seeds = Annotated[list[Whole], LISTED, DISTINCT]
# Some of a base's keys. `spec.load` checks them once they are laid over it.
Change = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


class Source(Spec):
    files: Annotated[list[Text], LISTED, DISTINCT] | None = None
    builtin: Literal["python-stdlib"] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.files is None) == (self.builtin is None):
            raise ValueError('give exactly one of "files" and "builtin"')
        return self


class TextSource(Source):
    text_field: Text = "text"
    validation_fraction: Share = 0.02
    allow_repeats: bool = False


class HubName(Spec):
    hub: Text
    revision: Text | None = None


class Tokenizer(Spec):
    vocab_size: Annotated[Count, Field(ge=BYTE_VOCABULARY, le=2**24)]
    sample_bytes: Count = 4_000_000
    hub: Text | None = None
    revision: Text | None = None

    @model_validator(mode="after")
    def _trained_or_fetched(self) -> Self:
        if self.revision and not self.hub:
            raise ValueError('"revision" needs "hub"')
        if self.hub and "sample_bytes" in self.model_fields_set:
            raise ValueError('a tokenizer from the Hub is not trained: remove "sample_bytes"')
        return self


class PretrainOptimizer(Optimizer):
    beta2: Beta = 0.98
    weight_decay: NonNegative = 0.1


class Grid(Spec):
    lr: Annotated[list[Positive], LISTED, DISTINCT] | None = None
    beta1: Annotated[list[Beta], LISTED, DISTINCT] | None = None
    beta2: Annotated[list[Beta], LISTED, DISTINCT] | None = None

    @property
    def axes(self) -> dict[str, list[float]]:
        return {name: sorted(values) for name, values in self if values is not None}


class HorizonStudy(Spec):
    data: TextSource
    tokenizer: Tokenizer = Tokenizer(vocab_size=BYTE_VOCABULARY)
    model: PretrainModel
    batch_size: Count = 16
    micro_batch: Count | None = None
    optimizer: PretrainOptimizer = PretrainOptimizer()
    schedule: Wsd = Wsd()
    loss: LossName = "chunked_nll"
    loss_chunk: Count = 1024
    precision: Precision = "fp32"
    deterministic: bool = False
    methods: Annotated[list[Literal["sync"]], LISTED, DISTINCT] = ["sync"]
    horizons: Annotated[list[Positive], LISTED, DISTINCT]
    grid: Grid = Grid()
    seeds: Seeds = [42]
    prune: Literal["none"] = "none"
    ranks: Count = 1
    threads: Count = 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.grid.axes:
            if name in self.optimizer.model_fields_set:
                raise ValueError(f'"{name}" is in both "grid" and "optimizer": keep one')
        if self.batch_size % self.ranks:
            raise ValueError(f"batch_size {self.batch_size} does not divide by {self.ranks} ranks")
        if self.micro_batch and self.micro_batch > (share := self.batch_size // self.ranks):
            raise ValueError(
                f"micro_batch {self.micro_batch} is more than a rank's share of the batch, {share}"
            )
        return self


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
