"""Logs that are tables: wide or long, W&B's and TensorBoard's exports, and lists of runs."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.base.numerals import parse_number
from trunkline.tables.foreign import Foreign, plain_name
from trunkline.tables.logs.runs import (
    Logged,
    LoggedRun,
    NotALogError,
    Points,
    assemble,
    is_loss,
    whole_steps,
)
from trunkline.tables.recorded import TUNED_NAMES

MOST_RUNS = 100_000
# Trackio's own `step` counts calls, so the trainer's comes first.
STEPS = (
    r"((train|trainer)_)?global_step",
    "current_steps",
    "(train_)?step",
    r"iter(ation)?(_num)?",
)
RUNS = ("run_name", "run", "name", "run_id")
ROW_NAMES = (*RUNS, "id", "identity", "pair_id")
NO_METRICS = {"id", "timestamp", "wall_time", "index", "index_level_0", "total_steps", "job_id"}
OF_A_SWEEP = ("method", "seed", "horizon", "params", "model", "optimizer", "last_step", "pair_id")
ABSENT = ["", "null", "NULL", "None", "none", "-", "NA", "N/A", "n/a", "#N/A", "–", "—"]  # noqa: RUF001
CHART_COLUMN = re.compile(r"(.+) - (.+?)(__MIN|__MAX)?")
EXPORT_NAME = re.compile(r"run[-_](.*)-tag-(.+)")


def _column(table: Foreign, name: str) -> tuple[Any, Any] | None:
    """The rows that have a value, and those values. Nothing, for a column of text."""
    cells = table.cells[name]
    rows = np.flatnonzero(~cells.isin(ABSENT).to_numpy())
    first = (parse_number(cell, mark) for cell in cells.iloc[rows[:5]] for mark in ".,")
    if not len(rows) or (set(first) == {None} and not is_loss(name)):
        return None
    try:
        return rows, table.numbers(name).to_numpy()[rows]
    except InputError as error:
        if is_loss(name):
            raise
        warn(f"{error}, so this column is left out")
        return None


def _metrics(table: Foreign, *used: str | None) -> dict[str, tuple[Any, Any]]:
    names = (n for n in table.cells.columns if n not in used and plain_name(n) not in NO_METRICS)
    return {name: found for name in names if (found := _column(table, name))}


def _groups(labels: "pd.Series[str]", origin: str) -> tuple[Any, list[str]]:
    codes, names = pd.factorize(labels)
    if len(names) > MOST_RUNS:
        raise InputError(f"{origin}: it has {len(names):,} runs, and the limit is {MOST_RUNS:,}")
    return codes, list(names)


def _run_labels(table: Foreign, column: str | None, name: str) -> "pd.Series[str]":
    if column is None:
        return pd.Series(name, table.cells.index, "str")
    labels = table.cells[column]
    for row in labels.index[labels == ""][:1]:
        raise InputError(f'{table.place(row)}: "{column}" is empty')
    # Two runs can have one name.
    for ids in (table.cells[other] for other in table.like(["run_id"]) if other != column):
        shared = ids.groupby(labels).transform("nunique") > 1
        labels = labels.mask(shared, labels + " (" + ids.str[:8] + ")") if shared.any() else labels
    return labels


def _steps(table: Foreign, columns: list[str], codes: Any) -> Any:
    """Each run's best kind of step. A row that lacks it has that of the row before."""
    steps = pd.Series(np.nan, table.cells.index)
    for column in columns:
        if steps.hasnans:
            own = table.numbers(column)
            own = own.groupby(codes).ffill().groupby(codes).bfill() if own.hasnans else own
            steps = steps.fillna(own)
    for row in steps.index[~(steps % 1 == 0)][:1]:
        cell = table.cells[columns[0]].loc[row]
        raise InputError(f'{table.place(row)}: "{columns[0]}" must be a whole number, not "{cell}"')
    return whole_steps(steps.to_numpy(np.float64), table.origin)


def _split(rows: Any, codes: Any) -> Iterator[tuple[int, Any]]:
    """For each code among these rows, its places among them."""
    order = np.argsort(own := codes[rows], kind="stable")
    for part in np.split(order, np.flatnonzero(np.diff(own[order])) + 1):
        yield from [(int(own[part[0]]), part)] if len(part) else []


def _long(table: Foreign, metric: str, value: str) -> dict[str, tuple[Any, Any]]:
    rows = np.flatnonzero(~table.cells[value].isin(ABSENT).to_numpy())
    values, (codes, names) = (
        table.numbers(value).to_numpy(),
        _groups(table.cells[metric], table.origin),
    )
    parts = _split(rows, codes)
    return {names[code].removeprefix("'"): (rows[part], values[rows[part]]) for code, part in parts}


def _curves(table: Foreign, name: str, step_columns: list[str]) -> list[LoggedRun]:
    run = table.find(None, "", RUNS)
    metric, value = (table.find(None, "", [p]) for p in ("metric|tag|key", "value"))
    if metric and value:
        found = _long(table, metric, value)
    else:
        found = _metrics(table, run, *step_columns, *table.like(["run_id", "attempt"]))
    if value and not metric and len(found) == 1:
        # TensorBoard's export has its run and its tag only in the file's name.
        parts = EXPORT_NAME.fullmatch(name)
        found = {parts[2] if parts else name: found[value]} if value in found else found
        name = parts[1] if parts and parts[1].strip(".") else name
    codes, names = _groups(_run_labels(table, run, name), table.origin)
    steps = (
        _steps(table, step_columns, codes)
        if step_columns
        else pd.Series(codes).groupby(codes).cumcount().to_numpy() + 1
    )
    logged: list[dict[str, Logged]] = [{} for _ in names]
    for key, (rows, values) in found.items():
        for code, part in _split(rows, codes):
            logged[code][key] = Logged(rows[part], steps[rows[part]], values[part])
    # Our own export guards a name against spreadsheets.
    names = [own.removeprefix("'") for own in names] if metric and value else names
    runs = [
        assemble(*run, sortable=True, numbered=bool(step_columns))
        for run in zip(names, logged, strict=True)
    ]
    for column in table.like(["total_steps"]):
        for code, most in enumerate(table.numbers(column).groupby(codes).max()):
            runs[code].planned_steps = int(most) if 0 < most < 2**53 else None
    runs[codes[-1]].preview = table.preview
    return runs


def _chart(table: Foreign, columns: dict[str, re.Match[str]], axis: str) -> list[LoggedRun]:
    """W&B's: one column is the x axis, and every other a run's metric, or its twin."""
    for column in table.cells.columns.difference([*columns, axis]):
        warn(f'{table.origin}: left out the column "{column}", which names no run')
    numbered = bool(re.search("step|iter", plain_name(axis)))
    rows = np.arange(len(table.cells))
    steps = _steps(table, [axis], rows * 0) if numbered else rows + 1
    logged: dict[str, dict[str, Logged]] = {}
    for column, parts in columns.items():
        if not parts[3] and parts[2] != "_step" and (found := _column(table, column)):
            logged.setdefault(parts[1], {})[parts[2]] = Logged(found[0], steps[found[0]], found[1])
    return [assemble(name, own, True, numbered=numbered) for name, own in logged.items()]


def _listed(table: Foreign, name: str) -> list[LoggedRun]:
    """A row for each run. Its columns keep their names, as a final `loss` can be of any kind."""
    label, last = table.find(None, "", ROW_NAMES), table.find(None, "", ["last_step", "steps"])
    places = pd.Series(
        [f"{name}, {table.unit} {row}" for row in table.cells.index], table.cells.index
    )
    labels = places if label is None else table.cells[label].mask(table.cells[label] == "", places)
    _groups(places, table.origin)
    steps = (
        whole_steps(table.numbers(last).fillna(0).to_numpy(np.float64), table.origin)
        if last
        else np.zeros(len(labels), np.int64)
    )
    settings = table.cells[table.like([*TUNED_NAMES, *OF_A_SWEEP[:-2], "tokens"])].to_dict(
        "records"
    )
    runs = [LoggedRun(own, {}, settings=dict(s)) for own, s in zip(labels, settings, strict=True)]  # type: ignore[arg-type]
    first, found = np.ones(1, np.int64), _metrics(table, label)
    for key, (rows, values) in found.items():
        for at, row in enumerate(rows.tolist()):
            runs[row].metrics[key] = Points(first, steps[row : row + 1], values[at : at + 1])
    parts = [
        c for own in ("incremental_tokens", "tokens", "start_tokens") for c in table.like([own])
    ]
    for run in runs if len(parts) == 3 else ():
        if set(parts) <= set(run.metrics):
            added, end, start = (float(run.metrics[part].values[0]) for part in parts)
            run.totals.append((parts[0], added, f"{parts[1]} less {parts[2]}", end - start))
    return runs


def table_runs(table: Foreign, name: str) -> list[LoggedRun]:
    columns = list(table.cells.columns)
    charted = {c: parts for c in columns if (parts := CHART_COLUMN.fullmatch(c))}
    steps = [c for pattern in STEPS for c in columns if re.fullmatch(pattern, plain_name(c))]
    others = [c for c in columns if c not in charted]
    if charted and others and (len(others) == 1 or any(parts[3] for parts in charted.values())):
        return _chart(table, charted, next(c for c in [*steps, *others] if c in others))
    if not (steps or any(map(is_loss, columns)) or table.like(["last_step", "pair_id"])):
        raise NotALogError(
            f"{table.origin}: this is no log that Trunkline knows, and as a table it has no column "
            'such as "step" or "loss"'
        )
    label = table.find(None, "", ROW_NAMES[:-3])
    listed = table.like(OF_A_SWEEP) or (label and table.cells[label].is_unique)
    if listed and not steps:
        return _listed(table, name)
    return _curves(table, name, steps or table.like(["steps"]))
