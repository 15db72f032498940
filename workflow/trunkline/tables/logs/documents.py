"""Logs that are one JSON value: `trainer_state.json`, `train_stats.json`, TensorBoard's triples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number
from trunkline.tables.foreign import from_records
from trunkline.tables.logs.runs import LoggedRun, assemble, counted
from trunkline.tables.logs.tabular import table_runs


def _number(value: Any) -> float:
    number = parse_number(value) if isinstance(value, str) else None
    return math.nan if number is None else number


def _count(value: Any) -> int | None:
    return int(number) if 0 < (number := _number(value)) < 2**53 else None


def _drained(entries: list[Any]) -> Iterator[Any]:
    """Each is let go once it is read, so that a long log is not in memory twice."""
    entries.reverse()
    while entries:
        yield entries.pop()


def _trainer_state(state: dict[str, Any], name: str, origin: str) -> list[LoggedRun]:
    if not (isinstance(history := state["log_history"], list) and history):
        raise InputError(f'{origin}: "log_history" has no entries')
    runs = table_runs(from_records(_drained(history), origin), name)
    for run in runs:
        run.planned_steps, run.checkpoint = _count(state.get("max_steps")), True
        if (done := _count(state.get("global_step"))) and done < run.last_step:
            run.totals.append(("global_step", done, "its last entry", run.last_step))
        if done and done == run.planned_steps:
            # It is over, whichever step was the last to be logged.
            run.planned_steps = None
        mean, curve = run.metrics.get("run_mean"), run.metrics.get("train_loss")
        if mean and curve and done == curve.steps[-1] and curve.attempts[-1] == 1:
            # Each entry is the mean since the one before, and may be rounded to four places.
            logged = float(curve.values @ np.diff(curve.steps, prepend=0) / curve.steps[-1])
            if abs(logged - mean.values[-1]) > 1e-3:
                run.totals.append(
                    ("train_loss", mean.values[-1], "the logged losses' mean", logged)
                )
    return runs


def _train_stats(stats: dict[str, Any], name: str, origin: str) -> list[LoggedRun]:
    curve = stats["loss_curve"]
    if not (isinstance(curve, list) and curve):
        raise InputError(f'{origin}: "loss_curve" must be a list of losses')
    for at, value in enumerate(curve):
        if value is not None and not (isinstance(value, str) and parse_number(value) is not None):
            raise InputError(f"{origin}: loss_curve[{at}] is no number")
    losses, steps = list(map(_number, curve)), _count(stats.get("steps"))
    run = assemble(name, {"train_loss": counted(losses)}, numbered=steps == len(losses))
    tokens, seconds, speed = (
        _number(stats.get(key)) for key in ("n_tokens", "train_seconds", "tokens_per_second")
    )
    run.totals.append(("n_tokens", tokens, "train_seconds x tokens_per_second", seconds * speed))
    for key, at in (("loss_first", 0), ("loss_last", -1)):
        if isinstance(given := stats.get(key), list) and given:
            run.totals.append((key, _number(given[at]), "loss_curve", losses[at]))
    if steps and steps < len(losses):
        run.totals.append(("steps", steps, "the number of losses", len(losses)))
    return [run]


def document_runs(value: Any, name: str, origin: str) -> list[LoggedRun] | None:
    """Nothing, for a value that is best read as a table."""
    if isinstance(value, dict) and "log_history" in value:
        return _trainer_state(value, name, origin)
    if isinstance(value, dict) and "loss_curve" in value:
        return _train_stats(value, name, origin)
    if (
        isinstance(value, list)
        and value
        and all(isinstance(v, list) and len(v) == 3 for v in value)
    ):
        triples = ({"step": step, "value": "nan" if own is None else own} for _, step, own in value)
        return table_runs(from_records(triples, origin), name)
    return None
