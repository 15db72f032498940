"""Scaling fits for anyone's table: over tokens, or over sizes too where a group has several."""

from collections.abc import Iterator

import pandas as pd

from trunkline.analysis.joint import Objective
from trunkline.analysis.scaling import Scaling
from trunkline.analysis.sizes import Sizes
from trunkline.analysis.winners import mean_losses
from trunkline.errors import InputError
from trunkline.tables.horizon import matching
from trunkline.tables.recorded import Recorded

POINT = ["params", "tokens"]


def _winning(runs: pd.DataFrame, tuned: list[str]) -> pd.DataFrame:
    """At each size and budget, the runs of the best configuration. Repeats count as seeds."""
    repeat = runs.groupby([*POINT, *tuned, "seed"]).cumcount().astype(str)
    runs = runs.assign(seed=runs["seed"].astype(str) + "/" + repeat, one="")
    won = [runs.iloc[:0]]
    for _, stage in runs.groupby(["params", "horizon"]):
        for config in mean_losses(stage, keys := [*tuned, "one"])[keys].head(1).to_dict("records"):
            won.append(matching(stage, {str(key): value for key, value in config.items()}))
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
) -> Iterator[tuple[Scaling | Sizes, list[str]]]:
    """Each group's fit, with notes on its rows."""
    for group, runs in recorded.runs.groupby("group", sort=False):
        names, mixed = {"method": str(group)}, _mixed_by(recorded, runs)
        won, failed = _winning(runs, recorded.tuned), int(runs["loss"].isna().sum())
        notes = [f"{failed} of {len(runs)} rows have no loss"] * bool(failed)
        if won["params"].nunique() > 1:
            notes += [f'rows of one size and budget differ in "{mixed}"'] * bool(mixed)
            if won["params"].nunique() == 2 and not shared:
                notes.append("try --shared-exponent, or --group with the column of sizes")
            if "seed" in recorded.used:
                won = won.groupby(POINT)["loss"].mean().reset_index()
            yield Sizes(names, won, shared, objective), notes
        elif mixed:
            raise InputError(
                f'{recorded.table.origin}: rows with the same tokens differ in "{mixed}". Name it '
                "with --group to fit each value, --tuned to take the best, or --seed to average."
            )
        else:
            yield Scaling(names, won), notes
