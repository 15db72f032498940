"""From the horizon section to its lines, refusing a section whose lines cannot be made.

Each entry of `lines` is first made into a section of its own. The short forms of a section
(`methods`, `models`, `optimizers`, `mixes`, `tokenizers` and `architectures`) then multiply: there
is a line for each way to take one entry of each. A line has a value for every setting in
`spec/settings.py`, which its grids replace with lists.
"""

import copy
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from trunkline.base.errors import InputError
from trunkline.plan.section import WinningLine
from trunkline.spec.base import leaves, unknown_key, unknown_name
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.functions import OPTION
from trunkline.spec.load import validate
from trunkline.spec.optimizers import OPTIMIZERS, optimizer_named
from trunkline.spec.recipes import Pretrained, RunSource
from trunkline.spec.settings import BY_NAME, MODEL_SIZES, in_order
from trunkline.studies.horizon.spec import (
    BY_PLACE,
    START,
    Budgets,
    Compared,
    HorizonStudy,
    NamedModel,
    NamedOptimizer,
    SearchedMix,
    flat_grids,
    grids_of,
    tuned_by_any,
    whole_weights,
)
from trunkline.studies.horizon.used_settings import check_all_are_used, ignored_by
from trunkline.sweep.keys import Entry, entries_of, with_values
from trunkline.sweep.lines import (
    ENTRIES,
    Axes,
    Config,
    Line,
    Values,
    axes_in,
    check_extend,
    lattices_of,
)
from trunkline.sweep.scales import lattice
from trunkline.sweep.starts import Starts

MOST_RUNS = 100_000
SHORT_FORMS = [part for part in ENTRIES if part not in ("line", "parent_line")]
# What a horizon counts.
Unit = Literal["tokens per parameter", "tokens", "flops"]


def _averages(optimizer: str) -> bool:
    """Whether an optimizer's average takes the place of a decay."""
    return optimizer in OPTIMIZERS and OPTIMIZERS[optimizer].averages


@dataclass(frozen=True)
class Setup:
    """An entry of `lines` as a section of its own. A section without `lines` is its only one."""

    study: HorizonStudy
    entry: Entry

    @property
    def name(self) -> str:
        """What tells it from the section's others, also if an earlier stage has several lines."""
        return repr([self.entry.keys, *self.entry.names.values()])

    def keys_of(self, key: str) -> str:
        """Say where one of its keys is written, for a message: in the entry, or beside `lines`."""
        is_own = any(f"{name}.".startswith(f"{key.partition('.')[0]}.") for name in self.entry.own)
        return f"{self.entry.keys if is_own else self.entry.section}.{key}"


@dataclass(frozen=True)
class LineStart:
    """The model that a line continues."""

    # The study's name for it.
    name: str
    weights: Pretrained | RunSource
    tokenizer: DataJob | Pretrained
    config: dict[str, Any]
    # If it is an earlier stage's winner, whose run with each seed goes on with that seed.
    parent: WinningLine | None = None


@dataclass(frozen=True, kw_only=True)
class PretrainLine(Line):
    setup: Setup
    # What its horizons count.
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
    start: LineStart | None = None
    # If its weights follow from a search. Until they are known, others stand in.
    searched: SearchedMix | None = None
    # Whether its settings are forecast from the smaller models'.
    is_forecast: bool = False

    @functools.cached_property
    def key(self) -> Hashable:
        mixes = (tuple(each.items()) for each in (self.weights, self.decay_weights or {}))
        return (*self.names.values(), *self.axes, *mixes)

    @property
    def beyond(self) -> Axes:
        """The values that its runs may take beyond its grid: by `extend`, or by a forecast."""
        batches = self.axes.get("batch_size", [])
        if self.is_forecast and len(batches) > 1:
            return self.lattices | {"batch_size": list(lattice("batch_size", batches))}
        return self.lattices

    @property
    def tokenizer(self) -> str:
        """The name of its tokenizer, which is empty unless several are compared."""
        return self.start.name if self.start else self.parts.get("tokenizer", "")

    @functools.cached_property
    def axes(self) -> Axes:
        """The values of each tuned setting, always with "lr" first."""
        return _all_values(self.grids, self.fixed)

    @functools.cached_property
    def configs(self) -> list[Config]:
        """The grids' configurations, without those that differ only in what they ignore."""
        distinct: dict[tuple[Any, ...], Config] = {}
        for config in self.combinations():
            settings = self.settings(config)
            ignored = ignored_by(settings)
            used = tuple(item for item in settings.items() if item[0] not in ignored)
            distinct.setdefault(used, config)
        return list(distinct.values())

    def settings(self, config: Config) -> Values:
        tuned = zip(self.axes, config, strict=True)
        settings = self.fixed | {name: value for name, value in tuned if value is not None}
        if _averages(settings["optimizer_function"]):
            settings["decay_percent"] = 0
        return settings

    def only(self, settings: Values) -> Self:
        """This line with one configuration: its first, with these settings."""
        first = dict(zip(self.axes, self.configs[0], strict=True))
        grid = {name: [value] for name, value in (first | settings).items()}
        return replace(self, grids=[grid], lattices={})

    def around(self, smaller: Line, winner: Config, kept: set[str]) -> Self:
        """This line with a smaller model's winning settings, and three rates around the winner's.

        The settings in `kept` are this model's own, and stay.
        """
        won = dict(zip(smaller.axes, winner, strict=True))
        taken = {name: [value] for name, value in won.items() if name not in kept}
        taken["lr"] = _with_neighbours(won["lr"], smaller.axes["lr"])
        return replace(self, grids=[grid | taken for grid in self.grids])


def _with_neighbours(lr: float, rates: list[float]) -> list[float]:
    """List a rate and its neighbours. Past the grid's end, that is one more step of its ratio."""
    below = max((rate for rate in rates if rate < lr), default=None)
    above = min((rate for rate in rates if rate > lr), default=None)
    if above:
        ratio = above / lr
    elif below:
        ratio = lr / below
    else:
        ratio = 2.0
    return sorted({below or float(f"{lr / ratio:.3g}"), lr, above or float(f"{lr * ratio:.3g}")})


def _all_values(grids: Sequence[Axes], fixed: Values) -> Axes:
    return axes_in(grids, fixed, in_order({"lr"}.union(*grids)))


def _grids(study: HorizonStudy, entries: Iterable[Compared]) -> list[Axes]:
    """Make a line's grids: each of the section's, as each grid of its entries changes it."""
    grids = grids_of(study.grid)
    for entry in entries:
        left = [{n: values for n, values in g.items() if n not in entry.fixed} for g in grids]
        grids = [grid | own for grid in left for own in grids_of(entry.grid)]
    return grids


def _extended(study: HorizonStudy) -> dict[str, str]:
    """Map each word of `extend` to the setting or option that it means."""
    return {w: w if w in BY_NAME or w.startswith(OPTION) else OPTION + w for w in study.extend}


def _check_starts(models: dict[str, NamedModel], place: str) -> None:
    """Check that each model with `start_from` names an earlier one, and leaves the lr to it."""
    earlier: list[str] = []
    for name, model in models.items():
        if model.start_from and model.start_from not in earlier:
            cause = f'list "{model.start_from}" before "{name}"'
            if model.start_from not in models:
                cause = unknown_key(model.start_from, models)
            raise InputError(f"{place}.models.{name}.start_from: {cause}")
        if model.start_from and models[model.start_from].forecast:
            raise InputError(f'{place}.models.{name}.start_from: a "forecast" model has no search')
        if model.start_from and "lr" in model.setting_names:
            raise InputError(f'{place}.models.{name}: "start_from" chooses the lr, so give none')
        earlier.append(name)


def _own_settings(entry: Entry) -> set[str]:
    """List the settings and options that an entry of `lines` fixes or tunes."""
    options = {
        OPTION + key.removeprefix("options.") for key in entry.own if key.startswith("options.")
    }
    return options | {BY_PLACE[key].name for key in entry.own if key in BY_PLACE}


def _check_set_once(own: Entry, entries: dict[str, Compared], place: str) -> None:
    """Check that no two of a line's entries, which are given by their keys, set the same thing."""
    setters = dict.fromkeys(_own_settings(own), own.keys.partition("horizon.")[2] or own.keys)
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
    is_theirs = fixed.get(START) or all(axes.get("model_type", [fixed["model_type"]]))
    trains_our_llama = "llama" in functions and not (study.trainer or is_theirs)
    # Any other model needs only the sizes that it asks for.
    needed = MODEL_SIZES if trains_our_llama else ["context"]
    for size in needed:
        if None in axes.get(size, [fixed[size]]):
            raise InputError(f'{place}: the key "{size}" is missing')


def _vocab_size(study: HorizonStudy, tokenizer: str, read: Iterable[str], place: str) -> int:
    """Find the vocabulary of a line's corpora, which must all have the same."""
    chosen = study.named_tokenizers[tokenizer]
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
    for name, mix in (study.mixes or {}).items():
        for key, weights in (("weights", mix.weights), ("decay_weights", mix.decay_weights)):
            for corpus in weights or ():
                if corpus not in study.named_corpora:
                    cause = unknown_name("corpus", corpus, study.named_corpora)
                    raise InputError(f"{place}.mixes.{name}.{key}: {cause}")


def _budgets(horizons: list[float] | Budgets) -> tuple[Unit, Sequence[float]]:
    if not isinstance(horizons, Budgets):
        return "tokens per parameter", horizons
    return ("tokens", horizons.tokens) if horizons.tokens else ("flops", horizons.flops or [])


def stand_in(corpora: Iterable[str], number: int) -> dict[str, int]:
    """Make weights to price a mix by until it is known. Each number gives other ones."""
    return {name: 1001 + number if at else 1000 for at, name in enumerate(corpora)}


def _line(setup: Setup, parts: dict[str, tuple[str, Any]], place: str) -> PretrainLine:
    """Make the line of these parts: the name and the entry that it has of each short form."""
    study = setup.study
    entries = {f"{ENTRIES[part]}.{name}": entry for part, (name, entry) in parts.items()}
    _check_set_once(setup.entry, entries, place)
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
    lattices = lattices_of(_extended(study), axes, place)
    mix_name, mix = parts["mix"]
    searched = study.searched_mixes.get(mix_name)
    mix_place = f"{place}.mixes.{searched.entry if searched else mix_name}"
    weights, decay_weights = (whole_weights(w or {}) for w in (mix.weights, mix.decay_weights))
    if searched:
        number = list(study.searched_mixes).index(mix_name)
        (decay_weights if mix.decay_search else weights).update(
            stand_in(study.named_corpora, number)
        )
    key = f'{mix_place}: "{"decay_search" if searched else "decay_weights"}"'
    if decay_weights and "cosine" in axes.get("schedule", [fixed["schedule"]]):
        raise InputError(f"{key} needs the schedule wsd, and not cosine")
    if decay_weights and not any(axes.get("decay_percent", [fixed["decay_percent"]])):
        raise InputError(f"{key} needs a decay, and decay_percent is 0")
    optimizers = axes.get("optimizer_function", [fixed["optimizer_function"]])
    if decay_weights and any(map(_averages, optimizers)):
        raise InputError(f"{key} needs a decay, and schedule_free has none")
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
    named = {part: name for part, (name, _) in parts.items() if name} | setup.entry.names
    # Lines are searched together if they have one model and the same horizons.
    owner = setup.keys_of("models")

    def group(name: str) -> str:
        its = (study.models or {}).get(name, model).horizons or study.horizons or []
        return repr((owner, name, _budgets(its)[0], sorted(_budgets(its)[1])))

    earlier = [model.start_from] if model.start_from else []
    if model.forecast:
        earlier = [name for name, other in (study.models or {}).items() if not other.forecast]
    return PretrainLine(
        parts=named,
        names={part: named[part] for part in ENTRIES if part in named},
        setup=setup,
        group=group(model_name),
        fixed=fixed,
        grids=grids,
        lattices=lattices,
        horizons=sorted(budgets),
        unit=unit,
        weights=weights,
        decay_weights=decay_weights if decay_weights not in ({}, weights) else None,
        # That of a model to continue is known only once its config has been read.
        vocab_size=0
        if START in fixed
        else _vocab_size(study, parts["tokenizer"][0], weights | decay_weights, mix_place),
        plain={name: study.fixed.get(name) for name in parts["architecture"][1].setting_names},
        ranks=model.ranks or study.ranks,
        named=frozenset(study.model_fields_set).union(
            axes, *(entry.setting_names for entry in entries.values())
        ),
        waits_for=list(map(group, earlier)),
        is_given=model.forecast,
        is_forecast=model.forecast,
        searched=searched,
        place=place,
    )


def _check_settings_are_used(study: HorizonStudy, lines: list[PretrainLine], origin: str) -> None:
    """Refuse a setting that is written for some lines, if none of those has a use for it."""
    written: dict[str, tuple[set[str], list[PretrainLine]]] = {}
    shared = {*study.optimizer.model_fields_set, *tuned_by_any(study.grid)}
    written[lines[0].setup.entry.section] = (
        shared.union(study.model.chosen if study.model else ()),
        lines,
    )
    for line in lines:
        setup = line.setup
        if "line" in setup.entry.names:
            written.setdefault(setup.entry.keys, (_own_settings(setup.entry), []))[1].append(line)
        for part in SHORT_FORMS:
            entry = (getattr(setup.study, ENTRIES[part]) or {}).get(line.parts.get(part))
            if entry:
                keys = setup.keys_of(f"{ENTRIES[part]}.{line.parts[part]}")
                written.setdefault(keys, (entry.setting_names, []))[1].append(line)
    for keys, (names, its_lines) in written.items():
        configs = (line.settings(config) for line in its_lines for config in line.configs)
        check_all_are_used(names, configs, f"{origin}: {keys}")


def _lines_of(setup: Setup, place: str) -> list[PretrainLine]:
    """Make a line for each way to take one entry of each short form."""
    study = setup.study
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
    return [
        _line(setup, dict(zip(SHORT_FORMS, (method, model, *others), strict=True)), place)
        for model, method, *others in itertools.product(*(entries.items() for entries in compared))
    ]


def _setup(study: HorizonStudy, entry: Entry, origin: str) -> Setup:
    if "line" not in entry.names:
        return Setup(study, entry)
    content = copy.deepcopy(entry.content)
    # A value beside `lines` gives way to a list in the entry's grid.
    for key in entry.own.keys() & set.intersection(*map(set, entry.grids)):
        group, _, name = key.partition(".")
        if group == "optimizer" and key not in leaves((study.lines or {})[entry.names["line"]]):
            content.get(group, {}).pop(name, None)
    content["grid"] = [
        {key: values for key, values in grid.items() if key in BY_PLACE}
        | with_values({}, {key: values for key, values in grid.items() if key not in BY_PLACE})
        for grid in entry.grids
    ]
    shared = {key: study.written[key] for key in ("prune", "budget") if key in study.written}
    return Setup(validate(HorizonStudy, content | shared, origin, entry.keys), entry)


def _named_apart(lines: list[PretrainLine]) -> list[PretrainLine]:
    """Move into the name of the line each part that is not the same choice for all of `lines`.

    Two lines are compared if they differ in one name, and such a part would be a second.
    """
    choices: dict[str, dict[str, set[str]]] = {}
    for line, part in itertools.product(lines, SHORT_FORMS):
        of_entries = choices.setdefault(part, {})
        of_entries.setdefault(line.parts.get("line", ""), set()).add(line.parts.get(part, ""))
    own = [part for part in SHORT_FORMS if len(set(map(frozenset, choices[part].values()))) > 1]
    renamed = []
    for line in lines if own else ():
        entry = line.parts["line"]
        more = [line.parts[part] for part in own if len(choices[part][entry]) > 1]
        kept = {part: name for part, name in line.names.items() if part not in own}
        renamed.append(
            replace(line, names={"method": ""} | kept | {"line": " ".join([entry, *more])})
        )
    return renamed or lines


def lines_of(study: HorizonStudy, origin: str, section: str, starts: Starts) -> list[PretrainLine]:
    """Make a sweep's lines, in an order where a model comes after those that it starts from."""
    place, lines, count = f"{origin}: {section}", [], 0
    for entry in starts.multiplied(entries_of(study, section, origin, flat_grids)):
        added = _lines_of(_setup(study, entry, origin), f"{origin}: {entry.keys}")
        lines += added
        count += sum(line.most_configs * len(line.horizons) for line in added) * len(study.seeds)
        if count > MOST_RUNS:
            raise InputError(
                f"{place}: the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}"
            )
    lines.sort(
        key=lambda line: [*(line.setup.study.models or [""])].index(line.parts.get("model", ""))
    )
    lines.sort(key=lambda line: line.is_forecast)
    lines = _named_apart(lines)
    if len({line.name for line in lines}) < len(lines) and study.lines:
        raise InputError(f"{place}.lines: two lines come to the same name. Rename an entry.")
    _check_settings_are_used(study, lines, origin)
    for keys, setup in {line.setup.keys_of("extend"): line.setup for line in lines}.items():
        its_lines = [line for line in lines if line.setup.keys_of("extend") == keys]
        check_extend(_extended(setup.study), its_lines, f"{origin}: {keys.removesuffix('.extend')}")
    return lines
