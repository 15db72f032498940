"""The keys of the finetune section. Those of `FinetuneSetup` are also those of a variant's arm.

A `FinetuneRun` adds what only a sweep's run has, such as validation and other optimizers, and the
`FinetuneStudy` adds the keys of the sweep itself.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from trunkline.spec.arms import Process, TrainerSetup, model_by_source
from trunkline.spec.base import DISTINCT, LISTED, Count, Names, Seeds, Spec, Text, Whole, leaves
from trunkline.spec.functions import FUNCTION, NestedOption, OptionName
from trunkline.spec.optimizers import OPTIMIZERS, optimizer_named
from trunkline.spec.parts import (
    FinetuneSchedule,
    FinetuneSettings,
    FreshModel,
    Lora,
    OptimizerSettings,
    by_its_kind,
)
from trunkline.spec.recipes import TrlObjective
from trunkline.spec.settings import OWN_SETTINGS
from trunkline.spec.sources import (
    ConversationSource,
    FolderName,
    HubName,
    Tokenizer,
    ValidatedSource,
    WinnerName,
)
from trunkline.spec.trl import OUR_KEYS, REWARDS, TRAINERS, refuse_ours
from trunkline.sweep.keys import (
    A_CHOICE,
    NAMES_ALONE,
    NOT_EMPTY,
    ChooseBy,
    SweepKeys,
    flat_grids,
    with_values,
)

_OWN_FIELDS: dict[str, Any] = {
    own.key: (own.type, Field(own.default, description=own.description)) for own in OWN_SETTINGS
}
_OwnSettings: Any = create_model("OwnOptimizerSettings", __base__=Spec, **_OWN_FIELDS)


def _built_in(name: str) -> str:
    found = optimizer_named(name)
    if not found:
        raise ValueError(f'a fine-tune takes {", ".join(OPTIMIZERS)}, and not "{name}"')
    return found


class FinetuneOptimizer(_OwnSettings, OptimizerSettings):
    function: Annotated[str, AfterValidator(_built_in)] = "adamw"
    """The optimizer: `adamw`, `muon`, `soap`, `lion`, `ademamix` or `schedule_free`."""


# The other names that a grid has for some keys. They are also those of the tables' columns.
SHORT_NAMES = {name: f"optimizer.{name}" for name in FinetuneOptimizer.model_fields}
SHORT_NAMES["optimizer_function"] = SHORT_NAMES.pop("function")
SHORT_NAMES |= {f"lora_{name}": f"lora.{name}" for name in Lora.model_fields}
SHORT_NAMES |= {name: f"schedule.{name}" for name in ("warmup_percent", "warmup_steps")}
# The tables have other columns by the names of the last three keys.
COLUMNS = {key: name for name, key in SHORT_NAMES.items()}
COLUMNS |= {"loss": "loss_function", "steps": "planned_steps", "optimizer": "optimizer_settings"}


def _a_grid(written: Any) -> Any:
    flat_grids(written, SHORT_NAMES)
    return written or {}


Grids = Annotated[dict[Any, Any] | list[dict[Any, Any]], BeforeValidator(_a_grid)]


class NamedFinetuneOptimizer(FinetuneOptimizer):
    schedule: Annotated[FinetuneSchedule | None, BeforeValidator(by_its_kind)] = None
    """A schedule for this entry alone."""
    grid: Grids = {}
    """Values to tune for this entry alone. A list here replaces the section's list for that key,
    and the section's other lists still apply."""


def _any_model(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() & {"winner", "stage"}:
        return WinnerName.model_validate(value)
    return value if isinstance(value, WinnerName) else model_by_source(value)


AnyModel = Annotated[FreshModel | HubName | FolderName | WinnerName, BeforeValidator(_any_model)]


def _a_reward(name: str) -> str:
    if name not in REWARDS and not FUNCTION.fullmatch(name):
        raise ValueError(f'expected "{REWARDS[0]}" or your own "module:function", not "{name}"')
    return name


RewardName = Annotated[str, AfterValidator(_a_reward)]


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
        if self.model and not isinstance(self.model, FreshModel) and self.tokenizer is not None:
            raise ValueError('a pretrained model brings its own tokenizer: remove "tokenizer"')
        return self


class FinetuneRun(FinetuneSetup):
    """All that a grid can change."""

    data: ValidatedSource | None = None  # type: ignore[assignment]
    """The rows to train on. Here it can also say which rows to validate on."""
    model: AnyModel | None = None  # type: ignore[assignment]
    """The model to start from. Here it can also be the winner of another stage."""
    objective: Literal["sft", TrlObjective] = "sft"
    """What is learnt: the rows' answers (`sft`), or by TRL's trainers a preference (`dpo`), good
    and bad answers (`kto`) or a `reward` (`grpo`). TRL needs the extra `trl`."""
    options: dict[OptionName, NestedOption] = {}
    """More fields of TRL's config, or values for the placeholders of a `trainer`. A grid can tune
    them by their names."""
    reward: Annotated[list[RewardName], LISTED, DISTINCT] | None = None
    """For `grpo`: `exact_match`, or your own `module:function` with TRL's signature, or a list of
    rewards that are added up."""
    trainer: TrainerSetup | None = None
    """A script of your own that trains each run, with `{placeholders}` in its command."""
    sources: Names | None = None
    """Files that your script or your rewards read, and that Trunkline does not find by itself."""
    ignored: Names | None = None
    """• Files and folders that they read, and that decide no result."""
    hub_models: Names | None = None
    """More models that they load from the Hub, each as NAME or NAME@REVISION."""
    optimizer: FinetuneOptimizer = FinetuneOptimizer()
    """The optimizer and its settings."""
    threads: Count = 1
    """• CPU threads for each rank."""
    validations: Annotated[Count, Field(le=1000)] = 8
    """How many times a run is validated, at evenly spaced steps up to the last. It keeps the
    weights of the best of those steps, or under TRL those of the last."""

    @model_validator(mode="before")
    @classmethod
    def _with_trls_names(cls, value: Any) -> Any:
        """Hand the options that have a key of ours on to that key."""
        is_trls = isinstance(value, dict) and value.get("objective") in TRAINERS
        if not (is_trls and isinstance(value.get("options"), dict)):
            return value
        options, written = dict(value["options"]), leaves(value)
        for field in options:
            refuse_ours(str(field))
        moved = {OUR_KEYS[field]: options.pop(field) for field in OUR_KEYS if field in options}
        for field in (field for field in value["options"] if OUR_KEYS.get(field) in written):
            raise ValueError(f'give "options.{field}" or "{OUR_KEYS[field]}", not both')
        return with_values(value | {"options": options}, moved)

    @property
    def is_ours(self) -> bool:
        """Whether Trunkline's own loop trains it."""
        return self.objective == "sft" and not self.trainer

    @model_validator(mode="after")
    def _no_cap(self) -> Self:
        if self.cap_mib:
            raise ValueError('"cap_mib" is for the arms of "variants", and not for "finetune"')
        return self


class FinetuneStudy(SweepKeys, FinetuneRun):
    grid: Grids = {}
    """The keys to tune, each with a list of values, as in `{lr: [1e-4, 1e-3]}`. Every combination
    is tried. A list of such grids tries those of each."""
    optimizers: Annotated[dict[Text, NamedFinetuneOptimizer], NOT_EMPTY, NAMES_ALONE] | None = None
    """Optimizers to compare, each under a name, as in `{adamw: , muon: }`. An entry has the keys of
    `optimizer`, and a `grid`. If it has the name of an optimizer, that is its `function`."""
    seed: Whole = 42
    """The seed sets the order of the rows, and what is random in the model. A stage that gives none
    takes the seeds of the one that it starts from."""
    seeds: Seeds | None = None  # type: ignore[assignment]
    """Several seeds to train each configuration with, in place of `seed`."""
    choose_by: Annotated[ChooseBy | None, A_CHOICE] = None
    """The name of an evaluation that picks the winner, in place of the validation loss, or
    `{evaluation, metric}`, or a list of those for their mean."""
    prune: Literal["none", "race", "model"] = "none"
    """The policy that stops hopeless runs early, after a quarter or after half of their steps."""

    @model_validator(mode="after")
    def _one_key_for_seeds(self) -> Self:
        if self.seeds and "seed" in self.model_fields_set:
            raise ValueError('give "seed" or "seeds", not both')
        return self

    @property
    def all_seeds(self) -> list[int]:
        return sorted(self.seeds or [self.seed])

    @property
    def is_a_sweep(self) -> bool:
        grids = self.grid if isinstance(self.grid, list) else [self.grid]
        return any(grids) or bool(self.lines or self.optimizers)

    @property
    def compares(self) -> bool:
        return len(self.lines or ()) > 1 or len(self.optimizers or ()) > 1
