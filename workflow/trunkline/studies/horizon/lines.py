"""A line is one method with one model and one optimizer. Each has its own grid and winners."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.spec.base import Spec, unknown_key
from trunkline.spec.parts import Cosine, Wsd
from trunkline.spec.settings import MODEL_SIZES, in_order, settings_of
from trunkline.studies.horizon.spec import Compared, HorizonStudy, NamedModel, NamedOptimizer

MOST_RUNS = 100_000
# The part of a recipe that each kind of schedule has.
SCHEDULES: dict[str, type[Spec]] = {"wsd": Wsd, "cosine": Cosine}

# A value for each axis of the grid.
Config = tuple[Any, ...]
# A value for every setting and option, by name.
Values = dict[str, Any]


class Candidate(NamedTuple):
    """A run that a line could have."""

    config: Config
    seed: int
    horizon: float


@functools.cache
def _ignored_by(schedule: str) -> set[str]:
    """The settings of the other kinds of schedule."""
    used = {"kind", *SCHEDULES[schedule].model_fields}
    return {setting.name for setting in settings_of("schedule") if setting.key not in used}


@dataclass(frozen=True)
class Line:
    # Its method, and its model and optimizer where the study names them.
    names: dict[str, str]
    fixed: Values
    # The values of each tuned setting, always with "lr" first.
    axes: dict[str, list[Any]]
    horizons: list[float]
    ranks: int
    start_from: str | None
    # How a message names it.
    place: str

    @functools.cached_property
    def configs(self) -> list[Config]:
        """The grid's configurations, without those that differ only in what a schedule ignores."""
        distinct: dict[tuple[Any, ...], Config] = {}
        for config in itertools.product(*self.axes.values()):
            settings = self.settings(config)
            ignored = _ignored_by(settings["schedule"])
            used = tuple(value for name, value in settings.items() if name not in ignored)
            distinct.setdefault(used, config)
        return list(distinct.values())

    def candidates(self, seeds: Iterable[int]) -> list[Candidate]:
        """Every configuration with every seed at every horizon."""
        grid = itertools.product(self.configs, sorted(seeds), self.horizons)
        return list(itertools.starmap(Candidate, grid))

    def settings(self, config: Config) -> Values:
        return self.fixed | dict(zip(self.axes, config, strict=True))

    def around(self, smaller: "Line", winner: Config, kept: set[str]) -> "Line":
        """This line with a smaller model's winning settings, and three rates around the winner's.

        The settings in `kept` are this model's own, and stay.
        """
        won = dict(zip(smaller.axes, winner, strict=True))
        taken = {name: [value] for name, value in won.items() if name not in kept}
        taken["lr"] = _with_neighbours(won["lr"], smaller.axes["lr"])
        return replace(self, axes=_ordered(self.axes | taken))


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


def _ordered(axes: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: axes[name] for name in in_order(axes)}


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
        if fixed[size] is None and size not in axes:
            raise InputError(f'{place}: the key "{size}" is missing')


def _line(study: HorizonStudy, parts: dict[str, tuple[str, Any]], place: str) -> Line:
    """The line of these parts: the name and the entry of its method, model and optimizer."""
    entries = {f"{part}s.{name}": entry for part, (name, entry) in parts.items()}
    _check_set_once(entries, place)
    fixed, axes = study.fixed, study.grid.axes
    for entry in entries.values():
        fixed |= entry.fixed
        axes = {name: values for name, values in axes.items() if name not in entry.fixed}
        axes |= entry.grid.axes
    model_name, model = parts["model"]
    if model_name:
        place += f".models.{model_name}"
    _check_sizes(study, fixed, axes, place)
    horizons = model.horizons or study.horizons
    if not horizons:
        raise InputError(f'{place}: the key "horizons" is missing')
    return Line(
        names={part: name for part, (name, _) in parts.items() if name},
        fixed=fixed,
        axes=_ordered({"lr": [fixed["lr"]]} | axes),
        horizons=sorted(horizons),
        ranks=model.ranks or study.ranks,
        start_from=model.start_from,
        place=place,
    )


def lines_of(study: HorizonStudy, place: str) -> list[Line]:
    """A sweep's lines, in an order where a model comes after the one that it starts from."""
    models = study.models or {"": NamedModel()}
    optimizers = study.optimizers or {"": NamedOptimizer()}
    _check_starts(models, place)
    lines = [
        _line(study, {"method": method, "model": model, "optimizer": optimizer}, place)
        for model in models.items()
        for method in study.methods.items()
        for optimizer in optimizers.items()
    ]
    sizes = (math.prod(map(len, [line.horizons, *line.axes.values()])) for line in lines)
    count = sum(sizes) * len(study.seeds)
    if count > MOST_RUNS:
        raise InputError(f"{place}: the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}")
    return lines
