"""Logs that are one JSON value: `trainer_state.json`, `train_stats.json`, TensorBoard's triples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number
from trunkline.tables.foreign import from_records
from trunkline.tables.logs.runs import LoggedRun, Total, assemble, counted
from trunkline.tables.logs.tabular import table_runs


def _number(value: Any) -> float:
    number = parse_number(value) if isinstance(value, str) else None
    return math.nan if number is None else number


def _count(value: Any) -> int | None:
    number = _number(value)
    return int(number) if 0 < number < 2**53 else None


def _drained(entries: list[Any]) -> Iterator[Any]:
    """Take the entries out of their list in turn, so that a long log is not in memory twice."""
    entries.reverse()
    while entries:
        yield entries.pop()


def _add_mean_total(run: LoggedRun, done: int | None) -> None:
    """Set the closing mean beside the logged losses', where the two cover the same steps."""
    mean, curve = run.metrics.get("run_mean"), run.metrics.get("train_loss")
    if not (mean and curve and done == curve.steps[-1] and curve.attempts[-1] == 1):
        return
    # Each entry is the mean since the one before, and may be rounded to four places.
    logged = float(curve.values @ np.diff(curve.steps, prepend=0) / curve.steps[-1])
    if abs(logged - mean.values[-1]) > 1e-3:
        run.totals.append(Total("train_loss", mean.values[-1], "the logged losses' mean", logged))


def _trainer_state(state: dict[str, Any], name: str, origin: str) -> list[LoggedRun]:
    history = state["log_history"]
    if not (isinstance(history, list) and history):
        raise InputError(f'{origin}: "log_history" has no entries')
    planned, done = _count(state.get("max_steps")), _count(state.get("global_step"))
    runs = table_runs(from_records(_drained(history), origin), name)
    for run in runs:
        run.checkpoint = True
        # One that took all its steps is over, whichever was the last to be logged.
        run.planned_steps = None if done == planned else planned
        if done and done < run.last_step:
            run.totals.append(Total("global_step", done, "its last entry", run.last_step))
        _add_mean_total(run, done)
    return runs


def _train_stats(stats: dict[str, Any], name: str, origin: str) -> list[LoggedRun]:
    curve = stats["loss_curve"]
    if not (isinstance(curve, list) and curve):
        raise InputError(f'{origin}: "loss_curve" must be a list of losses')
    for at, value in enumerate(curve):
        if value is not None and not (isinstance(value, str) and parse_number(value) is not None):
            raise InputError(f"{origin}: loss_curve[{at}] is no number")
    losses = [_number(value) for value in curve]
    steps = _count(stats.get("steps"))
    run = assemble(name, {"train_loss": counted(losses)}, numbered=steps == len(losses))
    tokens = _number(stats.get("n_tokens"))
    implied = _number(stats.get("train_seconds")) * _number(stats.get("tokens_per_second"))
    run.totals.append(Total("n_tokens", tokens, "train_seconds x tokens_per_second", implied))
    for key, at in (("loss_first", 0), ("loss_last", -1)):
        given = stats.get(key)
        if isinstance(given, list) and given:
            run.totals.append(Total(key, _number(given[at]), "loss_curve", losses[at]))
    if steps and steps < len(losses):
        run.totals.append(Total("steps", steps, "the number of losses", len(losses)))
    return [run]


def _is_triples(value: Any) -> bool:
    """Whether this is TensorBoard's export: a list of [time, step, value]."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, list) and len(item) == 3 for item in value)


def document_runs(value: Any, name: str, origin: str) -> list[LoggedRun] | None:
    """The runs in one JSON value, or None if it is best read as a table."""
    if isinstance(value, dict) and "log_history" in value:
        return _trainer_state(value, name, origin)
    if isinstance(value, dict) and "loss_curve" in value:
        return _train_stats(value, name, origin)
    if _is_triples(value):
        rows = ({"step": step, "value": "nan" if cell is None else cell} for _, step, cell in value)
        return table_runs(from_records(rows, origin), name)
    return None
