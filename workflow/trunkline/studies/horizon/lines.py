"""A line is one method with one model and one optimizer. Each has its own grid and winners."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.spec.base import unknown_key
from trunkline.spec.parts import PretrainModel
from trunkline.studies.horizon.spec import (
    Compared,
    HorizonStudy,
    NamedModel,
    NamedOptimizer,
    in_order,
)

MOST_RUNS = 100_000


# A value for each axis of the grid.
Config = tuple[Any, ...]


class Trial(NamedTuple):
    config: Config
    seed: int
    horizon: float


@dataclass(frozen=True)
class Line:
    # Its method, and its model and optimizer where the study names them.
    names: dict[str, str]
    fixed: dict[str, Any]
    # Always with "lr" first.
    axes: dict[str, list[Any]]
    horizons: list[float]
    ranks: int
    start_from: str | None
    # How a message names it.
    place: str

    @functools.cached_property
    def configs(self) -> list[tuple[Any, ...]]:
        """A schedule ignores the other kind's setting, and one value of that is enough."""
        unused = {"wsd": "final_percent", "cosine": "decay_percent"}
        distinct: dict[tuple[Any, ...], tuple[Any, ...]] = {}
        for config in itertools.product(*self.axes.values()):
            settings = self.settings(config)
            del settings[unused[settings["schedule"]]]
            distinct.setdefault(tuple(settings.values()), config)
        return list(distinct.values())

    def trials(self, seeds: Iterable[int]) -> list[Trial]:
        grid = itertools.product(self.configs, sorted(seeds), self.horizons)
        return list(itertools.starmap(Trial, grid))

    def settings(self, config: tuple[Any, ...]) -> dict[str, Any]:
        return self.fixed | dict(zip(self.axes, config, strict=True))

    def around(self, smaller: "Line", winner: tuple[Any, ...], own: set[str]) -> "Line":
        """With a smaller model's winning settings, and the rate on each side of its own."""
        won = dict(zip(smaller.axes, winner, strict=True))
        rates, lr = smaller.axes["lr"], won["lr"]
        at = rates.index(lr)
        below, above = rates[at - 1] if at else None, next(iter(rates[at + 1 :]), None)
        # Past the grid's end, one more step of the same ratio.
        ratio = above / lr if above else lr / below if below else 2.0
        rates = [below or float(f"{lr / ratio:.3g}"), lr, above or float(f"{lr * ratio:.3g}")]
        taken = {name: [value] for name, value in won.items() if name not in own}
        return replace(self, axes=_ordered(self.axes | taken | {"lr": sorted(set(rates))}))


def _ordered(axes: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {name: axes[name] for name in in_order(axes)}


def own_settings(entry: Compared) -> set[str]:
    return {*entry.fixed, *entry.grid.axes}


def _models(study: HorizonStudy, place: str) -> Iterator[tuple[str, NamedModel]]:
    seen: list[str] = []
    for name, model in (study.models or {"": NamedModel()}).items():
        if model.start_from and model.start_from not in seen:
            cause = f'list "{model.start_from}" before "{name}"'
            if model.start_from not in (study.models or ()):
                cause = unknown_key(model.start_from, study.models or ())
            raise InputError(f"{place}.models.{name}.start_from: {cause}")
        if model.start_from and "lr" in own_settings(model):
            raise InputError(f'{place}.models.{name}: "start_from" chooses the lr, so give none')
        seen.append(name)
        yield name, model


def _line(study: HorizonStudy, parts: dict[str, tuple[str, Any]], place: str) -> Line:
    fixed, axes = study.fixed, study.grid.axes
    setters: dict[str, str] = {}
    for kind, (name, entry) in parts.items():
        for setting in own_settings(entry):
            if (other := setters.setdefault(setting, f"{kind}s.{name}")) != f"{kind}s.{name}":
                raise InputError(
                    f'{place}: "{setting}" is set by both {other} and {kind}s.{name}: keep one'
                )
        fixed |= entry.fixed
        axes = {key: values for key, values in axes.items() if key not in entry.fixed}
        axes |= entry.grid.axes
    name, model = parts["model"]
    place += f".models.{name}" if name else ""
    horizons = model.horizons or study.horizons
    lacking = [key for key in PretrainModel.model_fields if fixed[key] is None and key not in axes]
    if study.trainer or "llama" not in axes.get("model_function", [fixed["model_function"]]):
        # A user's own model needs only the sizes that it asks for.
        lacking = [key for key in lacking if key == "context"]
    if lacking or not horizons:
        raise InputError(f'{place}: the key "{[*lacking, "horizons"][0]}" is missing')
    names = {kind: name for kind, (name, _) in parts.items() if name}
    axes = _ordered({"lr": [fixed["lr"]]} | axes)
    ranks = model.ranks or study.ranks
    return Line(names, fixed, axes, sorted(horizons), ranks, model.start_from, place)


def lines_of(study: HorizonStudy, place: str) -> list[Line]:
    """A model comes after the one that it starts from."""
    optimizers = study.optimizers or {"": NamedOptimizer()}
    lines = [
        _line(study, {"method": method, "model": model, "optimizer": optimizer}, place)
        for model in _models(study, place)
        for method in study.methods.items()
        for optimizer in optimizers.items()
    ]
    sizes = (math.prod(map(len, [line.horizons, *line.axes.values()])) for line in lines)
    if (count := sum(sizes) * len(study.seeds)) > MOST_RUNS:
        raise InputError(f"{place}: the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}")
    return lines
