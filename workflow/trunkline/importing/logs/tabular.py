"""Logs that are tables: wide or long, W&B's and TensorBoard's exports, and lists of runs.

`table_runs` tells three layouts apart. W&B's chart has a column for each run and metric. A list of
runs has one row for each run, with its settings and final values. Any other table holds curves,
with a row for each step (wide) or for each step and metric (long).
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.base.numerals import parse_number
from trunkline.importing.column_names import FLOPS, PATTERNS, columns_like, setting_in
from trunkline.importing.foreign import Foreign, first_row, plain_name
from trunkline.importing.logs import counters
from trunkline.importing.logs.runs import (
    Floats,
    Ints,
    Logged,
    LoggedRun,
    NotALogError,
    Points,
    Reading,
    Total,
    assemble,
    is_held_out,
    is_loss,
    whole_steps,
)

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
SWEEP_SETTINGS = ("method", "seed", "horizon", "params", "model", "optimizer")
# Only a list of runs has these columns.
OF_A_LIST = ("last_step", "pair_id")
ABSENT = ["", "null", "NULL", "None", "none", "-", "NA", "N/A", "n/a", "#N/A", "–", "—"]  # noqa: RUF001
SPLIT = re.compile(r"(?i)train(ing)?|val|valid|validation|eval|evaluation|test|dev")
SPLIT_COLUMNS, MOST_SPLITS = ("split", "phase", "mode", "set", "subset", "dataset"), 20
CHART_COLUMN = re.compile(r"(.+) - (.+?)(__MIN|__MAX)?")
EXPORT_NAME = re.compile(r"run[-_](.*)-tag-(.+)")


class Column(NamedTuple):
    """A metric's values, and the positions of the rows that have them."""

    rows: Ints
    values: Floats


def _filled_rows(table: Foreign, column: str) -> Ints:
    return np.flatnonzero(~table.cells[column].isin(ABSENT).to_numpy())


def _column(table: Foreign, name: str) -> Column | None:
    """Parse a column's numbers, or return None if it holds text."""
    rows = _filled_rows(table, name)
    first_cells = table.cells[name].iloc[rows[:5]]
    is_text = all(parse_number(cell, mark) is None for cell in first_cells for mark in ".,")
    if not len(rows) or (is_text and not is_loss(name)):
        return None
    try:
        return Column(rows, np.asarray(table.numbers(name), np.float64)[rows])
    except InputError as error:
        if is_loss(name) or counters.STEP_WORDS.fullmatch(plain_name(name)):
            raise
        warn(f"{error}, so this column is left out")
        return None


def _wide_metrics(table: Foreign, *used: str | None) -> dict[str, Column]:
    """Read the metrics of a table that has a column for each."""
    found = {}
    for name in table.cells.columns:
        if name in used or plain_name(name) in NO_METRICS:
            continue
        column = _column(table, name)
        if column:
            found[name] = column
    return found


def _long_metrics(table: Foreign, metric: str, value: str) -> dict[str, Column]:
    """Read the metrics of a table with their names in one column and values in another."""
    rows = _filled_rows(table, value)
    values = np.asarray(table.numbers(value), np.float64)
    codes, names = _groups(table.cells[metric], table.origin)
    return {
        names[code].removeprefix("'"): Column(rows[part], values[rows[part]])
        for code, part in _split(rows, codes)
    }


def _groups(labels: "pd.Series[str]", origin: str) -> tuple[Ints, list[str]]:
    """Give each row a code for its label, and list the label of each code."""
    codes, names = pd.factorize(labels)
    if len(names) > MOST_RUNS:
        raise InputError(f"{origin}: it has {len(names):,} runs, and the limit is {MOST_RUNS:,}")
    return codes, list(names)


def _split(rows: Ints, codes: Ints) -> Iterator[tuple[int, Ints]]:
    """Group these rows by their code, and yield each code with its positions in `rows`."""
    if not len(rows):
        return
    row_codes = codes[rows]
    order = np.argsort(row_codes, kind="stable")
    for part in np.split(order, np.flatnonzero(np.diff(row_codes[order])) + 1):
        yield int(row_codes[part[0]]), part


def _telling_columns(table: Foreign) -> list[str]:
    """Find the columns that tell runs apart: a method, a size or a seed that varies."""
    named = [*table.like(SWEEP_SETTINGS), *columns_like(table, PATTERNS["params"])]
    cells = table.cells
    return [c for c in dict.fromkeys(named) if cells[c].nunique() > 1 and (cells[c] != "").all()]


def _run_labels(table: Foreign, column: str | None, name: str) -> "pd.Series[str]":
    """Name each row's run. Two runs of one name are told apart by their ids."""
    if column is None:
        labels = pd.Series(name, table.cells.index, "str")
        for setting in _telling_columns(table):
            labels += f" {setting}=" + table.cells[setting]
        return labels
    labels = table.cells[column]
    row = first_row(labels == "")
    if row is not None:
        raise InputError(f'{table.place(row)}: "{column}" is empty')
    for other in table.like(["run_id"]):
        if other == column:
            continue
        ids = table.cells[other]
        shared = ids.groupby(labels).transform("nunique") > 1
        if shared.any():
            labels = labels.mask(shared, labels + " (" + ids.str[:8] + ")")
    return labels


def _steps(table: Foreign, columns: list[str], codes: Ints) -> Ints:
    """Find each row's step in the best column that its run has. A gap gets the step before."""
    steps = pd.Series(np.nan, table.cells.index)
    for column in columns:
        if not steps.hasnans:
            break
        given = table.numbers(column)
        if given.hasnans:
            given = given.groupby(codes).ffill().groupby(codes).bfill()
        steps = steps.fillna(given)
    row = first_row(steps % 1 != 0)
    if row is not None:
        cell = table.cells[columns[0]].loc[row]
        raise InputError(f'{table.place(row)}: "{columns[0]}" must be a whole number, not "{cell}"')
    return whole_steps(steps.to_numpy(np.float64), table.origin)


def _exported_names(file_name: str) -> tuple[str, str]:
    """Read the run and the tag of TensorBoard's export, which only its file's name has."""
    parts = EXPORT_NAME.fullmatch(file_name)
    if not parts:
        return file_name, file_name
    run, tag = parts.groups()
    return run if run.strip(".") else file_name, tag


def _metric_column(table: Foreign) -> str | None:
    """Find the column of the metrics' names, if the table has a row for each point."""
    if not table.find(None, "", ["(metric_)?value"]):
        return None
    named = (column for column in columns_like(table, ("(.+_)?name|event|type|split",)))
    with_losses = (c for c in named if any(map(is_loss, table.cells[c].head(10_000).unique())))
    return table.find(None, "", ["metric(_name)?|tag|key"]) or next(with_losses, None)


def _split_column(table: Foreign, found: dict[str, Column]) -> "pd.Series[str] | None":
    """Find a column that tells training from validation, by its values and its name."""
    for name in table.cells.columns.difference(list(found)):
        cells, is_named = table.cells[name], plain_name(name) in SPLIT_COLUMNS
        if (is_named or SPLIT.fullmatch(cells.iloc[0])) and 1 < cells.nunique() <= MOST_SPLITS:
            known = [SPLIT.fullmatch(value) or is_held_out(value) for value in cells.unique()]
            if (any if is_named else all)(known):
                return cells
    return None


def _by_split(table: Foreign, found: dict[str, Column]) -> dict[str, Column]:
    """Name each metric after its rows' split, other than that of training."""
    cells, parted = _split_column(table, found), {}
    if cells is None:
        return found
    for split, (key, (rows, values)) in itertools.product(cells.unique(), found.items()):
        is_own = cells.to_numpy()[rows] == split
        is_plain = split.lower() in ("", "train", "training") or is_held_out(key)
        if is_own.any():
            label = key if is_plain and key not in parted else f"{split}_{key}"
            parted[label] = Column(rows[is_own], values[is_own])
    return parted


def _unnamed_step(
    table: Foreign, columns: dict[str, Column], found: dict[str, Column], codes: Ints
) -> str:
    """Find a column that is the step under a name that we do not know, by the first run's loss."""
    losses = (column.rows for name, column in found.items() if is_loss(name))
    rows = max(losses, key=len, default=codes[:0])
    rows = rows[codes[rows] == codes[rows[:1]]]
    whole = {name: own for name, own in columns.items() if len(own.rows) == len(codes)}
    return counters.step_among({n: own.values[rows] for n, own in whole.items()}, (), table.origin)


def _through_epochs(table: Foreign, steps: Ints, found: dict[str, Column], codes: Ints) -> Ints:
    """Count the steps on from one epoch to the next, where they start again with each."""
    named = (own for name, own in found.items() if counters.EPOCH.fullmatch(plain_name(name)))
    epochs = next((own.values for own in named if len(own.rows) == len(steps)), None)
    if epochs is None or not (np.diff(steps) < 0).any():
        return steps
    steps = steps.copy()
    for _, rows in _split(np.arange(len(steps)), codes):
        own = epochs[rows]
        length = counters.steps_per_epoch(steps[rows].astype(float), own, np.nan, table.origin)
        steps[rows] += (length * (own - min(1, own.min()))).astype(np.int64) if length else 0
    return steps


def _curves(table: Foreign, name: str, step_columns: list[str], how: Reading) -> list[LoggedRun]:
    """Read the runs of a table that has a row for each step, or for each point."""
    metric, value = _metric_column(table), table.find(None, "", ["(metric_)?value"])
    run = table.find(None, "", [name for name in RUNS if not metric or name != plain_name(metric)])
    if metric and value:
        found = _long_metrics(table, metric, value)
    else:
        found = _wide_metrics(table, run, *step_columns, *table.like(["run_id", "attempt"]))
    if value and not metric and len(found) == 1:
        name, tag = _exported_names(name)
        if value in found:
            found = {tag: found[value]}
    codes, names = _groups(_run_labels(table, run, name), table.origin)
    if not (step_columns or how.step):
        own = _wide_metrics(table, metric, value, run) if metric and value else found
        unnamed = _unnamed_step(table, own, _by_split(table, found), codes)
        step_columns = [unnamed] if unnamed else []
        found = {key: column for key, column in found.items() if key not in step_columns}
    if step_columns:
        steps = _through_epochs(table, _steps(table, step_columns, codes), found, codes)
    else:
        steps = np.asarray(pd.Series(codes).groupby(codes).cumcount(), np.int64) + 1
    found = _by_split(table, found)
    logged: list[dict[str, Logged]] = [{} for _ in names]
    for key, (rows, values) in found.items():
        for code, part in _split(rows, codes):
            logged[code][key] = Logged(rows[part], steps[rows[part]], values[part])
    if metric and value:
        # Our own export guards a name against spreadsheets.
        names = [label.removeprefix("'") for label in names]
    runs = [
        assemble(label, metrics, sortable=True, numbered=bool(step_columns))
        for label, metrics in zip(names, logged, strict=True)
    ]
    for column in table.like(["total_steps"]):
        for code, most in enumerate(table.numbers(column).groupby(codes).max()):
            runs[code].planned_steps = int(most) if 0 < most < 2**53 else None
    runs[codes[-1]].preview = table.preview
    return runs


def _chart(table: Foreign, columns: dict[str, re.Match[str]], axis: str) -> list[LoggedRun]:
    """Read the runs of W&B's chart: one column is the x axis, and others `RUN - METRIC`."""
    for name in table.cells.columns.difference([*columns, axis]):
        warn(f'{table.origin}: left out the column "{name}", which names no run')
    numbered = bool(re.search("step|iter", plain_name(axis)))
    rows = np.arange(len(table.cells))
    steps = _steps(table, [axis], np.zeros_like(rows)) if numbered else rows + 1
    logged: dict[str, dict[str, Logged]] = {}
    for name, parts in columns.items():
        run, metric, bound = parts.groups()
        if bound or metric == "_step":
            continue
        column = _column(table, name)
        if column:
            points = Logged(column.rows, steps[column.rows], column.values)
            logged.setdefault(run, {})[metric] = points
    along = None if numbered else _column(table, axis)
    for metrics in logged.values():
        if along is None:
            break
        # An axis such as tokens is a metric of each run, at the rows where that run has a point.
        own = np.isin(along.rows, np.concatenate([each.places for each in metrics.values()]))
        metrics.setdefault(axis, Logged(along.rows[own], steps[along.rows[own]], along.values[own]))
    return [
        assemble(run, metrics, sortable=True, numbered=numbered) for run, metrics in logged.items()
    ]


def _add_token_totals(table: Foreign, runs: list[LoggedRun]) -> None:
    """Set the tokens that a chained run says it added beside its start and its end."""
    names = ("incremental_tokens", "tokens", "start_tokens")
    columns = [column for name in names for column in table.like([name])]
    if len(columns) != len(names):
        return
    source = f"{columns[1]} less {columns[2]}"
    for run in runs:
        if set(columns) <= set(run.metrics):
            added, end, start = (float(run.metrics[column].values[0]) for column in columns)
            run.totals.append(Total(columns[0], added, source, end - start))


def _setting_columns(table: Foreign) -> list[str]:
    budgets = columns_like(table, (*PATTERNS["params"], *PATTERNS["tokens"], *FLOPS))
    named = [*filter(setting_in, table.cells.columns), *table.like(SWEEP_SETTINGS), *budgets]
    return list(dict.fromkeys(named))


def _is_a_list(table: Foreign, steps: list[str]) -> bool:
    """Say whether a table has a row for each run, and not for each step."""
    cells, label = table.cells, table.find(None, "", RUNS)
    if _metric_column(table):
        return False
    names_each_row = label is not None and cells[label].is_unique
    if steps:
        telling = _telling_columns(table)
        sets_each_row = telling and not cells.duplicated(_setting_columns(table)).any()
        has_no_curve = sets_each_row and (len(cells) < 3 or cells[steps[0]].nunique() < 3)
        return bool(has_no_curve) or (
            names_each_row and len(cells) > 1 and bool(_setting_columns(table))
        )
    if names_each_row or table.like([*SWEEP_SETTINGS, *OF_A_LIST]):
        return True
    if label is not None:
        return False
    # Along a curve the size stays, and only the rate goes both up and down.
    others = [
        c for c in _setting_columns(table) if setting_in(c) != "lr" and cells[c].nunique() > 1
    ]
    sizes = columns_like(table, PATTERNS["params"])
    return any(c in sizes or not _rises(table, c) for c in others)


def _rises(table: Foreign, column: str) -> bool:
    values = table.labels(column)
    is_a_count = not setting_in(column)
    return bool(values.is_monotonic_increasing and (values.is_unique or not is_a_count))


def _listed(table: Foreign, name: str) -> list[LoggedRun]:
    """Read the runs of a table that has a row for each.

    Its columns keep their names, as a final `loss` can be of any kind.
    """
    label = table.find(None, "", ROW_NAMES)
    last = table.find(None, "", ["last_step", "steps", "(global_)?step"])
    index = table.cells.index
    places = pd.Series([f"{name}, {table.unit} {row}" for row in index], index)
    labels = places if label is None else table.cells[label].mask(table.cells[label] == "", places)
    _groups(places, table.origin)
    if last:
        steps = whole_steps(table.numbers(last).fillna(0).to_numpy(np.float64), table.origin)
    else:
        steps = np.zeros(len(labels), np.int64)
    settings = table.cells[_setting_columns(table)]
    runs = [
        LoggedRun(run, {}, settings=dict(cells))  # type: ignore[arg-type]
        for run, cells in zip(labels, settings.to_dict("records"), strict=True)
    ]
    first_attempt = np.ones(1, np.int64)
    for key, (rows, values) in _wide_metrics(table, label).items():
        for at, row in enumerate(rows.tolist()):
            step, value = steps[row : row + 1], values[at : at + 1]
            runs[row].metrics[key] = Points(first_attempt, step, value)
    tokens = next(iter(columns_like(table, PATTERNS["tokens"])), None)
    for run in (run for run in runs if tokens in run.metrics):
        run.metrics.setdefault("tokens", run.metrics[str(tokens)])
    _add_token_totals(table, runs)
    return runs


def table_runs(table: Foreign, name: str, how: Reading) -> list[LoggedRun]:
    """Read the runs in a table of any shape. `name` is for a run that it does not name."""
    columns = [column for column in table.cells.columns if not how.ignores(column)]
    table = replace(table, cells=table.cells[columns]) if how.ignore else table
    matches = {column: CHART_COLUMN.fullmatch(column) for column in columns}
    charted = {column: parts for column, parts in matches.items() if parts}
    others = [column for column in columns if column not in charted]
    steps = [c for pattern in STEPS for c in columns if re.fullmatch(pattern, plain_name(c))]
    if how.step:
        steps = [] if how.step == counters.COUNTED else [table.named(how.step, "--step")]
    has_bounds = any(parts[3] for parts in charted.values())
    if charted and others and (len(others) == 1 or has_bounds):
        axis = next(column for column in [*steps, *others] if column in others)
        return _chart(table, charted, axis)
    if not (steps or any(map(is_loss, columns)) or table.like(OF_A_LIST)):
        raise NotALogError(
            f"{table.origin}: this is no log that Trunkline knows, and as a table it has no column "
            'such as "step" or "loss"'
        )
    if how.step:
        return _curves(table, name, steps, how)
    if _is_a_list(table, steps):
        return _listed(table, name)
    return _curves(table, name, steps or table.like(["steps"]), how)
