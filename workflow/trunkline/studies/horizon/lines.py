"""A line is one choice of each thing that is compared. Each has its own grid and winners."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from trunkline.base.errors import InputError
from trunkline.spec.base import unknown_key, unknown_name
from trunkline.spec.functions import OPTION
from trunkline.spec.optimizers import OPTIMIZERS, optimizer_named
from trunkline.spec.settings import BY_NAME, MODEL_SIZES, in_order
from trunkline.studies.horizon.scales import lattice, scale_of
from trunkline.studies.horizon.spec import (
    Budgets,
    Compared,
    HorizonStudy,
    NamedMix,
    NamedModel,
    NamedOptimizer,
    grids_of,
    tuned_by_any,
)
from trunkline.studies.horizon.used_settings import ignored_by, refuse_unused
from trunkline.studies.horizon.weights import whole_weights

MOST_RUNS = 100_000
# What a sweep can compare, with the key that holds the entries.
ENTRIES = {
    "method": "methods",
    "model": "models",
    "optimizer": "optimizers",
    "mix": "mixes",
    "tokenizer": "tokenizers",
    "architecture": "architectures",
}

# What a horizon counts.
Unit = Literal["tokens per parameter", "tokens", "flops"]
# A value for each axis of the grid.
Config = tuple[Any, ...]
# A value for every setting and option, by name.
Values = dict[str, Any]
# The values that each of some settings takes.
Axes = dict[str, list[Any]]


class Candidate(NamedTuple):
    """A run that a line could have."""

    config: Config
    seed: int
    horizon: float


def config_order(config: Config) -> list[tuple[bool, bool, Any]]:
    """The key that sorts configurations: numbers before words, and no value last."""
    return [(value is None, isinstance(value, str), value) for value in config]


def candidate_order(run: Candidate) -> tuple[Any, ...]:
    return config_order(run.config), run.seed, run.horizon


def _averages(optimizer: str) -> bool:
    """Whether an optimizer's average takes the place of a decay."""
    return optimizer in OPTIMIZERS and OPTIMIZERS[optimizer].averages


@dataclass(frozen=True)
class Line:
    # Its method, and its name for each other of `ENTRIES` that the study has.
    names: dict[str, str]
    fixed: Values
    # Its configurations are those of any of these. What one leaves out has its fixed value.
    grids: list[Axes]
    # For each setting that may leave the grid, all the values that it may take.
    lattices: Axes
    horizons: list[float]
    unit: Unit
    # The whole weight of each corpus by its name, and those of the decay where they differ.
    weights: dict[str, int]
    decay_weights: dict[str, int] | None
    vocab_size: int
    # The values that its architecture replaces.
    plain: Values
    ranks: int
    # The settings of a run that the study gives a value or a grid, for this line.
    named: frozenset[str]
    start_from: str | None
    # How a message names it.
    place: str

    @property
    def name(self) -> str:
        return " ".join(self.names.values())

    @property
    def tokenizer(self) -> str:
        """The name of its tokenizer, which is empty unless several are compared."""
        return self.names.get("tokenizer", "")

    @functools.cached_property
    def axes(self) -> Axes:
        """The values of each tuned setting, always with "lr" first."""
        return _all_values(self.grids, self.fixed)

    @property
    def most_configs(self) -> int:
        return sum(math.prod(map(len, grid.values())) for grid in self.grids)

    @functools.cached_property
    def configs(self) -> list[Config]:
        """The grids' configurations, without those that differ only in what they ignore."""
        distinct: dict[tuple[Any, ...], Config] = {}
        lists = ([_values(grid, self.fixed, name) for name in self.axes] for grid in self.grids)
        for config in (config for each in lists for config in itertools.product(*each)):
            settings = self.settings(config)
            ignored = ignored_by(settings)
            used = tuple(item for item in settings.items() if item[0] not in ignored)
            distinct.setdefault(used, config)
        return list(distinct.values())

    def candidates(self, seeds: Iterable[int]) -> list[Candidate]:
        """Every configuration with every seed at every horizon."""
        grid = itertools.product(self.configs, sorted(seeds), self.horizons)
        return list(itertools.starmap(Candidate, grid))

    def settings(self, config: Config) -> Values:
        tuned = zip(self.axes, config, strict=True)
        settings = self.fixed | {name: value for name, value in tuned if value is not None}
        if _averages(settings["optimizer_function"]):
            settings["decay_percent"] = 0
        return settings

    def around(self, smaller: "Line", winner: Config, kept: set[str]) -> "Line":
        """This line with a smaller model's winning settings, and three rates around the winner's.

        The settings in `kept` are this model's own, and stay.
        """
        won = dict(zip(smaller.axes, winner, strict=True))
        taken = {name: [value] for name, value in won.items() if name not in kept}
        taken["lr"] = _with_neighbours(won["lr"], smaller.axes["lr"])
        return replace(self, grids=[grid | taken for grid in self.grids])


def _with_neighbours(lr: float, rates: list[float]) -> list[float]:
    """A rate and the one on each side. Past the grid's end, that is one more step of its ratio."""
    below = max((rate for rate in rates if rate < lr), default=None)
    above = min((rate for rate in rates if rate > lr), default=None)
    if above:
        ratio = above / lr
    elif below:
        ratio = lr / below
    else:
        ratio = 2.0
    return sorted({below or float(f"{lr / ratio:.3g}"), lr, above or float(f"{lr * ratio:.3g}")})


def _values(grid: Axes, fixed: Values, name: str) -> list[Any]:
    return grid.get(name, [fixed.get(name)])


def _all_values(grids: Sequence[Axes], fixed: Values) -> Axes:
    axes = {}
    for name in in_order({"lr"}.union(*grids)):
        values = {value for grid in grids for value in _values(grid, fixed, name)}
        axes[name] = sorted(values, key=lambda value: config_order((value,)))
    return axes


def _grids(study: HorizonStudy, entries: Iterable[Compared]) -> list[Axes]:
    """A line's grids: each of the section's, as each grid of its entries changes it."""
    grids = grids_of(study.grid)
    for entry in entries:
        left = [{n: values for n, values in g.items() if n not in entry.fixed} for g in grids]
        grids = [grid | own for grid in left for own in grids_of(entry.grid)]
    return grids


def _extended(name: str) -> str:
    return name if name in BY_NAME or name.startswith(OPTION) else OPTION + name


def _lattices(study: HorizonStudy, axes: Axes, place: str) -> Axes:
    lattices = {}
    for written in study.extend:
        name = _extended(written)
        values = [value for value in axes.get(name, ()) if value is not None]
        if len(values) < 2:
            continue
        if scale_of(name, values) == "choice":
            raise InputError(f'{place}.extend: "{written}" is no number, so it has no next value')
        lattices[name] = lattice(name, values)
    return lattices


def _check_extend(study: HorizonStudy, lines: Sequence[Line], place: str) -> None:
    tuned = {name for line in lines for name, values in line.axes.items() if len(values) > 1}
    for written in study.extend:
        if _extended(written) not in tuned:
            known = ", ".join(name.removeprefix(OPTION) for name in in_order(tuned)) or "nothing"
            raise InputError(
                f'{place}.extend: "{written}" needs two values in a grid to give its spacing. '
                f"The grids tune {known}."
            )


def _check_starts(models: dict[str, NamedModel], place: str) -> None:
    """Check that each model with `start_from` names an earlier one, and leaves the lr to it."""
    earlier: list[str] = []
    for name, model in models.items():
        if model.start_from and model.start_from not in earlier:
            cause = f'list "{model.start_from}" before "{name}"'
            if model.start_from not in models:
                cause = unknown_key(model.start_from, models)
            raise InputError(f"{place}.models.{name}.start_from: {cause}")
        if model.start_from and "lr" in model.setting_names:
            raise InputError(f'{place}.models.{name}: "start_from" chooses the lr, so give none')
        earlier.append(name)


def _check_set_once(entries: dict[str, Compared], place: str) -> None:
    """Check that no two of a line's entries, which are given by their keys, set the same thing."""
    setters: dict[str, str] = {}
    for keys, entry in entries.items():
        for name in sorted(entry.setting_names):
            if name in setters:
                raise InputError(
                    f'{place}: "{name}" is set by both {setters[name]} and {keys}: keep one'
                )
            setters[name] = keys


def _check_sizes(
    study: HorizonStudy, fixed: Values, axes: dict[str, list[Any]], place: str
) -> None:
    functions = axes.get("model_function", [fixed["model_function"]])
    trains_our_llama = "llama" in functions and not study.trainer
    # A user's own model needs only the sizes that it asks for.
    needed = MODEL_SIZES if trains_our_llama else ["context"]
    for size in needed:
        if None in axes.get(size, [fixed[size]]):
            raise InputError(f'{place}: the key "{size}" is missing')


def _vocab_size(study: HorizonStudy, tokenizer: str, mix: NamedMix, place: str) -> int:
    """The vocabulary of a line's corpora, which must all have the same."""
    chosen = study.named_tokenizers[tokenizer]
    read = {**whole_weights(mix.weights), **whole_weights(mix.decay_weights or {})}
    sources = {name: study.named_corpora[name] for name in read}
    sizes = {name: source.vocab_size or chosen.vocab_size for name, source in sources.items()}
    if len({bool(source.tokens) for source in sources.values()}) > 1 and not chosen.hub:
        raise InputError(
            f"{place}: it mixes token files with text, so name the tokenizer that made those "
            'tokens, as in "tokenizer: {hub: NAME, vocab_size: N}"'
        )
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{size:,} in {name}" for name, size in sizes.items())
        raise InputError(f"{place}: its corpora must have one vocabulary, and have {listed}")
    return max(sizes.values())


def _check_mixes(study: HorizonStudy, place: str) -> None:
    for name, mix in study.named_mixes.items():
        for key, weights in (("weights", mix.weights), ("decay_weights", mix.decay_weights)):
            for corpus in weights or ():
                if corpus not in study.named_corpora:
                    cause = unknown_name("corpus", corpus, study.named_corpora)
                    raise InputError(f"{place}.mixes.{name}.{key}: {cause}")


def _budgets(horizons: list[float] | Budgets) -> tuple[Unit, Sequence[float]]:
    if not isinstance(horizons, Budgets):
        return "tokens per parameter", horizons
    return ("tokens", horizons.tokens) if horizons.tokens else ("flops", horizons.flops or [])


def baseline_part(study: HorizonStudy, lines: list[Line], place: str) -> str | None:
    """Which of the things that are compared has the entry that `baseline` names."""
    if study.baseline is None:
        return None
    named = dict.fromkeys(pair for line in lines for pair in line.names.items())
    parts = [part for part, name in named if name == study.baseline]
    if not parts:
        cause = unknown_name("method or entry", study.baseline, (name for _, name in named))
        raise InputError(f"{place}.baseline: {cause}")
    if len(parts) > 1:
        keys = " and ".join(f'"{ENTRIES[part]}"' for part in parts)
        raise InputError(f'{place}.baseline: "{study.baseline}" is in both {keys}. Rename one.')
    return parts[0]


def _line(study: HorizonStudy, parts: dict[str, tuple[str, Any]], place: str) -> Line:
    """The line of these parts: the name and the entry that it has for each of `ENTRIES`."""
    entries = {f"{ENTRIES[part]}.{name}": entry for part, (name, entry) in parts.items()}
    _check_set_once(entries, place)
    fixed, grids = study.fixed, _grids(study, entries.values())
    for entry in entries.values():
        fixed |= entry.fixed
    names_a_function = "function" in study.optimizer.model_fields_set or any(
        "optimizer_function" in named
        for named in (
            tuned_by_any(study.grid),
            *(entry.setting_names for entry in entries.values()),
        )
    )
    if not (names_a_function or study.trainer):
        fixed["optimizer_function"] = optimizer_named(parts["optimizer"][0]) or "adamw"
    axes = _all_values(grids, fixed)
    lattices = _lattices(study, axes, place)
    mix_name, mix = parts["mix"]
    mix_place = f"{place}.mixes.{mix_name}"
    weights, decay_weights = whole_weights(mix.weights), whole_weights(mix.decay_weights or {})
    if decay_weights and "cosine" in axes.get("schedule", [fixed["schedule"]]):
        raise InputError(f'{mix_place}: "decay_weights" needs the schedule wsd, and not cosine')
    if decay_weights and not any(axes.get("decay_percent", [fixed["decay_percent"]])):
        raise InputError(f'{mix_place}: "decay_weights" needs a decay, and decay_percent is 0')
    optimizers = axes.get("optimizer_function", [fixed["optimizer_function"]])
    if decay_weights and any(map(_averages, optimizers)):
        raise InputError(f'{mix_place}: "decay_weights" needs a decay, and schedule_free has none')
    model_name, model = parts["model"]
    if model_name:
        place += f".models.{model_name}"
    _check_sizes(study, fixed, axes, place)
    horizons = model.horizons or study.horizons
    if not horizons:
        raise InputError(f'{place}: the key "horizons" is missing')
    unit, budgets = _budgets(horizons)
    if study.tokenizers and unit == "tokens per parameter":
        raise InputError(
            f"{place}.horizons: a vocabulary changes the number of parameters, so with "
            '"tokenizers" give them in tokens, as in "horizons: {tokens: [1M, 2M]}"'
        )
    return Line(
        names={part: name for part, (name, _) in parts.items() if name},
        fixed=fixed,
        grids=grids,
        lattices=lattices,
        horizons=sorted(budgets),
        unit=unit,
        weights=weights,
        decay_weights=decay_weights if decay_weights not in ({}, weights) else None,
        vocab_size=_vocab_size(study, parts["tokenizer"][0], mix, mix_place),
        plain={name: study.fixed.get(name) for name in parts["architecture"][1].setting_names},
        ranks=model.ranks or study.ranks,
        named=frozenset(study.model_fields_set).union(
            axes, *(entry.setting_names for entry in entries.values())
        ),
        start_from=model.start_from,
        place=place,
    )


def _check_settings_are_used(study: HorizonStudy, lines: list[Line], place: str) -> None:
    def configs(of: Iterable[Line]) -> Iterator[Values]:
        return (line.settings(config) for line in of for config in line.configs)

    shared = {*study.optimizer.model_fields_set, *tuned_by_any(study.grid)}
    refuse_unused(shared.union(study.model.chosen if study.model else ()), configs(lines), place)
    for part, key in ENTRIES.items():
        for name, entry in (getattr(study, key) or {}).items():
            its_lines = (line for line in lines if line.names[part] == name)
            refuse_unused(entry.setting_names, configs(its_lines), f"{place}.{key}.{name}")


def lines_of(study: HorizonStudy, place: str) -> list[Line]:
    """A sweep's lines, in an order where a model comes after the one that it starts from."""
    models = study.models or {"": NamedModel()}
    optimizers = study.optimizers or {"": NamedOptimizer()}
    tokenizers: Mapping[str, Compared] = study.tokenizers or {"": Compared()}
    _check_starts(models, place)
    _check_mixes(study, place)
    compared: list[Mapping[str, Compared]] = [
        models,
        study.methods,
        optimizers,
        study.named_mixes,
        tokenizers,
        study.architectures or {"": Compared()},
    ]
    if math.prod(map(len, compared)) > MOST_RUNS:
        raise InputError(f"{place}: the sweep has more lines than the limit of {MOST_RUNS:,} runs")
    # Each grid of a line is a run at least, and an entry's grids multiply those before it.
    unions = (sum(len(grids_of(entry.grid)) for entry in entries.values()) for entries in compared)
    count = math.prod(unions) * len(grids_of(study.grid))
    if count > MOST_RUNS:
        raise InputError(
            f"{place}: the sweep has {count:,} grids, and the limit is {MOST_RUNS:,} runs"
        )
    lines = [
        _line(study, dict(zip(ENTRIES, (method, model, *others), strict=True)), place)
        for model, method, *others in itertools.product(*(entries.items() for entries in compared))
    ]
    count = sum(line.most_configs * len(line.horizons) for line in lines) * len(study.seeds)
    if count > MOST_RUNS:
        raise InputError(f"{place}: the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}")
    _check_settings_are_used(study, lines, place)
    _check_extend(study, lines, place)
    return lines
