"""Anyone's table in the shape of our own table of runs, so that the same comparison serves it.

The table's groups become lines, its tuned columns become options, and the rows that have the
baseline's name are marked. It is refused if its lines share no measure, or if two rows are the same
run.
"""

import math

import pandas as pd

from trunkline.analysis.columns import COMPARED
from trunkline.base.errors import InputError
from trunkline.importing.foreign import plain_name
from trunkline.importing.recorded import Recorded
from trunkline.spec.functions import OPTION

MOST_LISTED = 20


def _names(recorded: Recorded) -> pd.DataFrame:
    """Name each row's line. Group columns that have none of our names together are its method."""
    cells = recorded.table.cells[recorded.groups]
    plain = {plain_name(column): column for column in recorded.groups}
    ours = {name: column for name, column in plain.items() if name in COMPARED[1:]}
    rest = cells.drop(columns=list(ours.values()))
    names = pd.DataFrame({part: cells[column] for part, column in ours.items()}, cells.index)
    names["method"] = rest.agg(", ".join, axis=1) if len(rest.columns) else recorded.runs["group"]
    if not len(rest.columns):
        # With no method of its own, the first name stands in for one.
        first = next(part for part in COMPARED if part in ours)
        names["method"] = names.pop(first)
    sizes = recorded.runs["params"]
    if "model" not in ours and (sizes.groupby(recorded.runs["group"]).nunique() > 1).any():
        names["model"] = sizes.map("{:g}".format)
    return names


def as_runs(recorded: Recorded, baseline: str) -> pd.DataFrame:
    """Reshape a recorded table into a table of runs, with the line `baseline` marked."""
    table, found = recorded.table, recorded.runs
    if not recorded.groups:
        raise InputError(f"{table.origin}: name the column of what is compared, with --group")
    if not recorded.shares_its_measure:
        raise InputError(
            f"{table.origin}: its lines read different data or tokens, so their losses cannot be "
            "compared. Name a column of bits per byte with --loss."
        )
    names = _names(recorded)
    is_baseline = (names == baseline).any(axis=1) | (found["group"] == baseline)
    if not is_baseline.any():
        known = ", ".join(found["group"].unique()[:MOST_LISTED])
        raise InputError(
            f'{table.origin}: --baseline: no line is named "{baseline}". It has: {known}.'
        )
    # A setting of theirs is an option to us.
    settings = {name: name.replace("tuned ", OPTION, 1) for name in recorded.tuned}
    runs = pd.concat([names, found.rename(columns=settings)], axis=1).assign(baseline=is_baseline)
    repeated = runs.index[runs.duplicated([*names, "horizon", *settings.values(), "seed"])]
    if len(repeated):
        raise InputError(
            f"{table.place(repeated[0])}: a second run with the same budget, settings and seed. "
            "Name the column that tells them apart, with --group, --tuned or --seed."
        )
    if recorded.used["loss"].casefold() not in ("loss", "val_loss"):
        # We do not know the unit of any other column.
        runs = runs.assign(measure=f"{recorded.used['loss']}: loss", unit="")
    runs["lr"] = table.positive(recorded.used["lr"]) if "lr" in runs else math.nan
    # One of our own tables says how it was searched and judged.
    ours = ["grid_configs", "margin", "most_seeds"] if table.like(["winner_seed"]) else []
    for column in table.like(["tokens_per_second", *ours]):
        runs[plain_name(column)] = table.numbers(column)
    for column in table.like(["timed_on", "flops", *(["prune"] if ours else [])]):
        runs[plain_name(column)] = table.cells[column]
    return runs
