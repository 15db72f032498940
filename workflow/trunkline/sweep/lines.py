"""Lines, and the configurations and runs that each may try.

A line is one choice of each thing that a sweep compares, such as an optimizer or a model size. Each
line tunes its own grid and has its own winners. Compared things never share a winner, and tuned
things always do.
"""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trunkline.base.errors import InputError
from trunkline.spec.base import unknown_name
from trunkline.spec.functions import OPTION
from trunkline.sweep.scales import lattice, scale_of

# What a sweep can compare, with the key that holds the entries.
ENTRIES = {
    "method": "methods",
    "line": "lines",
    "model": "models",
    "optimizer": "optimizers",
    "mix": "mixes",
    "tokenizer": "tokenizers",
    "architecture": "architectures",
    # The line of the earlier stage that it continues.
    "parent_line": "model.stage",
}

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
    """Make the key that sorts configurations: numbers before words, and no value last."""
    return [(value is None, isinstance(value, str), value) for value in config]


def candidate_order(run: Candidate) -> tuple[Any, ...]:
    return config_order(run.config), run.seed, run.horizon


def axes_in(grids: Sequence[Axes], fixed: Values, names: Iterable[str]) -> Axes:
    """Gather the sorted values that these settings take in any of the grids."""
    axes = {}
    for name in names:
        values = {value for grid in grids for value in grid.get(name, [fixed.get(name)])}
        axes[name] = sorted(values, key=lambda value: config_order((value,)))
    return axes


@dataclass(frozen=True, kw_only=True)
class Line:
    # The entry that it has of each of `ENTRIES`, and its names as the tables show them.
    parts: dict[str, str]
    names: dict[str, str]
    # Its configurations are those of any of these. What one leaves out has its fixed value.
    grids: list[Axes]
    fixed: Values = field(default_factory=dict)
    # For each setting that may leave the grid, all the values that it may take.
    lattices: Axes
    horizons: list[float]
    # The horizons at which a run is only stopped to be judged. They have no result of their own.
    stops: Collection[float] = ()
    # The lines of one group are searched with equal effort, and a budget treats them alike.
    group: str = ""
    # The groups whose winners its search begins from.
    waits_for: Collection[str] = ()
    # Whether its one configuration is chosen for it, which leaves a policy nothing to prune.
    is_given: bool = False
    # Whether it only informs other lines. It then runs with the first seed, and is in no table.
    is_trial: bool = False
    # How a message names it.
    place: str

    @property
    def name(self) -> str:
        return " ".join(filter(None, self.names.values()))

    @functools.cached_property
    def key(self) -> Hashable:
        """What is equal for two lines only if a configuration has the same recipe in both."""
        return (*self.names.values(), *self.axes)

    @functools.cached_property
    def axes(self) -> Axes:
        """The values of each tuned setting."""
        return axes_in(self.grids, self.fixed, dict.fromkeys(itertools.chain(*self.grids)))

    @property
    def most_configs(self) -> int:
        return sum(math.prod(map(len, grid.values())) for grid in self.grids)

    def combinations(self) -> Iterable[Config]:
        for grid in self.grids:
            yield from itertools.product(*(grid.get(n, [self.fixed.get(n)]) for n in self.axes))

    @functools.cached_property
    def configs(self) -> list[Config]:
        return list(dict.fromkeys(self.combinations()))

    def candidates(self, seeds: Iterable[int]) -> list[Candidate]:
        """List every configuration with every seed at every horizon."""
        grid = itertools.product(self.configs, sorted(seeds), self.horizons)
        return list(itertools.starmap(Candidate, grid))


def lattices_of(extended: Mapping[str, str], axes: Axes, place: str) -> Axes:
    """Continue a line's axes beyond its grid. `extended` maps words of `extend` to their axes."""
    lattices = {}
    for written, name in extended.items():
        values = [value for value in axes.get(name, ()) if value is not None]
        if len(values) < 2:
            continue
        if scale_of(name, values) == "choice":
            raise InputError(f'{place}.extend: "{written}" is no number, so it has no next value')
        lattices[name] = lattice(name, values)
    return lattices


def check_extend(extended: Mapping[str, str], lines: Sequence[Line], place: str) -> None:
    """Refuse a word of `extend` that none of these lines can continue."""
    tuned = dict.fromkeys(n for line in lines for n, values in line.axes.items() if len(values) > 1)
    for written, name in extended.items():
        if not any(name in line.lattices for line in lines):
            known = ", ".join(each.removeprefix(OPTION) for each in tuned) or "nothing"
            raise InputError(
                f'{place}.extend: "{written}" needs two values in a grid to give its spacing. '
                f"The grids tune {known}."
            )


def baseline_lines(baseline: str, lines: Sequence[Line], place: str) -> set[str]:
    """Find the names of the lines that have the entry which `baseline` names."""
    pairs = {line.name: {*line.parts.items(), *line.names.items()} for line in lines}
    named = dict.fromkeys(
        pair for line in lines for pair in (*line.parts.items(), *line.names.items())
    )
    parts = [part for part, name in named if name == baseline]
    if not parts:
        known = dict.fromkeys(name for _, name in named if name)
        raise InputError(f"{place}.baseline: {unknown_name('method or entry', baseline, known)}")
    if len(parts) > 1:
        keys = " and ".join(f'"{ENTRIES[part]}"' for part in parts)
        raise InputError(f'{place}.baseline: "{baseline}" is in both {keys}. Rename one.')
    return {name for name, its in pairs.items() if (parts[0], baseline) in its}
