"""The horizon section: what is compared, such as methods or mixes, and what is tuned (grids).

The keys that are settings come from `spec.settings`, through base classes that are built here.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)

from trunkline.spec.arms import Interpreter, Program, Words
from trunkline.spec.base import (
    DISTINCT,
    LISTED,
    Amount,
    Count,
    Names,
    Positive,
    Seeds,
    Spec,
    Text,
    refuse_unknown_keys,
)
from trunkline.spec.functions import OPTION, Option, OptionName
from trunkline.spec.methods import Method, MethodName
from trunkline.spec.options import Budget
from trunkline.spec.setting import Group, Setting
from trunkline.spec.settings import BY_NAME, SETTINGS, settings_of
from trunkline.spec.sources import SweepTokenizer, TextSource
from trunkline.studies.horizon.weights import Weights

Horizons = Annotated[list[Positive], LISTED, DISTINCT]
Options = dict[OptionName, Option]
# The name of the corpus under `data`.
ONLY_CORPUS = "data"
# A grid may name a setting with its place, as in `optimizer.lr`.
GROUPS = ("optimizer", "schedule", "model")
BY_PLACE = {setting.place: setting for setting in SETTINGS}
# The settings that an entry of `models` can fix beside those of `model`, by their keys there.
PER_MODEL = {name: BY_NAME[name] for name in ("batch_size", "micro_batch", "warmup_steps", "lr")}
# The settings that an entry of `optimizers` can fix, by their keys there.
PER_OPTIMIZER = {
    "function": BY_NAME["optimizer_function"],
    **{setting.key: setting for setting in settings_of("optimizer")},
    **{setting.name: setting for setting in settings_of("schedule")},
}


def _model_with(name: str, fields: dict[str, Any]) -> Any:
    return create_model(name, __base__=Spec, **fields)


def _group_model(group: Group) -> Any:
    """A model with a key for each setting of a group, with its default and its description."""
    fields = {}
    for setting in settings_of(group):
        # In an entry of `models`, a null leaves the setting as the section has it.
        may_be_null = setting.default is None or group == "model"
        annotation = setting.type | None if may_be_null else setting.type
        fields[setting.key] = annotation, Field(setting.default, description=setting.description)
    return _model_with(f"{group.title()}Keys", fields)


def _optional_model(name: str, settings: dict[str, Setting]) -> Any:
    """A model with these keys, each of which may be left out."""
    return _model_with(name, {key: (item.type | None, None) for key, item in settings.items()})


def _grid_field(setting: Setting) -> tuple[Any, Any]:
    values: Any = Annotated[list[setting.type], LISTED, DISTINCT]  # type: ignore[name-defined]
    return values | None, Field(None, description=f"Values for `{setting.place}`.")


_GridSettings: Any = _model_with("GridSettings", {s.name: _grid_field(s) for s in SETTINGS})
_ModelSettings: Any = _group_model("model")
_OptimizerSettings: Any = _group_model("optimizer")
_ScheduleSettings: Any = _group_model("schedule")
_RunSettings: Any = _group_model("run")
_PerModel: Any = _optional_model("PerModel", PER_MODEL)
_PerOptimizer: Any = _optional_model("PerOptimizer", PER_OPTIMIZER)


def _given(entry: Spec, settings: dict[str, Setting]) -> dict[str, Any]:
    """The values that an entry gives for these keys, by the names of their settings."""
    written = (key for key in settings if key in entry.model_fields_set)
    values = {settings[key].name: getattr(entry, key) for key in written}
    return {name: value for name, value in values.items() if value is not None}


def _values(holder: Spec, settings: Iterable[Setting]) -> dict[str, Any]:
    """The value or the default of each of these settings, by name."""
    return {setting.name: getattr(holder, setting.key) for setting in settings}


def _as_settings(options: Options) -> dict[str, Any]:
    return {OPTION + name: value for name, value in options.items()}


def _grid_name(key: Any) -> Any:
    """The setting that a key of a grid means, however it is written."""
    if key in BY_PLACE:
        return BY_PLACE[key].name
    group, _, name = str(key).rpartition(".")
    short = name if group in GROUPS else key
    return "schedule" if short == "kind" else short


class Budgets(Spec):
    """Horizons that are the same for a model of any size."""

    tokens: Annotated[list[Amount], LISTED, DISTINCT] | None = None
    """Budgets in tokens."""
    flops: Horizons | None = None
    """Budgets in floating-point operations of training."""

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        if (self.tokens is None) == (self.flops is None):
            raise ValueError('give exactly one of "tokens" and "flops"')
        return self


def _horizons_by_form(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Choose the form first, so that an error speaks of that form alone."""
    if isinstance(value, dict | Budgets):
        return Budgets.model_validate(value)
    return TypeAdapter(Horizons).validate_python(value)


AnyHorizons = Annotated[Horizons | Budgets, WrapValidator(_horizons_by_form)]


class Grid(_GridSettings, Spec):
    """Lists of values to tune, for any of the settings."""

    options: dict[OptionName, Annotated[list[Option], LISTED, DISTINCT]] = {}
    """Values for each option of your own functions or trainer."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        """Shorten keys such as `optimizer.lr` before they are checked."""
        if not isinstance(value, dict):
            return value
        lists: dict[str, Any] = {}
        for key, values in value.items():
            name = _grid_name(key)
            if name in lists:
                raise ValueError(f'"{name}" is written twice')
            lists[name] = values
        refuse_unknown_keys(lists, cls.model_fields)
        return lists

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The sorted values of each setting and option that is tuned."""
        axes = {name: sorted(values) for name, values in self if values and name in BY_NAME}
        for name, values in self.options.items():
            axes[OPTION + name] = sorted(values, key=lambda value: (isinstance(value, str), value))
        return axes


def _grids_by_form(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """Choose the form first, so that an error speaks of that form alone."""
    if not isinstance(value, list):
        return Grid.model_validate(value)
    if not value:
        raise ValueError("the list is empty")
    return TypeAdapter(list[Grid]).validate_python(value)


Grids = Annotated[Grid | list[Grid], WrapValidator(_grids_by_form)]


def grids_of(grid: Grid | list[Grid]) -> list[dict[str, list[Any]]]:
    """The axes of a grid, or of each grid of a union."""
    grids: list[Any] = grid if isinstance(grid, list) else [grid]
    return [each.axes for each in grids]


def tuned_by_any(grid: Grid | list[Grid]) -> set[str]:
    return {name for axes in grids_of(grid) for name in axes}


def _tuned_by_all(grid: Grid | list[Grid]) -> set[str]:
    return set.intersection(*map(set, grids_of(grid)))


def _extended_name(key: Any) -> Any:
    """The setting or option that an item of `extend` means."""
    name = _grid_name(key) if isinstance(key, str) else key
    if name in BY_NAME and BY_NAME[name].group == "model":
        raise ValueError(f'"{name}" is part of the model, so compare it under "models"')
    return name


class Compared(Spec):
    """One of the things that are compared. Its settings and grid replace the section's."""

    grid: Grids = Grid()
    """Values to tune for this entry alone. Each list replaces the section's for that setting."""
    options: Options = {}
    """Values for your own functions or trainer."""

    @property
    def fixed(self) -> dict[str, Any]:
        """The settings and options that it gives one value."""
        return _as_settings(self.options)

    @property
    def setting_names(self) -> set[str]:
        """The settings and options that it fixes or tunes."""
        return {*self.fixed, *tuned_by_any(self.grid)}

    @model_validator(mode="after")
    def _set_once(self) -> Self:
        twice = self.fixed.keys() & _tuned_by_all(self.grid)
        if twice:
            raise ValueError(f'"{min(twice)}" has a value and is in "grid" too: keep one')
        return self


class SweepModel(_ModelSettings, Spec):
    parameters: Amount | None = None
    """The number of parameters of your own model. Without it, a function's are counted, and a
    trainer's are those of a Llama of these sizes."""

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that it gives, with `parameters` among them."""
        given = _given(self, {setting.key: setting for setting in settings_of("model")})
        if self.parameters is not None:
            given["parameters"] = self.parameters
        return given


class NamedModel(_PerModel, SweepModel, Compared):
    horizons: AnyHorizons | None = None
    """This model's horizons, which replace the section's."""
    ranks: Count | None = None
    start_from: Text | None = None
    """An earlier model, whose winner gives this one its settings."""

    @property
    def fixed(self) -> dict[str, Any]:
        return super().fixed | _given(self, PER_MODEL) | self.chosen


class NamedArchitecture(SweepModel, Compared):
    @property
    def fixed(self) -> dict[str, Any]:
        return super().fixed | self.chosen


class NamedOptimizer(_PerOptimizer, Compared):
    @property
    def fixed(self) -> dict[str, Any]:
        return super().fixed | _given(self, PER_OPTIMIZER)


class NamedMix(Compared):
    weights: Weights
    """Each corpus's share of the tokens, on any scale. A corpus that is left out has none."""
    decay_weights: Weights | None = None
    """The shares during the decay, for annealing."""


class NamedTokenizer(SweepTokenizer, Compared):
    """One of the tokenizers that are compared."""


class PretrainOptimizer(_OptimizerSettings, Spec):
    """The optimizer of a sweep."""


class Schedule(_ScheduleSettings, Spec):
    """How the learning rate changes over a run."""


def _kind_alone(value: Any) -> Any:
    """Accept a schedule's kind as short for `{kind: ...}`."""
    return {"kind": value} if isinstance(value, str) else value


def _names_alone(value: Any) -> Any:
    """Accept a name with nothing after it as an entry that changes nothing."""
    if isinstance(value, dict):
        return {name: {} if entry is None else entry for name, entry in value.items()}
    return value


def _methods(value: Any) -> Any:
    """Accept one method, a list of them, or a mapping with an entry for each."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | dict) or not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of methods, or methods as keys with their own grids")
    methods = [Method.named(name.strip().lower()) for name in names]
    for name, method in zip(names, methods, strict=True):
        if methods.count(method) > 1:
            raise ValueError(f"{name} is listed twice")
    return _names_alone(names if isinstance(names, dict) else dict.fromkeys(names))


NOT_EMPTY = Field(min_length=1)
NAMES_ALONE = BeforeValidator(_names_alone)


class TrainerSetup(Program, Interpreter):
    command: Words
    """The command, as a list of words or as one line. `{python}` stands for the interpreter."""


class _DataAndModel(Spec):
    """The keys that come before the settings in the reference."""

    data: TextSource | None = None
    """The corpus. Give this or `corpora`."""
    tokenizer: SweepTokenizer = SweepTokenizer()
    """The tokenizer. Without one, a token is a byte."""
    corpora: Annotated[dict[Text, TextSource], NOT_EMPTY] | None = None
    """Several corpora by name, each with the keys of `data`."""
    mixes: Annotated[dict[Text, NamedMix], NOT_EMPTY] | None = None
    """Mixes of the corpora to compare, by name. Without any, each corpus is compared alone."""
    tokenizers: Annotated[dict[Text, NamedTokenizer], NOT_EMPTY, NAMES_ALONE] | None = None
    """Tokenizers to compare, by name, in place of `tokenizer`. Horizons must then be in tokens."""
    model: SweepModel | None = None
    """The model, or what all `models` share."""


class HorizonStudy(_RunSettings, _DataAndModel):
    optimizer: PretrainOptimizer = PretrainOptimizer()
    """The optimizer's settings."""
    schedule: Annotated[Schedule, BeforeValidator(_kind_alone)] = Schedule()
    """The schedule of the learning rate, or only its kind."""
    deterministic: bool = False
    """Use deterministic kernels on CUDA. On a CPU they always are."""
    compile: bool = False
    """Use `torch.compile`. Jobs share its kernels in `results/.work/compiled/`."""
    evaluation_tokens: Amount | None = None
    """Evaluate on only this many tokens, from the start of the validation split."""
    methods: Annotated[dict[MethodName, Compared], NOT_EMPTY, BeforeValidator(_methods)] = {
        "sync": Compared()
    }
    """Training methods to compare, as a list or as names with a `grid` each. A method is `sync`, or
    `awc` or `atc` with a number of workers and optionally `-ring` or `-complete`."""
    models: Annotated[dict[Text, NamedModel], NOT_EMPTY, NAMES_ALONE] | None = None
    """Models to compare, by name. Renaming one trains nothing."""
    architectures: Annotated[dict[Text, NamedArchitecture], NOT_EMPTY, NAMES_ALONE] | None = None
    """Changes to the model to compare, by name. Each trains on the tokens of the plain model."""
    optimizers: Annotated[dict[Text, NamedOptimizer], NOT_EMPTY, NAMES_ALONE] | None = None
    """Optimizers to compare, by name. An entry that is named for a built-in one is that optimizer,
    unless the study names a function or a trainer."""
    horizons: AnyHorizons | None = None
    """Budgets, as a list of tokens per parameter (embedding included), or as `{tokens: [1B, 2B]}`
    or `{flops: [1e18, 1e19]}`. Required, unless each model has its own."""
    grid: Grids = Grid()
    """Lists of values to tune. A list of such grids is their union, with one winner."""
    extend: Annotated[list[Annotated[str, BeforeValidator(_extended_name)]], LISTED] = []
    """Tuned settings or options that may leave the grid, until the winner is not at their edge."""
    seeds: Seeds = [42]
    """The seeds of every configuration. Each sets the initial weights and the order of the
    samples."""
    winner_seeds: Seeds | None = None
    """More seeds for each horizon's winner. They enter its mean, but have no say in who wins."""
    baseline: Text | None = None
    """• The method or entry against which gaps and speed-ups are given. By default, the first."""
    choose_by: Text | None = None
    """The evaluation that picks the winners and carries the fits and gaps, in place of the
    validation loss."""
    prune: Literal["none", "lr_ceiling", "race", "model"] = "none"
    """How to spend the longer horizons on what can still win."""
    ranks: Count = 1
    """Processes that share the batch, each with a GPU under `device: cuda`."""
    threads: Count = 1
    """• CPU threads for each rank."""
    options: Options = {}
    """Values for your own functions or trainer, by name."""
    sources: Names | None = None
    """More files that your own code reads, or imports in ways that cannot be seen."""
    ignored: Names | None = None
    """• Files and folders that your own code reads and that decide no result, such as its logs."""
    trainer: TrainerSetup | None = None
    """A program of your own that trains each run."""
    budget: Budget | None = None
    """• Train only the runs that fit into this many tokens or hours."""

    @property
    def fixed(self) -> dict[str, Any]:
        """The value of every setting and option, before any entry or grid changes it."""
        settings = {setting.name: setting.default for setting in settings_of("model")}
        settings["parameters"] = None
        if self.model:
            settings |= self.model.chosen
        settings |= _values(self.optimizer, settings_of("optimizer"))
        settings |= _values(self.schedule, settings_of("schedule"))
        settings |= _values(self, settings_of("run"))
        return settings | _as_settings(self.options)

    @property
    def named_corpora(self) -> dict[str, TextSource]:
        return {ONLY_CORPUS: self.data} if self.data else self.corpora or {}

    @property
    def named_mixes(self) -> dict[str, NamedMix]:
        """The mixes that are compared. A study with `data` has one, with no name."""
        if self.data:
            return {"": NamedMix(weights={ONLY_CORPUS: 1})}
        return self.mixes or {name: NamedMix(weights={name: 1}) for name in self.named_corpora}

    @property
    def named_tokenizers(self) -> Mapping[str, SweepTokenizer]:
        return self.tokenizers or {"": self.tokenizer}

    @model_validator(mode="after")
    def _one_form_of_data(self) -> Self:
        if not (self.data or self.corpora):
            raise ValueError('the key "data" is missing')
        if self.data and self.corpora:
            raise ValueError('give "data" or "corpora", not both')
        if self.mixes and not self.corpora:
            raise ValueError('"mixes" needs "corpora" in place of "data"')
        if self.tokenizers and "tokenizer" in self.model_fields_set:
            raise ValueError('give "tokenizer" or "tokenizers", not both')
        for name, source in self.named_corpora.items():
            if source.tokens and self.tokenizers:
                raise ValueError(f'"{name}" has tokens, so "tokenizers" cannot be compared on it')
            if source.tokens and not (source.vocab_size or "tokenizer" in self.model_fields_set):
                raise ValueError(f'"{name}" has tokens, so it needs their "vocab_size"')
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("model", "horizons"):
            if not (getattr(self, key) or self.models):
                raise ValueError(f'the key "{key}" is missing')
        always_tuned = _tuned_by_all(self.grid)
        for setting in settings_of("optimizer"):
            if setting.key in self.optimizer.model_fields_set and setting.name in always_tuned:
                raise ValueError(f'"{setting.name}" is in both "grid" and "optimizer": keep one')
        follows = any(model.start_from for model in (self.models or {}).values())
        for key, is_used in (("start_from", follows), ("extend", self.extend)):
            if is_used and self.budget and self.prune != "model":
                raise ValueError(
                    f'a "budget" cannot price the runs that "{key}" has yet to choose, except with '
                    '"prune: model"'
                )
        if self.extend and self.prune == "lr_ceiling":
            raise ValueError(
                '"extend" works with the policies none, race and model, not lr_ceiling'
            )
        twice = set(self.seeds) & set(self.winner_seeds or ())
        if twice:
            raise ValueError(f'{min(twice)} is in both "seeds" and "winner_seeds": keep one')
        return self
