"""A fine-tune's grid: lists of values under the same keys as the settings themselves."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trunkline.spec.base import leaves
from trunkline.spec.load import overlay
from trunkline.spec.parts import Lora, OptimizerSettings

Grid = dict[str, Any]
# A column's name, which a grid may also use, for the key that it shows.
KEYS = {name: f"optimizer.{name}" for name in OptimizerSettings.model_fields}
KEYS |= {f"lora_{name}": f"lora.{name}" for name in Lora.model_fields}
KEYS |= {name: f"schedule.{name}" for name in ("warmup_percent", "warmup_steps")}
# The tables have other columns by the names of these keys.
COLUMNS = {key: name for name, key in KEYS.items()} | {
    "loss": "loss_function",
    "steps": "planned_steps",
}


def column_of(key: str) -> str:
    return COLUMNS.get(key) or key.replace(".", "_")


def axes_of(grid: Grid) -> dict[str, list[Any]]:
    """The values of each key, under its dotted name."""
    axes: dict[str, list[Any]] = {}
    for name, values in leaves({str(key): value for key, value in grid.items()}).items():
        key = KEYS.get(name, name)
        if key in axes:
            raise ValueError(f'"{name}" is there twice')
        if key in ("seed", "seeds"):
            raise ValueError('seeds are not tuned. List them under "seeds", beside the grid.')
        if values == []:
            raise ValueError(f'the list of "{name}" is empty')
        axes[key] = values if isinstance(values, list) else [values]
    return axes


def grids_in(value: Any) -> list[Grid]:
    """What stands under `grid`, as the grids of a union."""
    grids = value if isinstance(value, list) else [value or {}]
    if not all(isinstance(grid, dict) for grid in grids):
        raise ValueError("expected keys with lists of values, or a list of such grids")
    for grid in grids:
        axes_of(grid)
    return grids or [{}]


def combinations(grids: Sequence[Grid]) -> Iterator[dict[str, Any]]:
    for axes in map(axes_of, grids):
        for values in itertools.product(*axes.values()):
            yield dict(zip(axes, values, strict=True))


def with_values(content: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A section's keys with some values laid over them, each under its dotted name."""
    changed = copy.deepcopy(dict(content))
    for key, value in sorted(values.items(), key=lambda item: item[0].count(".")):
        *parents, last = key.split(".")
        inner = changed
        for name in parents:
            if not isinstance(inner.get(name), dict):
                # A schedule can be written as its kind alone.
                inner[name] = (
                    {"kind": inner[name]} if name == "schedule" and inner.get(name) else {}
                )
            inner = inner[name]
        if last == "schedule" and isinstance(value, str):
            value = {"kind": value}
        inner[last] = overlay(inner, {last: value})[last]
    return changed
