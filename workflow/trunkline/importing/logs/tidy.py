"""Logged runs as tables: every point, or few enough of them to draw.

`csv_parts` exports one row for each point. `drawn_curves` thins a long curve to the lowest and
highest point of each stretch, so that a figure stays small and still shows every spike.
"""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from trunkline.importing.logs.runs import Floats, LoggedRun, Points
from trunkline.tables.csvfile import text_cell

COLUMNS = ("run", "attempt", "step", "metric", "value")
# Rows are written so many at a time.
CHUNK = 100_000
# A curve is thinned to about so many stretches, and a figure has at most so many metrics.
DRAWN_POINTS, MOST_PANELS = 1000, 12


def _written(column: Any) -> list[str]:
    """Format numbers so that they read back exactly, as `repr` does, in a tenth of its time."""
    text = to_json(column.tolist(), inf_nan_mode="constants").decode()[1:-1]
    return text.replace("NaN", "nan").replace("Infinity", "inf").split(",")


def csv_parts(runs: Sequence[LoggedRun]) -> Iterator[str]:
    """Yield every point of these runs as CSV, in pieces."""
    yield ",".join(COLUMNS) + "\n"
    for run in runs:
        name = text_cell(run.name)
        for key, points in run.metrics.items():
            metric = text_cell(key)
            for at in range(0, len(points.steps), CHUNK):
                attempts, steps, values = (_written(column[at : at + CHUNK]) for column in points)
                rows = zip(repeat(name), attempts, steps, repeat(metric), values)
                yield "\n".join(map(",".join, rows)) + "\n"


def tokens_at(run: LoggedRun, points: Points, per_step: int | None = None) -> Floats | None:
    """Find the tokens trained at each point: by `per_step`, or the run's count if it rises."""
    # A row from a list of runs has settings, and is one point and no curve.
    if per_step and run.numbered and run.settings is None:
        return points.steps.astype(np.float64) * per_step
    counted = run.metrics.get("tokens")
    if counted is None:
        return None
    counted = counted.surviving()
    counted = counted.where(np.isfinite(counted.values))
    rises = len(counted.steps) > 1 and (np.diff(counted.values) > 0).all()
    if run.settings is None and not rises:
        return None
    return np.interp(points.steps, counted.steps, counted.values) if len(counted.steps) else None


def _thinned(points: Points, x: Floats, smooth: int) -> pd.DataFrame:
    """Smooth a curve, and keep each stretch's highest and lowest point. NaN counts as lowest."""
    values = np.where(np.abs(points.values) < 1e100, points.values, np.nan)
    table = pd.DataFrame({"attempt": points.attempts, "x": x, "value": values})
    if smooth > 1:
        means = table.groupby("attempt")["value"].rolling(smooth, min_periods=1, center=True).mean()
        table["value"] = np.where(np.isnan(values), np.nan, means.droplevel(0).sort_index())
    if len(table) <= 2 * DRAWN_POINTS:
        return table
    stretches = table["value"].fillna(-np.inf).groupby(table.index * DRAWN_POINTS // len(table))
    return table.loc[sorted({0, *stretches.idxmin(), *stretches.idxmax(), len(table) - 1})]


def drawn_curves(
    runs: Sequence[LoggedRun], metrics: Sequence[str] = (), by_tokens: bool = False, smooth: int = 1
) -> pd.DataFrame:
    """Tabulate few enough points of some metrics to draw: by default, each run's losses."""
    parts = []
    for run in runs:
        usual = [*filter(None, [run.loss_name]), *run.validation_names]
        for name in metrics or usual:
            if name not in run.metrics:
                continue
            points = run.metrics[name]
            x = tokens_at(run, points) if by_tokens else points.steps.astype(float)
            if x is not None:
                parts.append(_thinned(points, x, smooth).assign(run=run.name, metric=name))
    columns = ["run", "attempt", "metric", "x", "value"]
    curves = (
        pd.concat(parts, ignore_index=True)[columns] if parts else pd.DataFrame(columns=columns)
    )
    return curves[curves["metric"].isin(curves["metric"].unique()[:MOST_PANELS])]
