"""The study file. `config/README.md` describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trunkline.spec.arms import Change, Process, model_by_source
from trunkline.spec.base import (
    Amount,
    Count,
    Device,
    Names,
    NonNegative,
    Seeds,
    Spec,
    Text,
    Whole,
)
from trunkline.spec.parts import (
    FinetuneSettings,
    FreshModel,
)
from trunkline.spec.sources import FolderName, HubName, RowSource, Tokenizer
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.oom.spec import OomStudy


class FinetuneSetup(FinetuneSettings, Process):
    data: RowSource
    """The rows. With `builtin`, docstrings ask and functions answer."""
    model: Annotated[FreshModel | HubName | FolderName, BeforeValidator(model_by_source)]
    """Pretrained, or with random weights."""
    tokenizer: Tokenizer | None = None
    """For random weights, where a token is otherwise a byte."""

    @model_validator(mode="after")
    def _one_tokenizer(self) -> Self:
        if not isinstance(self.model, FreshModel) and self.tokenizer is not None:
            raise ValueError('a pretrained model brings its own tokenizer: remove "tokenizer"')
        return self


class FinetuneStudy(FinetuneSetup):
    seed: Whole = 42
    """It sets the order of the rows, and what is random in the model."""
    threads: Count = 1
    """• CPU threads for each rank."""

    @model_validator(mode="after")
    def _no_cap(self) -> Self:
        if self.cap_mib:
            raise ValueError('"cap_mib" is for the arms of "variants", and not for a single run')
        return self


class LongestSearch(Spec):
    changes: Names | None = None
    """The set-ups to search, or else the first."""
    cap_mib: Count | None = None
    """Or else the arm's, or the whole GPU."""
    step: Annotated[Count, Field(ge=2)] = 256
    """Lengths are multiples of this."""
    up_to: Count = 131_072
    """Or the model's limit, if that is less."""

    @model_validator(mode="after")
    def _one_length_at_least(self) -> Self:
        if self.up_to < self.step:
            raise ValueError(f"up_to {self.up_to} is less than step {self.step}")
        return self


class Arms(Spec):
    a: Change
    """Keys of `base` for the first arm."""
    b: Change
    """Those for the second."""


class VariantsStudy(Spec):
    base: Change
    """The set-up that all pairs start from."""
    arms: Arms = Arms(a={"loss": "nll"}, b={"loss": "chunked_nll"})
    """What is compared."""
    changes: Annotated[dict[Text, Change], Field(min_length=1)] = {"baseline": {}}
    """Set-ups, each with some keys of `base`. Their names are •."""
    seeds: Seeds = [42]
    """Each change has a pair for each."""
    threads: Count = 1
    """CPU threads for each rank."""
    longest: LongestSearch | None = None
    """Search for the longest rows that each arm fits."""


class Keep(Spec):
    """What a sweep leaves in the store beside its results."""

    weights: Literal["all", "winners", "none"] = "all"
    """Whose final weights stay."""
    states: Literal["forks", "last", "none"] = "forks"
    """Which of a trunk's forks stay."""


class Imported(Spec):
    """Runs that were trained elsewhere."""

    files: Names
    """Logs, folders of them, or tables of runs. Patterns work."""
    tokens_per_step: Amount | None = None
    """For logs that count no tokens."""


def _files_alone(value: Any) -> Any:
    return {"files": value} if isinstance(value, str | list) else value


class Study(Spec):
    store: Text = "results/store"
    """• Where runs are kept."""
    device: Device = "cpu"
    """There is no fallback."""
    hardware: Text | None = None
    """A label such as `a100-40gb`, or else the device. Pairs run again when it changes."""
    checkpoint_seconds: NonNegative = 600.0
    """• How often a sweep's run or a single fine-tune saves its state."""
    keep: Keep = Keep()
    """• What stays on disk beside the results."""
    demonstration: bool = False
    """• The summary says that the study was sized for show."""
    published: bool = False
    """• The default target includes the published results."""
    trackio: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    """• A Trackio project to log fine-tunes to. It needs the `trackio` extra."""
    horizon: HorizonStudy | None = None
    """A sweep over growing token budgets."""
    variants: VariantsStudy | None = None
    """One change, compared pairwise under many set-ups."""
    finetune: FinetuneStudy | None = None
    """One fine-tune without a partner."""
    oom: OomStudy | None = None
    """Paired GRPO trials under a memory cap."""
    imported: dict[Text, Annotated[Imported, BeforeValidator(_files_alone)]] | None = None
    """• Runs from elsewhere, by name. Each takes its files alone, or the keys below."""

    @property
    def hardware_label(self) -> str:
        return self.hardware or self.device

    @property
    def store_path(self) -> Path:
        return Path(self.store).expanduser().absolute()
