"""How the best lr and batch size move with tokens and size, by the search's model of the loss.

`LineSurface` fits that model again to a line's runs, so that it can be read between the grid's
points. Whole surfaces are then drawn from it at random. Each has a best value at each horizon, and
so a power law. An interval holds the middle 95% of those.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trunkline.analysis.columns import (
    Names,
    by_line,
    compared_columns,
    is_modelled,
    leading,
    matching,
    tuned_columns,
)
from trunkline.analysis.winners import tuning_runs
from trunkline.sweep.lines import Config
from trunkline.sweep.search import Observation
from trunkline.sweep.surface import Array, Axis, Points, Surface, axes_of
from trunkline.sweep.verdicts import LEVEL


def _value(cell: Any) -> Any:
    """Read a cell as the value that the study had. The column of an option is text."""
    if pd.isna(cell) or cell == "":
        return None
    if not isinstance(cell, str):
        return cell
    number = pd.to_numeric(cell, errors="coerce")
    return cell if pd.isna(number) else float(number)


def places_of(axis: Axis) -> Array:
    """List the coordinates of a numeric axis's values, in order."""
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
        """Make a configuration's points at each horizon, with some settings crossed at `places`.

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


SETTINGS = ("lr", "batch_size")
COLUMNS = [
    *("setting", "tokens_exponent", "tokens_exponent_low", "tokens_exponent_high"),
    *("params_exponent", "params_exponent_low", "params_exponent_high"),
    *("predicted_tokens", "predicted", "predicted_low", "predicted_high", "note"),
]
DRAWS, PLACES, TIMES_LONGER = 1000, 13, 10
# A best value is looked for up to this many units beyond those that were tried.
MARGIN = 1.5
# Where more than this share of the draws have it further out still, a horizon is left out.
MOST_OUTSIDE = 0.1


class Optima(NamedTuple):
    """The log of one setting's best value in one line: a row for each horizon, a column a draw."""

    names: Names
    params: float
    tokens: Array
    logs: Array
    longest: float


def _vertices(losses: Array, places: Array) -> tuple[Array, Array]:
    """Find the place of the lowest loss along the first axis, and whether that is at an end."""
    lowest = losses.argmin(axis=0)
    inner = lowest.clip(1, len(places) - 2)
    below, here, above = (np.take_along_axis(losses, (inner + n)[None], 0)[0] for n in (-1, 0, 1))
    is_outside = inner != lowest
    shift = (below - above) / np.where(is_outside, np.inf, 2 * (below - 2 * here + above))
    return places[lowest] + shift * (places[1] - places[0]), is_outside


def _log_values(line: LineSurface, name: str, places: Array) -> Array:
    """Convert places on an axis to logs of values. Beyond the grid, its last spacing goes on."""
    known, logs = places_of(line.axes[name]), np.log(list(line.axes[name].places))
    step = (np.searchsorted(known, places) - 1).clip(0, len(known) - 2)
    return logs[step] + (places - known[step]) * (np.diff(logs) / np.diff(known))[step]


def _optima(
    names: Names, runs: pd.DataFrame, winner: dict[Any, Any], generator: np.random.Generator
) -> dict[str, Optima]:
    """Draw the best values of the `SETTINGS` that a line tunes, with the rest as in `winner`."""
    line = LineSurface(runs)
    known = {name: places_of(line.axes[name]) for name in SETTINGS if name in line.numeric}
    places = {n: np.linspace(at[0] - MARGIN, at[-1] + MARGIN, PLACES) for n, at in known.items()}
    if not places:
        return {}
    points = line.mesh(line.config_of(winner), list(line.tokens), places)
    covariance = line.surface.covariance(points) + 1e-10 * np.eye(len(points.t))
    noise = np.linalg.cholesky(covariance) @ generator.standard_normal((len(points.t), DRAWS))
    drawn = line.surface.mean(points)[:, None] + noise
    drawn = drawn.reshape(len(line.tokens), *[PLACES] * len(places), DRAWS)
    found, tokens = {}, np.array(list(line.tokens.values()), float)
    for axis, name in enumerate(places, 1):
        others = tuple(other for other in range(1, len(places) + 1) if other != axis)
        best, is_outside = _vertices(drawn.min(axis=others).swapaxes(0, 1), places[name])
        inside = is_outside.mean(axis=1) <= MOST_OUTSIDE
        logs = _log_values(line, name, best[inside])
        found[name] = Optima(names, runs["params"].max(), tokens[inside], logs, tokens.max())
    return found


def _with_interval(name: str, draws: Array) -> dict[str, float]:
    quantiles = np.quantile(draws, [0.5, (1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
    return dict(zip((name, f"{name}_low", f"{name}_high"), quantiles, strict=True))


def _rows(setting: str, sizes: Sequence[Optima]) -> Iterator[dict[str, Any]]:
    """Fit one power law to lines that differ only in their model, and yield a row for each."""
    design = np.array([[1, math.log(t), math.log(s.params)] for s in sizes for t in s.tokens])
    design = design.reshape(-1, 3)
    has_sizes = len(set(design[:, 2])) > 1
    design = design[:, : 3 if has_sizes else 2]
    if len(design) < 2 or np.linalg.matrix_rank(design, tol=1e-2) < design.shape[1]:
        note = "too few horizons have it within reach of the values that were tried"
        yield from (size.names | {"setting": setting, "note": note} for size in sizes)
        return
    law = np.linalg.lstsq(design, np.vstack([size.logs for size in sizes]))[0]
    for size in sizes:
        tokens = TIMES_LONGER * size.longest
        at = np.log([math.e, tokens, size.params])[: len(law)]
        row = size.names | {"setting": setting, "predicted_tokens": round(tokens), "note": ""}
        row |= _with_interval("tokens_exponent", law[1])
        row |= _with_interval("predicted", np.exp(at @ law))
        yield row | _with_interval("params_exponent", law[2]) if has_sizes else row


def trends_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """Make the table `horizon_trends`, which only a sweep with `prune: model` fills."""
    generator = np.random.default_rng(0)
    # By setting, and by all of a line's names but its model's.
    families: dict[tuple[str, ...], list[Optima]] = {}
    for names, winners in by_line(best):
        line = matching(runs, names)
        if not is_modelled(line):
            continue
        family = tuple(name for part, name in names.items() if part != "model")
        last = winners.to_dict("records")[-1]
        for setting, optima in _optima(names, line, last, generator).items():
            families.setdefault((setting, *family), []).append(optima)
    rows = [row for (setting, *_), sizes in families.items() for row in _rows(setting, sizes)]
    return leading(rows, [*compared_columns(runs), *COLUMNS])
