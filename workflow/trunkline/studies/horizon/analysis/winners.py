"""The best configuration of each line at each horizon."""

from collections.abc import Sequence

import pandas as pd

from trunkline.studies.horizon.analysis.rates import lr_optimum
from trunkline.studies.horizon.tables import (
    by_line,
    compared_columns,
    leading,
    matching,
    tuned_columns,
)

COLUMNS = [
    *("method", "horizon", "tokens", "lr", "beta1", "beta2"),
    *("seeds", "loss_mean", "loss_sd", "at_grid_edge"),
]


def tuning_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Without the extra seeds that only winners get, and that have no say in who wins."""
    return runs[~runs["winner_seed"]] if "winner_seed" in runs else runs


def mean_losses(stage: pd.DataFrame, tuned: Sequence[str]) -> pd.DataFrame:
    """Of the configurations that have a loss with every seed, lowest first.

    A mean over the surviving seeds alone would favour a rate at which some seeds diverge.
    """
    stage = tuning_runs(stage)
    scores = stage.groupby(list(tuned), dropna=False)["loss"].agg(seeds="count", loss="mean")
    whole = scores[scores["seeds"] == stage["seed"].nunique()].reset_index()
    return whole.sort_values("loss", kind="stable").drop(columns="seeds")


def winners(runs: pd.DataFrame) -> pd.DataFrame:
    rows, tuned = [], tuned_columns(runs)
    for names, line in by_line(runs):
        for horizon, stage in line.groupby("horizon"):
            if (scores := mean_losses(stage, tuned)).empty:
                continue
            config = {name: scores[name].iloc[0] for name in tuned}
            own = matching(stage, config)
            row = {"horizon": horizon, **names, **config}
            row |= {name: own[name].iloc[0] for name in ("tokens", "params") if name in own}
            losses = own["loss"].dropna()
            row |= {"seeds": len(losses), "loss_mean": losses.mean(), "loss_sd": losses.std()}
            row["at_grid_edge"] = config["lr"] in (stage["lr"].min(), stage["lr"].max())
            row["configs"] = stage.groupby(tuned).ngroups
            row["lr_optimum"] = lr_optimum(tuning_runs(stage), config)
            rows.append(row)
    columns = [*COLUMNS, *compared_columns(runs), *tuned, "params", "configs", "lr_optimum"]
    return leading(rows, columns)


def winning_runs(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    keys = [*compared_columns(runs), "horizon", *tuned_columns(runs)]
    return runs.merge(best[keys], on=keys) if len(best) else runs.iloc[:0]
