"""The search's model of the loss, fitted again to a line's runs, to be read between the grid."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import tuned_columns
from trunkline.studies.horizon.lines import Config
from trunkline.studies.horizon.search.exact import Array
from trunkline.studies.horizon.search.state import Observation
from trunkline.studies.horizon.search.surface import Axis, Points, Surface, axes_of


def _value(cell: Any) -> Any:
    """A cell as the study had it. The column of an option is text."""
    if pd.isna(cell) or cell == "":
        return None
    if not isinstance(cell, str):
        return cell
    number = pd.to_numeric(cell, errors="coerce")
    return cell if pd.isna(number) else float(number)


def places_of(axis: Axis) -> Array:
    """Where the values of a numeric axis lie, in order."""
    return np.array([place for (place,) in axis.places.values()])


class LineSurface:
    """One line's runs, and the surface that they give."""

    def __init__(self, line: pd.DataFrame) -> None:
        self.runs = tuning_runs(line)
        self.names = tuned_columns(line)
        # By horizon. A run that diverged has fewer.
        self.tokens: dict[Any, float] = dict(self.runs.groupby("horizon")["tokens"].max())
        rows = self.runs.to_dict("records")
        self.configs = list(map(self.config_of, rows))
        self.axes = {axis.name: axis for axis in axes_of(self.names, self.configs)}
        seen = [
            Observation(config, row["seed"], self.tokens[row["horizon"]], row["loss"])
            for config, row in zip(self.configs, rows, strict=True)
        ]
        first, seeds = min(self.tokens.values()), self.runs["seed"].nunique()
        self.surface = Surface(list(self.axes.values()), first, seeds, seen)

    def config_of(self, row: Mapping[Any, Any]) -> Config:
        return tuple(_value(row[name]) for name in self.names)

    @property
    def numeric(self) -> list[str]:
        """The tuned settings that are numbers, with lr and batch size first."""
        names = [name for name, axis in self.axes.items() if axis.scale != "choice"]
        return sorted(names, key=lambda name: name not in ("lr", "batch_size"))

    def mesh(self, config: Config, horizons: Sequence[Any], places: Mapping[str, Array]) -> Points:
        """A configuration at each horizon, with some settings at each combination of these places.

        The horizon varies slowest, and then the settings in their order.
        """
        crossed = np.meshgrid(*places.values(), indexing="ij")
        count = math.prod(map(len, places.values()))
        tokens = [self.tokens[horizon] for horizon in horizons for _ in range(count)]
        points = self.surface.points([config] * len(tokens), tokens)
        row = 0
        for name, axis in self.axes.items():
            if name in places:
                points.x[row] = np.tile(crossed[list(places).index(name)].ravel(), len(horizons))
            row += len(axis.places[config[axis.index_in_config]])
        return points._replace(config=np.full(len(tokens), -1))
