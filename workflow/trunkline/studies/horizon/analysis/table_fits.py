"""Scaling fits for anyone's table: over tokens, or over sizes too where a group has several."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.base.errors import InputError
from trunkline.stats.joint import Objective
from trunkline.studies.horizon.analysis.comparison import tokens_to_match
from trunkline.studies.horizon.analysis.rates import lr_optimum, lr_trend
from trunkline.studies.horizon.analysis.scaling import Scaling
from trunkline.studies.horizon.analysis.sizes import Sizes
from trunkline.studies.horizon.analysis.winners import tuning_runs, winning_config
from trunkline.studies.horizon.columns import matching
from trunkline.tables.recorded import Recorded

POINT = ["params", "tokens"]


def _winning(runs: pd.DataFrame, tuned: list[str]) -> pd.DataFrame:
    """At each size and budget, the runs of the best configuration. Repeats count as seeds."""
    repeat = runs.groupby(["params", "horizon", *tuned, "seed"]).cumcount().astype(str)
    runs = runs.assign(seed=runs["seed"].astype(str) + "/" + repeat, lr_optimum=math.nan)
    has_rates = "lr" in tuned and runs["lr"].dtype == float and (runs["lr"] > 0).all()
    won, keys = [runs.iloc[:0]], ["group", *tuned]
    for _, stage in runs.groupby(["params", "horizon"]):
        config = winning_config(stage, keys)
        if config is not None:
            optimum = lr_optimum(tuning_runs(stage), config) if has_rates else math.nan
            won.append(matching(stage, config).assign(lr_optimum=optimum))
    return pd.concat(won).dropna(subset="loss")


def _mixed_by(recorded: Recorded, runs: pd.DataFrame) -> str | None:
    """A column that tells apart rows that would otherwise count as repeats of one run."""
    keys = [runs[name] for name in (*POINT, *recorded.tuned, "seed")]
    cells = recorded.table.cells.loc[runs.index].drop(columns=list(recorded.used.values()))
    for column in cells.columns:
        # Names and times differ too, but their values do not come back.
        recurs = cells[column].nunique() <= len(cells) / 2
        if recurs and cells[column].groupby(keys).nunique().max() > 1:
            return column
    return None


def table_fits(
    recorded: Recorded, shared: bool, objective: Objective
) -> Iterator[tuple[Scaling | Sizes, dict[str, Any]]]:
    """Each group's fit, with what else its rows say: the trend of the best lr, and `notes`."""
    for group, runs in recorded.runs.groupby("group", sort=False):
        names, mixed = {"method": str(group)}, _mixed_by(recorded, runs)
        won, failed = _winning(runs, recorded.tuned), int(runs["loss"].isna().sum())
        notes = [f"{failed} of {len(runs)} rows have no loss"] * bool(failed)
        if (sizes := won["params"].nunique()) > 1:
            notes += [f'rows of one size and budget differ in "{mixed}"'] * bool(mixed)
            if sizes == 2 and not shared:
                notes.append("try --shared-exponent, or --group with the column of sizes")
            if "seed" in recorded.used:
                won = won.groupby(POINT)["loss"].mean().reset_index()
            yield Sizes(names, won, shared, objective), {"notes": notes}
        elif mixed:
            raise InputError(
                f'{recorded.table.origin}: rows with the same tokens differ in "{mixed}". Name it '
                "with --group to fit each value, --tuned to take the best, or --seed to average."
            )
        else:
            yield Scaling(names, won), lr_trend(won.drop_duplicates("horizon")) | {"notes": notes}


def matches(lines: list[Scaling]) -> Iterator[dict[str, Any]]:
    """The tokens that each other group needs for the first one's loss, at each of its budgets."""
    for b in lines[1:]:
        a = lines[0]
        for tokens, loss in zip(a.tokens, a.mean, strict=True):
            needed, note = tokens_to_match(a, b, tokens, loss)
            yield {
                "a": a.label,
                "b": b.label,
                "tokens": tokens,
                "tokens_to_match": needed,
                "note": note,
            }
