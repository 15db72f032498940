"""Logs that are one JSON value: `trainer_state.json`, `train_stats.json`, TensorBoard's triples.

The first two also state figures for the whole run, such as its steps or its mean loss. Each is kept
as a `Total` beside what the rest of the file implies, so that the audit can compare them. Any
other object may have its curves as lists, such as one for training and one for validation.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number
from trunkline.importing.foreign import from_records, plain_name
from trunkline.importing.logs.counters import EPOCH, STEP_WORDS
from trunkline.importing.logs.runs import (
    LoggedRun,
    Reading,
    Total,
    assemble,
    counted,
    is_held_out,
    is_loss,
)
from trunkline.importing.logs.tabular import table_runs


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


def _trainer_state(state: dict[str, Any], name: str, origin: str, how: Reading) -> list[LoggedRun]:
    history = state["log_history"]
    if not (isinstance(history, list) and history):
        raise InputError(f'{origin}: "log_history" has no entries')
    planned, done = _count(state.get("max_steps")), _count(state.get("global_step"))
    runs = table_runs(from_records(_drained(history), origin), name, how)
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
    """Say whether this is TensorBoard's export: a list of [time, step, value]."""
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(item, list) and len(item) == 3 for item in value)


Rows = list[dict[str, Any]]


def _lists(value: dict[str, Any], path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the lists of an object and of the objects in it, each with its keys."""
    for key, item in value.items():
        name = re.sub(r"(?i)(?<=loss)es|_(history|list|log|curve)$", "", f"{path}_{key}").strip("_")
        if isinstance(item, list) and item:
            yield name, item
        elif isinstance(item, dict) and not path:
            yield from _lists(item, name)


def _counts_steps(name: str) -> bool:
    return bool(STEP_WORDS.fullmatch(plain_name(name)) or EPOCH.fullmatch(plain_name(name)))


def _as_tables(lists: dict[str, list[Any]]) -> dict[str, Rows]:
    """Make a table of each list of records or of [step, value], and of numbers of one length."""
    tables: dict[str, Rows] = {}
    columns: dict[tuple[int, bool], dict[str, list[Any]]] = {}
    has_own_steps = any(is_held_out(name) and _counts_steps(name) for name in lists)
    for name, items in lists.items():
        if all(isinstance(item, dict) for item in items):
            keys = dict.fromkeys(key for item in items for key in item)
            if is_held_out(name):
                part = "test" if "test" in name.lower() else "val"
                keys = {k: f"{part}_{k}" for k in keys if not (_counts_steps(k) or is_held_out(k))}
            if is_loss(name) and not any(map(is_loss, keys)):
                keys["value"] = name
            tables[name] = [{keys.get(k) or k: cell for k, cell in it.items()} for it in items]
        elif all(isinstance(item, list) and len(item) == 2 for item in items):
            tables[name] = [{"step": step, name: cell} for step, cell in items]
        elif not any(isinstance(item, list | dict) for item in items):
            columns.setdefault((len(items), has_own_steps and is_held_out(name)), {})[name] = items
    for own in columns.values():
        rows = [dict(zip(own, cells, strict=True)) for cells in zip(*own.values(), strict=True)]
        tables[next(filter(is_loss, own), "")] = rows
    return {name: rows for name, rows in tables.items() if any(map(is_loss, rows[0]))}


def _joined(value: dict[str, Any], name: str, origin: str, how: Reading) -> list[LoggedRun] | None:
    """Read an object's lists as the curves of one run, unless it only wraps a list of records."""
    lists = {key: items for key, items in _lists(value) if not how.ignores(key)}
    tables = _as_tables(lists)
    if not tables or (len(lists) == 1 and isinstance(next(iter(lists.values()))[0], dict)):
        return None
    parts = {key: table_runs(from_records(rows, origin), name, how) for key, rows in tables.items()}
    if len(parts) == 1:
        return next(iter(parts.values()))
    (first, (run, *others)), *rest = parts.items()
    for key, (part, *more) in rest:
        losses = set(filter(is_loss, part.metrics))
        is_aligned = run.numbered and part.numbered
        is_aligned |= not (run.numbered or part.numbered) and run.last_step == part.last_step
        if others or more or not is_aligned or losses & set(run.metrics):
            raise InputError(
                f'{origin}: "{first}" and "{key}" are not known to be curves over the same steps. '
                "Leave one out with --ignore."
            )
        run.metrics = run.metrics | part.metrics | run.metrics
    return [run]


def document_runs(value: Any, name: str, origin: str, how: Reading) -> list[LoggedRun] | None:
    """Read the runs in one JSON value, or return None if it is best read as a table."""
    if isinstance(value, dict) and "log_history" in value:
        return _trainer_state(value, name, origin, how)
    if isinstance(value, dict) and "loss_curve" in value:
        return _train_stats(value, name, origin)
    if _is_triples(value):
        rows = ({"step": step, "value": "nan" if cell is None else cell} for _, step, cell in value)
        return table_runs(from_records(rows, origin), name, how)
    return _joined(value, name, origin, how) if isinstance(value, dict) else None
