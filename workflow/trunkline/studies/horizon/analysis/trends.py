"""How the best lr and batch size move with tokens and size, by the search's model of the loss.

Whole surfaces are drawn from that model. Each has a best value at each horizon, and so a power law.
An interval holds the middle 95% of those.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trunkline.stats.intervals import LEVEL
from trunkline.studies.horizon.analysis.surfaces import LineSurface, places_of
from trunkline.studies.horizon.columns import (
    Names,
    by_line,
    compared_columns,
    is_modelled,
    leading,
    matching,
)
from trunkline.studies.horizon.search.exact import Array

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
    """Along the first axis, the place of the lowest loss, and whether that is at an end."""
    lowest = losses.argmin(axis=0)
    inner = lowest.clip(1, len(places) - 2)
    below, here, above = (np.take_along_axis(losses, (inner + n)[None], 0)[0] for n in (-1, 0, 1))
    is_outside = inner != lowest
    shift = (below - above) / np.where(is_outside, np.inf, 2 * (below - 2 * here + above))
    return places[lowest] + shift * (places[1] - places[0]), is_outside


def _log_values(line: LineSurface, name: str, places: Array) -> Array:
    """The logs of the values at these places. Beyond the grid, its last spacing goes on."""
    known, logs = places_of(line.axes[name]), np.log(list(line.axes[name].places))
    step = (np.searchsorted(known, places) - 1).clip(0, len(known) - 2)
    return logs[step] + (places - known[step]) * (np.diff(logs) / np.diff(known))[step]


def _optima(
    names: Names, runs: pd.DataFrame, winner: dict[Any, Any], generator: np.random.Generator
) -> dict[str, Optima]:
    """Of each of `SETTINGS` that a line tunes. Other settings stay as this winner has them."""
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
    """One power law for lines that differ only in their model, and a row for each of them."""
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
    """The table `horizon_trends`, which only a sweep with `prune: model` fills."""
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
