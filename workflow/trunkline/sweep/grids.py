"""Lines for a kind of training whose runs are described by one `Spec`, its set-up.

Such a grid has lists of values under the same keys as the set-up itself, at any depth. Each
combination is laid over the line's entry and checked as a set-up of its own, so every key can be
tuned with no code for it. The search sees a configuration as its cells in the tables.

`GridTrainable` does this for the fine-tune, and for any new kind.
"""

import abc
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.spec.base import Spec, leaves
from trunkline.spec.load import validate
from trunkline.spec.recipes import Recipe
from trunkline.sweep.keys import Entry, FlatGrid, SweepKeys, entries_of, flat_grids, with_values
from trunkline.sweep.lines import Config, Line, axes_in, check_extend, lattices_of
from trunkline.sweep.scales import is_number
from trunkline.sweep.trainable import Trainable

MOST_RUNS = 10_000
SetupT = TypeVar("SetupT", bound=Spec)


def label(settings: Mapping[str, Any], names: Iterable[str]) -> str:
    """Write some of a configuration's cells as words, as in `lr=0.001 lora_rank=16`."""

    def word(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else "none" if value is None else str(value)

    return " ".join(f"{name}={word(settings[name])}" for name in names)


@dataclass(frozen=True)
class Configuration(Generic[SetupT]):
    # What the grid laid over the entry, by dotted key.
    values: dict[str, Any]
    setup: SetupT
    # Its cell for each key that the tables show, by column.
    settings: dict[str, Any]
    # With a seed and a horizon yet to be put in.
    recipe: Recipe


def differing(configs: Sequence[Configuration[Any]]) -> list[str]:
    """List the columns in which configurations differ."""
    return [n for n in configs[0].settings if len({config.settings[n] for config in configs}) > 1]


@dataclass(frozen=True, kw_only=True)
class GridLine(Line):
    entry: Entry
    # The columns in which the configurations of its entry differ.
    tuned: list[str]
    # Those of its grid, and those beyond it that a search has asked about.
    configurations: dict[Config, Configuration[Any]]


class GridTrainable(Trainable[GridLine], Generic[SetupT]):
    # The model that checks the keys of one run.
    SETUP: type[SetupT]
    # Other names that a grid may use for some dotted keys, and the columns of some.
    SHORT_NAMES: ClassVar[Mapping[str, str]] = {}
    COLUMNS: ClassVar[Mapping[str, str]] = {}

    def __init__(self, context: Context, section: str, keys: SweepKeys) -> None:
        super().__init__(context, section, keys)
        entries = self.entries()
        grids = [grid for entry in entries for grid in entry.grids]
        count = sum(math.prod(map(len, grid.values())) for grid in grids) * len(keys.all_seeds)
        if count > MOST_RUNS:
            raise InputError(
                f"{self.place}: the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}"
            )
        self.shown = list(dict.fromkeys([*self.always_shown(entries), *itertools.chain(*grids)]))
        by_entry = [(entry, self._configurations(entry)) for entry in entries]
        self.configurations = [config for _, configs in by_entry for config in configs]
        self.lines = [line for each in by_entry for line in self._lines(*each)]
        for keys_of, entry in {e.own.get("extend", section): e for e in entries}.items():
            its = [each for each in self.lines if each.entry.own.get("extend", section) == keys_of]
            check_extend(self._extended(entry), its, context.place(keys_of))

    @abc.abstractmethod
    def base_recipe(self, setup: SetupT, entry: Entry) -> Recipe:
        """Make a set-up's recipe, with any seed and horizon."""

    @abc.abstractmethod
    def horizons(self) -> tuple[list[float], list[float]]:
        """Give the horizons of every line, and those of them that are only stops."""

    def flat(self, written: Any) -> list[FlatGrid]:
        """Read what stands under a `grid`."""
        return flat_grids(written, self.SHORT_NAMES)

    def entries(self) -> list[Entry]:
        of_the_sweep = type(self.keys).model_fields.keys() - self.SETUP.model_fields.keys()
        shared = of_the_sweep - {"grid", "extend"}
        return entries_of(self.keys, self.section, self.context.origin, self.flat, shared)

    def always_shown(self, entries: Sequence[Entry]) -> list[str]:
        """List the dotted keys that the tables show even where they are not tuned."""
        return []

    def as_trained(self, setup: SetupT) -> SetupT:
        """Take out of a set-up what its run has no use for, so that no table shows it."""
        return setup

    def measured_on(self, recipe: Recipe) -> Hashable:
        """Give a value that is equal for recipes whose losses can be compared."""
        return None

    def why_not_extended(self, key: str, setup: SetupT) -> str | None:
        """Say why a dotted key cannot go beyond its grid, if it cannot."""
        return None

    def cell(self, value: Any) -> Any:
        """Write a key's value for a table: as a number, a few words, or None."""
        if isinstance(value, Spec | dict):
            given = value if isinstance(value, dict) else value.model_dump(exclude_unset=True)
            words = [f"{key}={self.cell(item)}" for key, item in leaves(given).items()]
            return " ".join(words).removeprefix("kind=") or "default"
        if isinstance(value, list):
            return ",".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else value

    @classmethod
    def column_of(cls, key: str) -> str:
        return cls.COLUMNS.get(key) or key.replace(".", "_")

    def _configuration(self, entry: Entry, values: dict[str, Any]) -> Configuration[SetupT]:
        def inner(value: Any, name: str) -> Any:
            return value.get(name) if isinstance(value, dict) else getattr(value, name, None)

        content = {key: value for key, value in entry.content.items() if key != "extend"}
        keys = f"{entry.keys}.grid" if values else entry.keys
        setup = validate(self.SETUP, with_values(content, values), self.context.origin, keys)
        setup = self.as_trained(setup)
        found = {key: functools.reduce(inner, key.split("."), setup) for key in self.shown}
        settings = {self.column_of(key): self.cell(value) for key, value in found.items()}
        return Configuration(values, setup, settings, self.base_recipe(setup, entry))

    def _configurations(self, entry: Entry) -> list[Configuration[SetupT]]:
        """Expand an entry's grids, and drop any configuration whose recipe repeats an earlier's."""
        found: dict[str, Configuration[SetupT]] = {}
        for grid in entry.grids:
            for values in itertools.product(*grid.values()):
                config = self._configuration(entry, dict(zip(grid, values, strict=True)))
                found.setdefault(config.recipe.identity, config)
        return list(found.values())

    def _groups(
        self, configs: list[Configuration[SetupT]]
    ) -> dict[str, list[Configuration[SetupT]]]:
        """Divide configurations into groups that can be ranked, each under what sets it apart."""
        groups: dict[Hashable, list[Configuration[SetupT]]] = {}
        for config in configs:
            groups.setdefault(self.measured_on(config.recipe), []).append(config)
        within = {name for group in groups.values() for name in differing(group)}
        apart = [name for name in differing(configs) if name not in within]
        named = {label(group[0].settings, apart): group for group in groups.values()}
        if len(named) == len(groups):
            return named
        return {f"group {number}": group for number, group in enumerate(groups.values(), 1)}

    def _extended(self, entry: Entry) -> dict[str, str]:
        """Map each word of an entry's `extend` to the column of its key."""
        written = {"extend": entry.content.get("extend") or []}
        words = validate(SweepKeys, written, self.context.origin, entry.keys).extend
        return {word: self.column_of(self.SHORT_NAMES.get(word, word)) for word in words}

    def _tuned(self, configs: list[Configuration[SetupT]]) -> list[str]:
        """List the columns that differ, but no whole mapping where those of its keys say it all."""
        names = differing(configs)
        for key in self.shown:
            rest = [name for name in names if name != self.column_of(key)]
            has_parts = any(other.startswith(f"{key}.") for other in self.shown)
            if has_parts and len({label(c.settings, rest) for c in configs}) == len(configs):
                names = rest
        return names

    def _lines(self, entry: Entry, configs: list[Configuration[SetupT]]) -> Iterable[GridLine]:
        (horizons, stops), tuned = self.horizons(), self._tuned(configs)
        extended, place = (
            self._extended(entry),
            self.context.place(entry.own.get("extend", self.section)),
        )
        for key in self.shown:
            causes = (self.why_not_extended(key, config.setup) for config in configs)
            cause = self.column_of(key) in extended.values() and next(filter(None, causes), None)
            if cause:
                raise InputError(f'{place}.extend: "{key}" {cause}')
        for group, members in self._groups(configs).items():
            name = " ".join(filter(None, [entry.names.get("line"), group]))
            grids = [{n: [value] for n, value in each.settings.items()} for each in members]
            yield GridLine(
                parts=entry.names,
                names=entry.names | {"line": name} if name else entry.names,
                grids=grids,
                lattices=lattices_of(extended, axes_in(grids, {}, grids[0]), place),
                horizons=horizons,
                stops=stops,
                place=self.context.place(entry.keys),
                entry=entry,
                tuned=tuned,
                configurations={tuple(each.settings.values()): each for each in members},
            )

    def configuration(self, line: GridLine, config: Config) -> Configuration[SetupT]:
        """Find a configuration. One beyond the grid is made from its like within the grid."""
        if config not in line.configurations:
            cells = dict(zip(self.shown, config, strict=True))
            moved = [k for k in cells if self.column_of(k) in line.lattices and is_number(cells[k])]
            for known in line.configs:
                pairs = zip(cells.items(), known, strict=True)
                if all(is_number(own) if key in moved else own == v for (key, v), own in pairs):
                    values = line.configurations[known].values | {key: cells[key] for key in moved}
                    line.configurations[config] = self._configuration(line.entry, values)
                    break
        return line.configurations[config]

    def can_train(self, line: GridLine, config: Config) -> bool:
        try:
            recipe = self.configuration(line, config).recipe
        except InputError:
            return False
        # A key that the run has no use for would make the same run again and again.
        return config in line.configs or all(
            recipe != line.configurations[c].recipe for c in line.configs
        )

    def cells(self, line: GridLine, config: Config) -> dict[str, Any]:
        settings = self.configuration(line, config).settings
        return {
            "settings": settings,
            "tuned": line.tuned,
            "configuration": label(settings, line.tuned),
        }

    def validated_on(self, line: GridLine) -> object:
        return self.measured_on(line.configurations[line.configs[0]].recipe)
