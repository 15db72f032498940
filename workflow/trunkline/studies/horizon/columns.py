"""The columns of a sweep's tables, and ways to pick lines and configurations by them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from trunkline.spec.functions import OPTION
from trunkline.spec.settings import SETTING_COLUMNS
from trunkline.studies.horizon.lines import ENTRIES
from trunkline.studies.horizon.measure import DATA_PARTS, Measure

COLUMNS = [
    *("identity", "method", "horizon", "lr", "beta1", "beta2", "seed"),
    *("tokens", "start_tokens", "status", "loss"),
]


COMPARED = tuple(ENTRIES)
# Before a corpus's name, in the column of the passes over it.
PASSES = "passes_"
TOKEN_TOLERANCE = 0.05


Names = dict[str, str]


def compared_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in COMPARED if name in table]


def ranked(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs with what they are ranked by as their `loss`: under `choose_by`, their `score`."""
    return runs.assign(loss=runs["score"]) if "score" in runs else runs


def is_modelled(runs: pd.DataFrame) -> bool:
    """Whether these runs were chosen by `prune: model`."""
    return "prune" in runs and bool((runs["prune"] == "model").any())


def measure_in(table: pd.DataFrame) -> Measure | None:
    """What a table's runs or winners are ranked by, unless that is the validation loss."""
    if "measure" not in table or table.empty:
        return None
    evaluation, _, metric = table["measure"].iloc[0].rpartition(": ")
    return Measure(evaluation, metric)


def unit_in(table: pd.DataFrame) -> str:
    measure = measure_in(table)
    return measure.unit if measure else "nats"


def loss_words(table: pd.DataFrame) -> str:
    """What a table's runs or winners are ranked by, in words."""
    measure = measure_in(table)
    return f"loss on {measure.evaluation}" if measure else "validation loss"


def lacks_a_shared_measure(table: pd.DataFrame) -> bool:
    """Whether some lines read different data or tokens, and have only their own losses."""
    parts = (part for part in DATA_PARTS if part in table)
    return "measure" not in table and any(table[part].nunique() > 1 for part in parts)


def are_equal_budgets(a: float, b: float) -> bool:
    """Whether two counts of tokens are one budget, which batches of two sizes round differently."""
    return math.isclose(a, b, rel_tol=TOKEN_TOLERANCE)


def differing(a: Names, b: Names) -> list[str]:
    """The kinds of name in which two lines differ."""
    return [kind for kind in a if a[kind] != b[kind]]


def horizon_words(horizon: float) -> str:
    """A horizon as it is shown. One in tokens has all its digits, unless those are too many."""
    return f"{horizon:,.0f}" if 1e4 <= horizon < 1e10 else f"{horizon:g}"


def tuned_columns(table: pd.DataFrame) -> list[str]:
    options = sorted(name for name in table.columns if name.startswith(OPTION))
    return [name for name in SETTING_COLUMNS.values() if name in table] + options


def varied_columns(runs: pd.DataFrame) -> list[str]:
    """The settings other than the lr that tell the runs of one line apart."""
    lines = runs.groupby(compared_columns(runs))
    return [name for name in tuned_columns(runs)[1:] if (lines[name].nunique() > 1).any()]


def settings_label(run: Mapping[Any, Any], names: Iterable[str]) -> str:
    """A run's values of these settings in words, without options that only other lines have."""
    given = (name for name in names if pd.notna(run[name]) and run[name] != "")
    return ", ".join(f"{name} {run[name]}" for name in given)


def by_line(table: pd.DataFrame) -> Iterator[tuple[Names, pd.DataFrame]]:
    """Each line's names and rows, in the study's order."""
    columns = compared_columns(table)
    for values, rows in table.groupby(columns, sort=False):
        yield dict(zip(columns, map(str, values), strict=True)), rows


def matching(table: pd.DataFrame, values: dict[str, Any]) -> pd.DataFrame:
    """The rows that have all of these values. An empty cell equals an empty value."""
    cells, wanted = table[list(values)], pd.Series(values, dtype=object)
    return table[((cells == wanted) | (cells.isna() & wanted.isna())).all(axis=1)]


def line_label(names: Names) -> str:
    return ", ".join(names.values())


def leading(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """A table that starts with these columns, followed by any others that its rows have."""
    others = (name for row in rows for name in row)
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*columns, *others])))
