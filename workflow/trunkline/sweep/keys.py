"""The keys that every sweep has, and the entries of its `lines`.

An entry is the section with some keys replaced. It is kept as it was written, laid over the section
as that was written, and only then checked. So it takes any key that its kind of training has or
will have, and its runs have the identities that they would have in a study of their own.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    TypeAdapter,
    model_validator,
)

from trunkline.base.errors import InputError
from trunkline.spec.base import LISTED, Count, Positive, Seeds, Spec, Text, leaves
from trunkline.spec.load import SOURCE_KEYS, overlay
from trunkline.spec.options import Budget

# A grid as it was written, but flat: a list of values under the dotted name of each key.
FlatGrid = dict[str, list[Any]]
# Gaps are paired by seed and taken on one measure, and one search and budget serve all lines.
SHARED_BY_LINES = (
    "lines",
    "seed",
    "seeds",
    "winner_seeds",
    "baseline",
    "choose_by",
    "prune",
    "budget",
)


def names_alone(value: Any) -> Any:
    """Accept a name with nothing after it as an entry that changes nothing."""
    if isinstance(value, dict):
        return {name: {} if entry is None else entry for name, entry in value.items()}
    return value


NOT_EMPTY = Field(min_length=1)
NAMES_ALONE = BeforeValidator(names_alone)


class UntilDecided(Spec):
    margin: Positive
    """The least gap that matters, in the unit of the loss. Two lines whose gap is shown to be
    smaller are equivalent."""
    most: Annotated[Count, Field(ge=2, le=100)] = 16
    """The most fresh seeds that a winner gets."""


class ChosenMetric(Spec):
    evaluation: Text
    """The name of an evaluation."""
    metric: Text | None = None
    """Which of its metrics counts. By default it is bits per byte, or else the first."""


def _a_choice(value: Any) -> Any:
    if isinstance(value, list) and not value:
        raise ValueError("the list is empty")
    if isinstance(value, list):
        return list(map(_a_choice, value))
    return ChosenMetric.model_validate(value) if isinstance(value, dict) else value


ChooseBy = Text | ChosenMetric | list[Text | ChosenMetric]
A_CHOICE = BeforeValidator(_a_choice)
_SEEDS: TypeAdapter[list[int]] = TypeAdapter(Seeds)


def _seeds_or_a_rule(value: Any) -> Any:
    """Check a value as the form that it has, so that an error speaks of that form alone."""
    if isinstance(value, dict | UntilDecided):
        return UntilDecided.model_validate(value)
    return _SEEDS.validate_python(value)


class SweepKeys(Spec):
    lines: Annotated[dict[Text, dict[str, Any]], NOT_EMPTY, NAMES_ALONE] | None = None
    """What to compare, each under a name. An entry has any keys of the section, and its own `grid`
    and `extend`. Each line is tuned apart from the others, and their winners are compared."""
    baseline: Text | None = None
    """• The name of the line or entry that the others are measured against, such as `adamw`.
    Without it, each line is measured against the earlier ones that differ from it in one name."""
    extend: Annotated[list[Text], LISTED] = []
    """Tuned settings whose search may go beyond the grid, as in `[lr]`. Values are added until the
    best one is neither the lowest nor the highest."""
    seeds: Seeds = [42]
    """The seeds that each configuration is trained with."""
    winner_seeds: Annotated[Seeds | UntilDecided, BeforeValidator(_seeds_or_a_rule)] | None = None
    """Fresh seeds, with which only the winners are trained. They have no say in who wins, so
    comparisons are taken on them alone. Give a list, or `{margin: 0.002, most: 16}` to add seeds
    until each comparison has a verdict."""
    prune: Literal["none", "race", "model"] = "none"
    """The policy that saves tokens by leaving out runs that are unlikely to win."""
    budget: Budget | None = None
    """• A limit on the cost of the whole sweep, as in `{tokens: 40B}`. Only the runs that fit into
    it are trained."""

    _written: dict[str, Any] = PrivateAttr(default={})

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_written(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        keys = handler(value)
        if isinstance(value, dict):
            keys._written = copy.deepcopy(value)
        return keys

    @property
    def written(self) -> dict[str, Any]:
        """The section as the study file has it."""
        return self._written

    @property
    def all_seeds(self) -> list[int]:
        """The seeds, lowest first, so that the order in which they are written changes nothing."""
        return sorted(self.seeds)

    @property
    def until_decided(self) -> UntilDecided | None:
        return self.winner_seeds if isinstance(self.winner_seeds, UntilDecided) else None

    @property
    def fresh_seeds(self) -> list[int]:
        """All the seeds that a winner may get. A rule takes those after the last of `seeds`."""
        if isinstance(self.winner_seeds, UntilDecided):
            return [self.all_seeds[-1] + 1 + n for n in range(self.winner_seeds.most)]
        return sorted(self.winner_seeds or ())

    @model_validator(mode="after")
    def _seeds_apart(self) -> Self:
        twice = set(self.all_seeds) & set(self.fresh_seeds)
        if twice:
            raise ValueError(f'{min(twice)} is in both "seeds" and "winner_seeds": keep one')
        return self


def flat_grids(written: Any, short_names: Mapping[str, str]) -> list[FlatGrid]:
    """Read a grid or a list of grids. `short_names` has other names for some dotted keys."""
    grids = written if isinstance(written, list) else [written or {}]
    if not all(isinstance(grid, dict) for grid in grids):
        raise ValueError("expected keys with lists of values, or a list of such grids")
    flat: list[FlatGrid] = []
    for grid in grids or [{}]:
        flat.append({})
        for name, values in leaves({str(key): value for key, value in grid.items()}).items():
            key = short_names.get(name, name)
            if key in flat[-1]:
                raise ValueError(f'"{name}" is there twice')
            if key in ("seed", "seeds"):
                raise ValueError('seeds are not tuned. List them under "seeds", beside the grid.')
            if values == []:
                raise ValueError(f'the list of "{name}" is empty')
            flat[-1][key] = values if isinstance(values, list) else [values]
    return flat


def _spelled_out(content: Mapping[str, Any]) -> dict[str, Any]:
    """Write a schedule that is given as its kind alone in full, so that it can be laid over."""
    is_short = isinstance(content.get("schedule"), str)
    return {**content, "schedule": {"kind": content["schedule"]}} if is_short else dict(content)


def with_values(content: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Lay values over a section's keys. Each is under the dotted name of its key."""
    changed = _spelled_out(copy.deepcopy(content))
    for key, value in sorted(_spelled_out(values).items(), key=lambda item: item[0].count(".")):
        *parents, last = key.split(".")
        inner = changed
        for name in parents:
            if not isinstance(inner.get(name), dict):
                inner[name] = {}
            inner = inner[name]
        inner[last] = overlay(inner, {last: value})[last]
    return changed


def _replaces(fixed: str, tuned: str) -> bool:
    """Say whether giving one key a value leaves nothing to tune under another."""
    parent, _, last = fixed.rpartition(".")
    is_the_whole = parent == tuned and last in (*SOURCE_KEYS, "kind")
    return is_the_whole or f"{tuned}.".startswith(f"{fixed}.")


@dataclass(frozen=True)
class Entry:
    """A section with the entries of one line laid over it."""

    # Its name under `lines` and under any short form of that, by the part that each names.
    names: dict[str, str]
    # How a message names it, without the file.
    keys: str
    # The section's keys with its changes, but for the grid and `SHARED_BY_LINES`.
    content: dict[str, Any]
    # Its configurations are those of any of these.
    grids: list[FlatGrid]
    # The dotted names of the keys that it fixes or tunes, each with the entry that does so.
    own: dict[str, str]
    # The keys of its section.
    section: str

    def changed(
        self, names: dict[str, str], keys: str, change: Mapping[str, Any], grids: list[FlatGrid]
    ) -> "Entry":
        """Lay an entry's keys and grids over this one. Both replace its lists for those keys."""
        change = _spelled_out({key: value for key, value in change.items() if key != "grid"})
        fixed = leaves(change)
        own = dict.fromkeys([*fixed, *(key for grid in grids for key in grid)], keys)
        for key in sorted(own.keys() & self.own.keys()):
            raise ValueError(f'"{key}" is set by both {self.own[key]} and {keys}: keep one')
        left = [
            {key: grid[key] for key in grid if not any(_replaces(name, key) for name in fixed)}
            for grid in self.grids
        ]
        merged = [grid | of_entry for grid in left for of_entry in grids]
        content = overlay(self.content, change)
        return Entry(self.names | names, keys, content, merged, self.own | own, self.section)


def entries_of(
    study: SweepKeys,
    section: str,
    origin: str,
    flatten: Callable[[Any], list[FlatGrid]],
    also_shared: Collection[str] = (),
) -> list[Entry]:
    """Make an entry for each of `lines`, or one for the whole section if it has none.

    `flatten` reads what stands under a `grid`, and raises `ValueError` if that is no grid.
    `also_shared` has the kind's own keys that an entry cannot change.
    """
    of_the_sweep = {*SHARED_BY_LINES, *also_shared}
    shared = {k: v for k, v in study.written.items() if k not in ("grid", *of_the_sweep)}
    whole = Entry(
        {}, section, _spelled_out(shared), flatten(study.written.get("grid")), {}, section
    )
    entries = []
    for name, change in (study.lines or {}).items():
        keys = f"{section}.lines.{name}"
        for key in sorted(change.keys() & of_the_sweep):
            raise InputError(f'{origin}: {keys}: all lines share "{key}", so put it beside "lines"')
        try:
            grids = flatten(change.get("grid"))
        except ValueError as error:
            raise InputError(f"{origin}: {keys}.grid: {error}") from None
        entries.append(whole.changed({"line": name}, keys, change, grids))
    return entries or [whole]
