"""A row for each run of a sweep, and one for each decision of its pruning."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from trunkline.spec.functions import OPTION
from trunkline.spec.recipes import PretrainRecipe
from trunkline.spec.settings import SETTING_COLUMNS
from trunkline.store.rates import STEPS_FOR_A_RATE
from trunkline.store.store import Named, Record
from trunkline.studies.horizon.published_recipe import is_published
from trunkline.tables.csvfile import whole_where_possible

COLUMNS = [
    *("identity", "method", "horizon", "lr", "beta1", "beta2", "seed"),
    *("tokens", "start_tokens", "status", "loss"),
]
COMPARED = ("method", "model", "optimizer")

Names = dict[str, str]


def compared_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in COMPARED if name in table]


def tuned_columns(table: pd.DataFrame) -> list[str]:
    options = sorted(name for name in table.columns if name.startswith(OPTION))
    return [name for name in SETTING_COLUMNS.values() if name in table] + options


def varied_columns(runs: pd.DataFrame) -> list[str]:
    """Beside the lr, the settings that tell the runs of one line apart."""
    lines = runs.groupby(compared_columns(runs))
    return [name for name in tuned_columns(runs)[1:] if (lines[name].nunique() > 1).any()]


def settings_label(run: Mapping[Any, Any], names: Iterable[str]) -> str:
    """Without the options that only other lines have."""
    given = (name for name in names if pd.notna(run[name]) and run[name] != "")
    return ", ".join(f"{name} {run[name]}" for name in given)


def by_line(table: pd.DataFrame) -> Iterator[tuple[Names, pd.DataFrame]]:
    """In the study's order."""
    columns = compared_columns(table)
    for values, rows in table.groupby(columns, sort=False):
        yield dict(zip(columns, map(str, values), strict=True)), rows


def matching(table: pd.DataFrame, values: dict[str, Any]) -> pd.DataFrame:
    return table[(table[list(values)] == pd.Series(values, dtype=object)).all(axis=1)]


def line_label(names: Names) -> str:
    return ", ".join(names.values())


def leading(rows: Sequence[dict[str, Any]], columns: Sequence[str]) -> pd.DataFrame:
    """A table that starts with these columns, followed by any others that its rows have."""
    others = (name for row in rows for name in row)
    return pd.DataFrame(rows, columns=list(dict.fromkeys([*columns, *others])))


def _named(names: dict[str, Any]) -> dict[str, Any]:
    settings = {SETTING_COLUMNS.get(name, name): value for name, value in names["settings"].items()}
    return {kind: names[kind] for kind in COMPARED if kind in names} | settings


def _row(record: Record, names: dict[str, Any]) -> dict[str, Any]:
    recipe, result = PretrainRecipe.model_validate(record.recipe), record.result
    trained = result["tokens"] - result["start_tokens"]
    timed = result["status"] == "completed" and trained >= STEPS_FOR_A_RATE * recipe.batch_tokens
    return {
        "identity": record.identity,
        "horizon": recipe.horizon,
        "seed": recipe.seed,
        **{key: result[key] for key in ("tokens", "start_tokens", "status", "loss", "passes")},
        **_named(names),
        "params": recipe.parameters,
        "fork_tokens": recipe.rates.fork * recipe.batch_tokens,
        "tokens_per_second": trained / result["train_seconds"] if timed else None,
        "winner_seed": names["winner_seed"],
        "published_recipe": is_published(record.recipe),
    }


def horizon_tables(
    runs: Iterable[Named], decisions: Sequence[dict[str, Any]] = ()
) -> dict[str, pd.DataFrame]:
    table = leading([_row(*run) for run in runs], COLUMNS)
    table = table.astype(dict.fromkeys(("loss", "passes", "tokens_per_second"), float))
    order = ["horizon", *tuned_columns(table), "seed"]
    table = pd.concat([rows.sort_values(order) for _, rows in by_line(table)], ignore_index=True)
    columns = [*compared_columns(table), "horizon", *tuned_columns(table), "decision", "reason"]
    decided = pd.DataFrame([decision | _named(decision) for decision in decisions], columns=columns)
    tables = {"horizon_runs": table, "horizon_decisions": decided}
    return {key: t.assign(horizon=whole_where_possible(t["horizon"])) for key, t in tables.items()}
