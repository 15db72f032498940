"""The columns of a sweep's tables, and ways to pick lines and configurations by them.

A table of runs has columns that name a run's line (the compared ones), and columns that give its
configuration (the tuned ones). Which of them it has depends on the study, so the analyses and the
figures ask here, and also for what the runs are ranked by.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trunkline.spec.functions import OPTION
from trunkline.spec.settings import SETTING_COLUMNS
from trunkline.sweep.lines import ENTRIES
from trunkline.sweep.measure import DATA_PARTS, Measure

COLUMNS = [
    *("identity", "method", "horizon", "lr", "beta1", "beta2", "seed"),
    *("tokens", "start_tokens", "status", "loss"),
]


COMPARED = tuple(ENTRIES)
# Before a corpus's name, in the column of the passes over it.
PASSES = "passes_"
# A token costs more FLOPs than this, and a model has more parameters.
UNITS_APART = 10


Names = dict[str, str]


def compared_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in COMPARED if name in table]


def ranked(runs: pd.DataFrame) -> pd.DataFrame:
    """Set the runs' `loss` to what they are ranked by, which under `choose_by` follows `score`."""
    measure = measure_in(runs)
    return runs.assign(loss=measure.as_loss(runs["score"])) if measure else runs


def by_active_size(table: pd.DataFrame) -> pd.DataFrame:
    """Set `params` to the active ones, since a token's FLOPs go by those."""
    active = table.get("active_params")
    return table if active is None else table.assign(params=active.fillna(table["params"]))


def is_modelled(runs: pd.DataFrame) -> bool:
    """Say whether these runs were chosen by `prune: model`."""
    return "prune" in runs and bool((runs["prune"] == "model").any())


def is_forecast(runs: pd.DataFrame) -> bool:
    """Say whether these runs have settings that were forecast, and so were not tuned."""
    return "forecast" in runs and bool(runs["forecast"].all())


def measure_in(table: pd.DataFrame) -> Measure | None:
    """Find what a table's runs or winners are ranked by, or None for the validation loss."""
    if "measure" not in table or table.empty:
        return None
    evaluation, _, metric = table["measure"].iloc[0].rpartition(": ")
    is_higher = "higher_is_better" in table and bool(table["higher_is_better"].iloc[0])
    return Measure(evaluation, metric, "unit" in table and not table["unit"].iloc[0], is_higher)


def unit_in(table: pd.DataFrame) -> str:
    measure = measure_in(table)
    return measure.unit if measure else "nats"


def in_unit(label: str, unit: str) -> str:
    """Put a unit in brackets after a label. A measure of the user's own has none that we know."""
    return f"{label} ({unit})" if unit else label


def loss_words(table: pd.DataFrame) -> str:
    """Name what a table's runs or winners are ranked by."""
    measure = measure_in(table)
    return f"{measure.loss_title} on {measure.evaluation}" if measure else "validation loss"


def lacks_a_shared_measure(table: pd.DataFrame) -> bool:
    """Say whether some lines read different data or tokens, and have only their own losses."""
    parts = (part for part in (*DATA_PARTS, "validated_on") if part in table)
    return "measure" not in table and any(table[part].nunique() > 1 for part in parts)


def horizon_unit(horizon: float, tokens: float) -> str:
    """Infer a horizon's unit from the tokens that it stands for."""
    if horizon > UNITS_APART * tokens:
        return "FLOPs"
    return "tokens per parameter" if tokens > UNITS_APART * horizon else "tokens"


def horizon_words(horizon: float) -> str:
    """Format a horizon. One in tokens has all its digits, unless those are too many."""
    return f"{horizon:,.0f}" if 1e4 <= horizon < 1e10 else f"{horizon:g}"


def tuned_columns(table: pd.DataFrame) -> list[str]:
    options = sorted(name for name in table.columns if name.startswith(OPTION))
    return [name for name in SETTING_COLUMNS.values() if name in table] + options


def varied_columns(runs: pd.DataFrame) -> list[str]:
    """List the settings other than the lr that tell the runs of one line apart."""
    lines = runs.groupby(compared_columns(runs))
    return [name for name in tuned_columns(runs)[1:] if (lines[name].nunique() > 1).any()]


def settings_label(run: Mapping[Any, Any], names: Iterable[str]) -> str:
    """Write a run's values of these settings, without options that only other lines have."""
    given = (name for name in names if pd.notna(run[name]) and run[name] != "")
    return ", ".join(f"{name} {run[name]}" for name in given)


def by_line(table: pd.DataFrame) -> Iterator[tuple[Names, pd.DataFrame]]:
    """Yield each line's names and rows, in the study's order."""
    columns = compared_columns(table)
    for values, rows in table.groupby(columns, sort=False):
        yield dict(zip(columns, map(str, values), strict=True)), rows


def matching(table: pd.DataFrame, values: dict[str, Any]) -> pd.DataFrame:
    """Select the rows that have all of these values. An empty cell equals an empty value."""
    kept = np.ones(len(table), bool)
    for name, value in values.items():
        cells = table[name].to_numpy(object, na_value=np.nan)
        kept &= pd.isna(cells) if pd.isna(value) else cells == value
    return table[kept]


def line_label(names: Names) -> str:
    return ", ".join(filter(None, names.values()))


def leading(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """Make a table that starts with these columns, followed by any others that its rows have."""
    others = (name for row in rows for name in row)
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*columns, *others])))
