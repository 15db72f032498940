"""The outside runs that a study lists under `imported`, and their rows in a sweep's table.

Each entry's logs are read into runs. A run whose final loss and tokens are known becomes a row that
is marked as imported, so that no statistic mixes it with the study's own runs.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd

from trunkline.importing.foreign import plain_name
from trunkline.importing.logs.patterned import compiled
from trunkline.importing.logs.read import read_logs
from trunkline.importing.logs.runs import LoggedRun, Reading
from trunkline.importing.logs.tidy import tokens_at
from trunkline.tables.csvfile import MARK

# The settings that a list of runs gives as numbers.
NUMERIC = ("horizon", "lr", "beta1", "beta2", "seed", "params")
# A run's entry in the study, and the run.
Listed = tuple[dict[str, Any], LoggedRun]


class FinalLoss(TypedDict):
    """Where an outside run ended."""

    tokens: int
    loss: float | None
    status: str


def imported_runs(entries: Iterable[dict[str, Any]]) -> list[Listed]:
    """Read each entry's logs. A run has its entry's name, and its own too if there are several."""
    found = []
    for entry in entries:
        patterns = compiled(entry.get("patterns", []), f"imported.{entry['name']}.pattern")
        how = Reading(patterns, entry.get("step"), entry.get("ignore", []))
        runs = read_logs(map(Path, entry["paths"]), how)
        for run in runs:
            run.name = f"{entry['name']}: {run.name}" if len(runs) > 1 else entry["name"]
        found += [(entry, run) for run in runs]
    return found


def _result_name(run: LoggedRun) -> str | None:
    """Choose the metric that is a run's result: a validation loss, or a listed run's loss."""
    if "val_loss" in run.metrics:
        return "val_loss"
    if run.validation_names:
        return run.validation_names[0]
    return run.loss_name if run.settings is not None else None


def _final(run: LoggedRun, tokens_per_step: int | None) -> FinalLoss | None:
    """Find a run's last result, if it has one and its tokens are known."""
    name = _result_name(run)
    if not name:
        return None
    last = run.metrics[name].where(slice(-1, None))
    tokens = tokens_at(run, last, tokens_per_step)
    if tokens is None or not 1 <= tokens[0] < 2**62:
        return None
    loss = float(last.values[0])
    if 0 < loss < float("inf"):
        return FinalLoss(tokens=round(tokens[0]), loss=loss, status="completed")
    return FinalLoss(tokens=round(tokens[0]), loss=None, status="diverged")


def _line_name(entry_name: str, run: LoggedRun) -> str:
    settings = {plain_name(key): value for key, value in (run.settings or {}).items()}
    compared = [settings[key] for key in ("method", "model", "optimizer") if settings.get(key)]
    return ", ".join([entry_name, *compared]) + MARK


def _numeric_settings(run: LoggedRun) -> dict[str, float]:
    if not run.settings:
        return {}
    metrics = {plain_name(key): points for key, points in run.metrics.items()}
    return {name: float(points.values[0]) for name, points in metrics.items() if name in NUMERIC}


def sweep_rows(listed: Iterable[Listed]) -> Iterator[dict[str, Any]]:
    """Yield rows for a sweep's table. They have no identity, as no recipe of ours made them."""
    for entry, run in listed:
        final = _final(run, entry["tokens_per_step"])
        if final:
            method = _line_name(entry["name"], run)
            yield {"method": method, **_numeric_settings(run), **final, "imported": True}


def _whole_if_possible(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def with_imported(runs: pd.DataFrame, listed: Iterable[Listed]) -> pd.DataFrame:
    """Append the outside runs to a sweep's table.

    The cells become objects, so that a whole number of ours is still written as one.
    """
    rows = [
        {column: _whole_if_possible(value) for column, value in row.items()}
        for row in sweep_rows(listed)
    ]
    runs = runs.assign(imported=False)
    return pd.concat([runs.astype(object), pd.DataFrame(rows, dtype=object)]) if rows else runs
