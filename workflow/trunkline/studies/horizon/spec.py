"""The horizon section: what is compared (methods, models, optimizers) and what is tuned (grids)."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trunkline.spec.arms import Interpreter, Words
from trunkline.spec.base import (
    DISTINCT,
    LISTED,
    Amount,
    Beta,
    Count,
    Names,
    NonNegative,
    Positive,
    Precision,
    Seeds,
    Spec,
    Text,
    Whole,
)
from trunkline.spec.functions import OPTION, AnyLoss, ModelName, OptimizerName, Option, OptionName
from trunkline.spec.methods import Method, MethodName
from trunkline.spec.options import Budget
from trunkline.spec.parts import BYTE_VOCABULARY, Optimizer, Percent, PretrainModel
from trunkline.spec.sources import TextSource, Tokenizer

ScheduleKind = Literal["wsd", "cosine"]
Horizons = Annotated[list[Positive], LISTED, DISTINCT]
Betas = Annotated[list[Beta], LISTED, DISTINCT]
Counts = Annotated[list[Count], LISTED, DISTINCT]
Percents = Annotated[list[Percent], LISTED, DISTINCT]


class Grid(Spec):
    """Every setting of a recipe, by its last name."""

    lr: Annotated[list[Positive], LISTED, DISTINCT] | None = None
    beta1: Betas | None = None
    beta2: Betas | None = None
    eps: Annotated[list[Positive], LISTED, DISTINCT] | None = None
    weight_decay: Annotated[list[NonNegative], LISTED, DISTINCT] | None = None
    clip: Annotated[list[Positive], LISTED, DISTINCT] | None = None
    batch_size: Counts | None = None
    micro_batch: Counts | None = None
    schedule: Annotated[list[ScheduleKind], LISTED, DISTINCT] | None = None
    warmup_steps: Annotated[list[Whole], LISTED, DISTINCT] | None = None
    decay_percent: Percents | None = None
    final_percent: Percents | None = None
    layers: Counts | None = None
    width: Counts | None = None
    heads: Counts | None = None
    ffn_width: Counts | None = None
    context: Counts | None = None
    precision: Annotated[list[Precision], LISTED, DISTINCT] | None = None
    loss: Annotated[list[AnyLoss], LISTED, DISTINCT] | None = None
    loss_chunk: Counts | None = None
    model_function: Annotated[list[ModelName], LISTED, DISTINCT] | None = None
    optimizer_function: Annotated[list[OptimizerName], LISTED, DISTINCT] | None = None
    options: dict[OptionName, Annotated[list[Option], LISTED, DISTINCT]] = {}
    """Lists for the options of your own functions or trainer."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        """A setting may also be written with its place, as in `optimizer.lr`."""
        if not isinstance(value, dict):
            return value
        short: dict[str, Any] = {}
        for key, values in value.items():
            group, _, name = str(key).rpartition(".")
            name = name if group in ("optimizer", "schedule", "model") else key
            name = f"{group}_function" if group and name == "function" else name
            if short.setdefault("schedule" if name == "kind" else name, values) is not values:
                raise ValueError(f'"{name}" is written twice')
        return Spec._refuse_unknown_keys.__func__(cls, short)

    @property
    def axes(self) -> dict[str, list[Any]]:
        axes = {name: sorted(values) for name, values in self if values and name in SETTINGS}
        for name, values in self.options.items():
            axes[OPTION + name] = sorted(values, key=lambda value: (isinstance(value, str), value))
        return axes


SETTINGS = tuple(name for name in Grid.model_fields if name != "options")
Options = dict[OptionName, Option]


def in_order(names: Iterable[str]) -> list[str]:
    """Those that are settings, with the options last."""
    given = set(names)
    options = sorted(name for name in given if name.startswith(OPTION))
    return [name for name in SETTINGS if name in given] + options


def _as_settings(options: Options) -> dict[str, Any]:
    return {OPTION + name: value for name, value in options.items()}


class Compared(Spec):
    """One of the things that are compared. Its own settings and grid replace the section's."""

    grid: Grid = Grid()
    """In place of the section's, setting by setting."""
    options: Options = {}
    """Values for your own functions or trainer."""

    @property
    def fixed(self) -> dict[str, Any]:
        own = {name: value for name, value in self if name in SETTINGS and value is not None}
        return own | _as_settings(self.options)

    @model_validator(mode="after")
    def _set_once(self) -> Self:
        if twice := self.fixed.keys() & self.grid.axes.keys():
            raise ValueError(f'"{min(twice)}" has a value and is in "grid" too: keep one')
        return self


class SweepModel(Spec):
    layers: Count | None = None
    """Decoder layers."""
    width: Count | None = None
    """The hidden size."""
    heads: Count | None = None
    """Attention heads."""
    ffn_width: Count | None = None
    """The feed-forward size."""
    context: Count | None = None
    """Tokens in a sequence."""
    function: ModelName | None = None
    """Your own `module:function`, or else `llama`."""
    parameters: Amount | None = None
    """The count for your own model, or else that of a Llama of these sizes."""

    @property
    def chosen(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in (*PretrainModel.model_fields, "parameters")}
        return {k: v for k, v in (given | {"model_function": self.function}).items() if v}


class NamedModel(SweepModel, Compared):
    batch_size: Count | None = None
    micro_batch: Count | None = None
    warmup_steps: Whole | None = None
    lr: Positive | None = None
    horizons: Horizons | None = None
    """In place of the section's."""
    ranks: Count | None = None
    start_from: Text | None = None
    """An earlier model, whose winner gives this one its settings."""

    @property
    def fixed(self) -> dict[str, Any]:
        return super().fixed | self.chosen


class NamedOptimizer(Compared):
    function: OptimizerName | None = None
    """Your own `module:function`, or else `adamw`."""
    lr: Positive | None = None
    beta1: Beta | None = None
    beta2: Beta | None = None
    eps: Positive | None = None
    weight_decay: NonNegative | None = None
    clip: Positive | None = None
    schedule: ScheduleKind | None = None
    warmup_steps: Whole | None = None
    decay_percent: Percent | None = None
    final_percent: Percent | None = None

    @property
    def fixed(self) -> dict[str, Any]:
        return super().fixed | ({"optimizer_function": self.function} if self.function else {})


class PretrainOptimizer(Optimizer):
    beta2: Beta = 0.98
    weight_decay: NonNegative = 0.1
    function: OptimizerName = "adamw"
    """Or your own `module:function`."""


class Schedule(Spec):
    kind: ScheduleKind = "wsd"
    """With `cosine`, every horizon trains from scratch."""
    warmup_steps: Whole = 20
    """It must end by the shortest horizon's fork."""
    decay_percent: Percent = 10
    """`wsd`: the share of each run that decays."""
    final_percent: Percent = 10
    """`cosine`: the last rate, as a share of the peak."""


def _by_name(value: Any) -> Any:
    """A name alone has no settings of its own."""
    if isinstance(value, dict):
        return {name: {} if own is None else own for name, own in value.items()}
    return value


def _methods(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | dict) or not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of methods, or methods as keys with their own grids")
    methods = [Method.named(name.strip().lower()) for name in names]
    for name, method in zip(names, methods, strict=True):
        if methods.count(method) > 1:
            raise ValueError(f"{name} is listed twice")
    return _by_name(names if isinstance(names, dict) else dict.fromkeys(names))


NOT_EMPTY, BY_NAME = Field(min_length=1), BeforeValidator(_by_name)


class OwnTrainer(Interpreter):
    command: Words
    """Its words, as a list or a line. `{python}` is the interpreter."""


class HorizonStudy(Spec):
    data: TextSource
    """The corpus."""
    tokenizer: Tokenizer = Tokenizer(vocab_size=BYTE_VOCABULARY)
    """Without one, a token is a byte."""
    model: SweepModel | None = None
    """The model, or what all `models` share."""
    batch_size: Count = 16
    """Sequences in a step, over all ranks and workers."""
    micro_batch: Count | None = None
    """Sequences in one forward pass, or else a rank's share of the batch."""
    optimizer: PretrainOptimizer = PretrainOptimizer()
    """The optimizer's settings."""
    schedule: Annotated[
        Schedule, BeforeValidator(lambda value: {"kind": value} if type(value) is str else value)
    ] = Schedule()
    """The rate's schedule, or only its kind."""
    loss: AnyLoss = "chunked_nll"
    """Also `nll`, or your own `module:function`."""
    loss_chunk: Count = 1024
    """The rows of logits that are held at once."""
    precision: Precision = "fp32"
    """`bf16` is autocast over fp32 weights, which is slow on most CPUs."""
    deterministic: bool = False
    """Deterministic kernels on CUDA. A CPU always is."""
    compile: bool = False
    """Use `torch.compile`. Jobs share its kernels in `results/.work/compiled/`."""
    evaluation_tokens: Amount | None = None
    """Evaluate on only the start of the validation split."""
    methods: Annotated[dict[MethodName, Compared], NOT_EMPTY, BeforeValidator(_methods)] = {
        "sync": Compared()
    }
    """A list, or names with a `grid` each: `sync`, or `awc` or `atc` with a number of workers
    and optionally `-ring` or `-complete`."""
    models: Annotated[dict[Text, NamedModel], NOT_EMPTY, BY_NAME] | None = None
    """Models to compare. Their names are •."""
    optimizers: Annotated[dict[Text, NamedOptimizer], NOT_EMPTY, BY_NAME] | None = None
    """Optimizers to compare. Their names are •."""
    horizons: Horizons | None = None
    """Budgets, in tokens per parameter (embedding included). Required, unless each model has its
    own."""
    grid: Grid = Grid()
    """Lists of values to tune."""
    seeds: Seeds = [42]
    """Each sets the initial weights and the order of the samples."""
    winner_seeds: Seeds | None = None
    """More seeds for each horizon's winner. They enter its mean, and not its choice."""
    prune: Literal["none", "lr_ceiling", "race"] = "none"
    """How to spend the longer horizons on what can still win."""
    ranks: Count = 1
    """Processes that share the batch, each with a GPU under `device: cuda`."""
    threads: Count = 1
    """• CPU threads for each rank."""
    options: Options = {}
    """Values for your own functions or trainer, by name."""
    sources: Names | None = None
    """More files that your own code reads, or imports in ways that cannot be seen."""
    trainer: OwnTrainer | None = None
    """A program of your own that trains each run."""
    budget: Budget | None = None
    """• Train only the runs that fit into this."""

    @property
    def fixed(self) -> dict[str, Any]:
        settings = {name: getattr(self, name, None) for name in SETTINGS}
        settings |= dict(self.optimizer) | dict(self.schedule) | _as_settings(self.options)
        settings |= {
            "schedule": settings.pop("kind"),
            "optimizer_function": settings.pop("function"),
        }
        settings |= {"model_function": "llama", "parameters": None}
        return settings | (self.model.chosen if self.model else {})

    @property
    def vocab_size(self) -> int:
        return self.data.vocab_size or self.tokenizer.vocab_size

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("model", "horizons"):
            if not (getattr(self, key) or self.models):
                raise ValueError(f'the key "{key}" is missing')
        for name in self.grid.axes:
            if name.removeprefix("optimizer_") in self.optimizer.model_fields_set:
                raise ValueError(f'"{name}" is in both "grid" and "optimizer": keep one')
        if self.budget and any(model.start_from for model in (self.models or {}).values()):
            raise ValueError('a "budget" cannot price the runs that "start_from" has yet to choose')
        if twice := set(self.seeds) & set(self.winner_seeds or ()):
            raise ValueError(f'{min(twice)} is in both "seeds" and "winner_seeds": keep one')
        if self.data.tokens and not (self.data.vocab_size or "tokenizer" in self.model_fields_set):
            raise ValueError('"data" has tokens, so it needs their "vocab_size"')
        return self
