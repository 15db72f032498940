"""The horizon section: what is compared, such as methods or mixes, and what is tuned (grids).

The keys that are settings come from `spec.settings`, through base classes that are built here.
"""

import json
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    create_model,
    model_validator,
)

from trunkline.spec.arms import TrainerSetup
from trunkline.spec.base import (
    DISTINCT,
    LISTED,
    Amount,
    Count,
    Names,
    NonNegative,
    Positive,
    Seeds,
    Spec,
    Text,
    as_amount,
    leaves,
    refuse_unknown_keys,
)
from trunkline.spec.functions import OPTION, FunctionName, NestedOption, Option, OptionName
from trunkline.spec.methods import Method, MethodName
from trunkline.spec.settings import BY_NAME, SETTINGS, Group, Setting, settings_of
from trunkline.spec.sources import FolderName, HubName, SweepTokenizer, TextSource, WinnerName
from trunkline.sweep.keys import (
    A_CHOICE,
    NAMES_ALONE,
    NOT_EMPTY,
    ChooseBy,
    FlatGrid,
    SweepKeys,
    names_alone,
)

# The weights of a mix as a study writes them, and as the whole numbers that a recipe holds.

# A mix repeats after as many samples as its whole weights add up to, and each job spells those out.
LONGEST_PERIOD = 1_000_000
# Weights that would need a longer one are rounded to so many parts.
ROUNDED_PERIOD = 100_000


def whole_weights(weights: Mapping[str, float]) -> dict[str, int]:
    """Find the least whole numbers in these proportions. A weight of zero is left out."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight}
    total = sum(exact.values())
    period = math.lcm(*((weight / total).denominator for weight in exact.values()))
    if period > LONGEST_PERIOD:
        parts = {name: round(weight / total * ROUNDED_PERIOD) for name, weight in exact.items()}
        return whole_weights({name: max(1, part) for name, part in parts.items()})
    return {name: int(weight / total * period) for name, weight in exact.items()}


def _usable(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("no corpus has a weight above zero")
    return weights


Weights = Annotated[dict[Text, NonNegative], AfterValidator(_usable)]


Horizons = Annotated[list[Positive], LISTED, DISTINCT]
Options = dict[OptionName, Option]
# The name of the corpus under `data`.
ONLY_CORPUS = "data"
# The keys that name a model to continue. Among a line's settings, that is under `START`, and each
# field of a Transformers config has `CONFIG` before its name.
STARTS: dict[str, type[Spec]] = {"hub": HubName, "folder": FolderName, "stage": WinnerName}
START, CONFIG = "start", "config."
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
    """Make a model with a key for each setting of a group, with its default and its description."""
    fields = {}
    for setting in settings_of(group):
        # In an entry of `models`, a null leaves the setting as the section has it.
        may_be_null = setting.default is None or group == "model"
        annotation = setting.type | None if may_be_null else setting.type
        fields[setting.key] = annotation, Field(setting.default, description=setting.description)
    return _model_with(f"{group.title()}Keys", fields)


def _optional_model(name: str, settings: dict[str, Setting]) -> Any:
    """Make a model with these keys, each of which may be left out."""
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
    """Read the values that an entry gives for these keys, by the names of their settings."""
    written = (key for key in settings if key in entry.model_fields_set)
    values = {settings[key].name: getattr(entry, key) for key in written}
    return {name: value for name, value in values.items() if value is not None}


def _values(holder: Spec, settings: Iterable[Setting]) -> dict[str, Any]:
    """Read the value or the default of each of these settings, by name."""
    return {setting.name: getattr(holder, setting.key) for setting in settings}


def _as_settings(options: Options) -> dict[str, Any]:
    return {OPTION + name: value for name, value in options.items()}


def _grid_name(key: Any) -> Any:
    """Find the setting that a key of a grid means, however it is written."""
    if key in BY_PLACE:
        return BY_PLACE[key].name
    group, _, name = str(key).rpartition(".")
    short = name if group in GROUPS else key
    return {"kind": "schedule", "architecture": "model_type"}.get(short, short)


class Budgets(Spec):
    """Horizons that are the same for a model of any size."""

    tokens: Annotated[list[Amount], LISTED, DISTINCT] | None = None
    """The lengths of the runs in tokens, as in `[1B, 2B]`."""
    flops: Horizons | None = None
    """The lengths of the runs in floating-point operations of training, as in `[1e18, 1e19]`. A
    smaller model then gets more tokens."""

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
    """Values for the options of your own functions or trainer, as in `{momentum: [0.9, 0.95]}`."""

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
    """List the axes of a grid, or of each grid of a union."""
    grids: list[Any] = grid if isinstance(grid, list) else [grid]
    return [each.axes for each in grids]


def flat_grids(written: Any) -> list[FlatGrid]:
    """Read what stands under a `grid`, with each list under the place of its setting or option."""
    flat = []
    for grid in written if isinstance(written, list) and written else [written or {}]:
        if not isinstance(grid, dict):
            raise ValueError("expected keys with lists of values, or a list of such grids")
        names = {key: _grid_name(key) for key in grid}
        refuse_unknown_keys(names.values(), Grid.model_fields)
        places = {BY_NAME[n].place if n in BY_NAME else n: grid[key] for key, n in names.items()}
        if len(places) < len(grid):
            raise ValueError("a setting is written twice")
        flat.append({key: values for key, values in leaves(places).items() if values is not None})
    return flat


def tuned_by_any(grid: Grid | list[Grid]) -> set[str]:
    return {name for axes in grids_of(grid) for name in axes}


def _tuned_by_all(grid: Grid | list[Grid]) -> set[str]:
    return set.intersection(*map(set, grids_of(grid)))


def _extended_name(key: Any) -> Any:
    """Find the setting or option that an item of `extend` means."""
    name = _grid_name(key) if isinstance(key, str) else key
    if name in BY_NAME and BY_NAME[name].group == "model":
        raise ValueError(f'"{name}" is part of the model, so compare it under "models"')
    return name


class Compared(Spec):
    """One of the things that are compared. Its settings and grid replace the section's."""

    grid: Grids = Grid()
    """Values to tune for this entry alone. A list here replaces the section's list for that
    setting, and the section's other lists still apply."""
    options: Options = {}
    """Values that this entry passes to your own functions or trainer."""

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
    """The number of parameters of your own model. Without this key, Trunkline counts those of a
    model that a function builds, and assumes a Llama of these sizes for a `trainer`."""

    config: dict[OptionName, NestedOption] = {}
    """Fields of a Transformers model's config, as in `{num_experts: 8}`."""
    hub: Text | None = None
    """Continue this pretrained model of the Hugging Face Hub, with its own tokenizer."""
    revision: Text | None = None
    """With `hub`: a branch, tag or commit. By default it is `main`."""
    folder: Text | None = None
    """Continue the model in this folder, which `save_pretrained` wrote."""
    stage: Text | None = None
    """Continue the winner of this stage. Its lines and seeds carry on."""
    winner: Names | None = None
    """With `stage`: only the line that has these names."""
    horizon: Annotated[Positive, BeforeValidator(as_amount)] | None = None
    """With `stage`: the horizon whose winner is taken. By default it is the longest."""

    @model_validator(mode="after")
    def _one_start(self) -> Self:
        given = [key for key in (*STARTS, "architecture") if getattr(self, key)]
        if len(given) > 1:
            raise ValueError(f'give "{given[0]}" or "{given[1]}", not both')
        for key, kind in STARTS.items():
            for other in (name for name in kind.model_fields if getattr(self, name)):
                if not getattr(self, key):
                    raise ValueError(f'"{other}" needs "{key}"')
        return self

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that it gives, with `parameters`, its start and its config among them.

        The last two are JSON, since the value of a setting has to be hashable.
        """
        given = _given(self, {setting.key: setting for setting in settings_of("model")})
        if self.parameters is not None:
            given["parameters"] = self.parameters
        for key, kind in STARTS.items():
            if getattr(self, key):
                given[START] = json.dumps([key, self.values(kind)])
        return given | {CONFIG + name: json.dumps(value) for name, value in self.config.items()}


class NamedModel(_PerModel, SweepModel, Compared):
    horizons: AnyHorizons | None = None
    """The lengths of this model's runs, which replace the section's `horizons`."""
    ranks: Count | None = None
    start_from: Text | None = None
    """The name of an earlier entry of `models`. This model's search starts from the best settings
    of that one."""
    forecast: bool = False
    """Do not tune this model. Predict its settings and its loss from the smaller ones, and then
    train it with those settings to check."""

    @model_validator(mode="after")
    def _tuned_or_forecast(self) -> Self:
        for key in ("grid", "start_from"):
            if self.forecast and key in self.model_fields_set:
                raise ValueError(f'"forecast" chooses its settings, so it takes no "{key}"')
        return self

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


# The law of a mix needs so many more runs than it has corpora.
SPARE_RUNS = 2


class MixSearchKeys(Spec):
    runs: Annotated[Count, Field(le=1000)] = 24
    """How many mixes are tried, each with the smallest model at its shortest horizon."""
    max_passes: Annotated[Positive, Field(ge=1, le=1000)] | None = None
    """The most times that the study's longest run may read any corpus. By default it is 1, or 4 for
    a corpus that has `allow_repeats`."""


def _search_alone(value: Any) -> Any:
    """Accept the key alone as a search with the defaults."""
    return {} if value is None else value


A_SEARCH = BeforeValidator(_search_alone)


class NamedMix(Compared):
    weights: Weights | None = None
    """Each corpus's share of the tokens, as in `{web: 7, math: 3}`. Only the ratios matter, and a
    corpus that is left out is not read."""
    decay_weights: Weights | None = None
    """Other shares for the steps in which the learning rate decays, to anneal on other data."""
    search: Annotated[MixSearchKeys | None, A_SEARCH] = None
    """In place of `weights`: find the best ones for `choose_by`, as in `{runs: 24}`. They are
    compared with equal shares and with shares by size."""
    decay_search: Annotated[MixSearchKeys | None, A_SEARCH] = None
    """In place of `decay_weights`: the same for the decay, with all tries from one trunk."""

    @model_validator(mode="after")
    def _given_or_searched(self) -> Self:
        if self.search and self.decay_search:
            raise ValueError('give "search" or "decay_search", not both')
        for given, other in (
            ("weights", "search"),
            ("decay_weights", "search"),
            ("decay_weights", "decay_search"),
        ):
            if getattr(self, given) and getattr(self, other):
                raise ValueError(f'give "{given}" or "{other}", not both')
        if not (self.weights or self.search):
            raise ValueError('the key "weights" is missing')
        return self


class SearchedMix(NamedTuple):
    """What the lines of a search for a mix have in place of some of their weights."""

    # The entry of `mixes` that asks for it, and the keys of its search.
    entry: str
    keys: MixSearchKeys
    in_the_decay: bool
    # The line has the weights that are found, or those of a rival, or is one of the trials.
    role: Literal["found", "equal", "by size"] | int


RIVALS: dict[Literal["equal", "by size"], str] = {
    "equal": "equal shares",
    "by size": "shares by size",
}


class NamedTokenizer(SweepTokenizer, Compared):
    """One of the tokenizers that are compared."""


class PretrainOptimizer(_OptimizerSettings, Spec):
    """The optimizer of a sweep."""


class Schedule(_ScheduleSettings, Spec):
    """How the learning rate changes over a run."""


def _kind_alone(value: Any) -> Any:
    """Accept a schedule's kind as short for `{kind: ...}`."""
    return {"kind": value} if isinstance(value, str) else value


def _methods(value: Any) -> Any:
    """Accept one method, a list of them, or a mapping with an entry for each."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | dict) or not all(isinstance(name, str) for name in names):
        raise ValueError("expected a list of methods, or methods as keys with their own grids")
    methods = [Method.named(name.strip().lower()) for name in names]
    for name, method in zip(names, methods, strict=True):
        if methods.count(method) > 1:
            raise ValueError(f"{name} is listed twice")
    return names_alone(names if isinstance(names, dict) else dict.fromkeys(names))


class _DataAndModel(Spec):
    """The keys that come before the settings in the reference."""

    data: TextSource | None = None
    """The text to train on, as in `{files: corpus.jsonl}`. Give either this or `corpora`."""
    tokenizer: SweepTokenizer = SweepTokenizer()
    """The tokenizer, as in `{vocab_size: 4096}`. Without this key, each byte is a token."""
    corpora: Annotated[dict[Text, TextSource], NOT_EMPTY] | None = None
    """Several corpora to compare or to mix. Each has a name, and under it the keys of `data`."""
    mixes: Annotated[dict[Text, NamedMix], NOT_EMPTY] | None = None
    """Mixes of the corpora to compare, each under a name. Without this key, the sweep trains on
    each corpus alone and compares those."""
    tokenizers: Annotated[dict[Text, NamedTokenizer], NOT_EMPTY, NAMES_ALONE] | None = None
    """Several tokenizers to compare, each under a name, in place of `tokenizer`. The `horizons`
    must then be in tokens or FLOPs."""
    model: SweepModel | None = None
    """The model's sizes and options. With `models`, it has the keys that they all share."""


class HorizonStudy(SweepKeys, _RunSettings, _DataAndModel):
    optimizer: PretrainOptimizer = PretrainOptimizer()
    """The optimizer and those of its settings that are not tuned."""
    schedule: Annotated[Schedule, BeforeValidator(_kind_alone)] = Schedule()
    """How the learning rate changes over a run. Its kind alone will do, as in `schedule:
    cosine`."""
    deterministic: bool = False
    """Use deterministic kernels on CUDA. On a CPU they always are."""
    compile: bool | None = None
    """Use `torch.compile`. By default a job on a GPU does, if its runs are long enough to gain."""
    evaluation_tokens: Amount | None = None
    """Take the validation loss on only this many tokens, from the start of the validation split. By
    default it is taken on the whole split."""
    methods: Annotated[dict[MethodName, Compared], NOT_EMPTY, BeforeValidator(_methods)] = {
        "sync": Compared()
    }
    """Training methods to compare, as in `[sync, awc8]`, or as names with a `grid` each. `sync` is
    ordinary synchronous training. The decentralized methods are `awc` and `atc`, followed by the
    number of workers and optionally by `-ring` or `-complete`."""
    models: Annotated[dict[Text, NamedModel], NOT_EMPTY, NAMES_ALONE] | None = None
    """Model sizes to compare, each under a name. Renaming one trains nothing."""
    architectures: Annotated[dict[Text, NamedArchitecture], NOT_EMPTY, NAMES_ALONE] | None = None
    """Changes to the model to compare, each under a name, as in `{plain: , untied: {untie_head:
    true}}`. With horizons per parameter, each gets the tokens of the unchanged model."""
    optimizers: Annotated[dict[Text, NamedOptimizer], NOT_EMPTY, NAMES_ALONE] | None = None
    """Optimizers to compare, each under a name, as in `{adamw: , muon: }`. An entry that has the
    name of a built-in optimizer is that optimizer, unless the study names a `function` or a
    `trainer`."""
    horizons: AnyHorizons | None = None
    """The lengths of the runs. A list such as `[10, 20]` counts tokens per parameter, with the
    embedding among the parameters. The other forms are `{tokens: [1B, 2B]}` and `{flops: [1e18,
    1e19]}`. It is required, unless each model has its own."""
    grid: Grids = Grid()
    """The settings to tune, each with a list of values, as in `{lr: [0.003, 0.01]}`. Every
    combination is tried. A list of such grids tries those of each, and picks one winner among them
    all."""
    extend: Annotated[list[Annotated[str, BeforeValidator(_extended_name)]], LISTED] = []
    """Tuned settings or options whose search may go beyond the grid, as in `[lr]`. Values are added
    until the best one is neither the lowest nor the highest."""
    seeds: Seeds = [42]
    """The seeds that each configuration is trained with. A seed sets the initial weights and the
    order of the samples."""
    choose_by: Annotated[ChooseBy | None, A_CHOICE] = None
    """The name of an evaluation to use in place of the validation loss, or `{evaluation, metric}`,
    or a list of those for their mean. It then picks the winners, and the fits and gaps are of its
    scores."""
    prune: Literal["none", "lr_ceiling", "race", "model"] = "none"  # type: ignore[assignment]
    """The policy that saves tokens by leaving out runs that are unlikely to win. With `none`, the
    whole grid runs at every horizon."""
    ranks: Count = 1
    """The number of processes that share a run's batch. Under `device: cuda`, each has a GPU of its
    own."""
    parallel: Literal["ddp", "fsdp2"] = "ddp"
    """With several ranks: whether each holds the whole model (`ddp`) or a shard of it (`fsdp2`)."""
    gradient_checkpointing: bool = False
    """Save memory by computing each layer again in the backward pass."""
    metrics: FunctionName | None = None
    """• A function of your own, as `module:function`, that is called every so often with copies of
    the model and the optimizer. What it returns is logged."""
    threads: Count = 1
    """• CPU threads for each rank."""
    options: Options = {}
    """Values to pass to your own functions or trainer, as in `{momentum: 0.9}`."""
    sources: Names | None = None
    """Files that your own code reads or imports and that Trunkline does not find by itself. A
    change to one trains its runs again."""
    ignored: Names | None = None
    """• Files and folders that your own code reads and that decide no result, such as its logs."""
    hub_models: Names | None = None
    """The models that your own code loads from the Hub, each as NAME or NAME@REVISION. They are
    pinned to a commit, and fetched before it starts."""
    trainer: TrainerSetup | None = None
    """A program of your own that trains each run, in place of Trunkline's loop."""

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
    def searched_mixes(self) -> dict[str, SearchedMix]:
        """The mixes whose weights follow from a search, by name: its rivals, and its own."""
        entries = {
            name: (keys, bool(mix.decay_search))
            for name, mix in (self.mixes or {}).items()
            for keys in [mix.search or mix.decay_search]
            if keys
        }
        found: dict[str, SearchedMix] = {}
        for name, search in entries.items():
            whose = f" for {name}" if len(entries) > 1 else ""
            found |= {words + whose: SearchedMix(name, *search, r) for r, words in RIVALS.items()}
            found[name] = SearchedMix(name, *search, "found")
        return found

    @property
    def named_mixes(self) -> dict[str, NamedMix]:
        """The mixes that are compared. A study with `data` has one, with no name."""
        if self.data:
            return {"": NamedMix(weights={ONLY_CORPUS: 1})}
        if not self.mixes:
            return {name: NamedMix(weights={name: 1}) for name in self.named_corpora}
        searched = {name: self.mixes[each.entry] for name, each in self.searched_mixes.items()}
        return {name: mix for name, mix in self.mixes.items() if name not in searched} | searched

    @property
    def named_tokenizers(self) -> Mapping[str, SweepTokenizer]:
        return self.tokenizers or {"": self.tokenizer}

    @model_validator(mode="after")
    def _one_form_of_data(self) -> Self:
        if self.lines:
            # Each entry is checked as a study of its own.
            return self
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
            if not (getattr(self, key) or self.models or self.lines):
                raise ValueError(f'the key "{key}" is missing')
        always_tuned = _tuned_by_all(self.grid)
        for setting in settings_of("optimizer"):
            if setting.key in self.optimizer.model_fields_set and setting.name in always_tuned:
                raise ValueError(f'"{setting.name}" is in both "grid" and "optimizer": keep one')
        follows = any(model.start_from for model in (self.models or {}).values())
        if follows and self.budget and self.prune != "model":
            raise ValueError(
                'a "budget" cannot price the runs that "start_from" has yet to choose, except with '
                '"prune: model"'
            )
        for name, searched in self.searched_mixes.items():
            if searched.role != "found" and name in (self.mixes or {}):
                raise ValueError(f'a search adds "{name}" to "mixes" itself. Rename that entry.')
        forecasts = any(model.forecast for model in (self.models or {}).values())
        for key, is_used in (
            ('a "forecast"', forecasts),
            ('a mix\'s "search"', self.searched_mixes),
        ):
            if is_used and self.budget:
                raise ValueError(
                    f'a "budget" cannot price the runs that {key} has yet to choose. '
                    "`trunkline plan` gives their cost."
                )
        return self
