"""The best configuration of each line at each horizon."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from trunkline.studies.horizon.analysis.edges import edge_settings
from trunkline.studies.horizon.analysis.rates import lr_optimum
from trunkline.studies.horizon.columns import (
    by_line,
    compared_columns,
    leading,
    matching,
    tuned_columns,
)
from trunkline.studies.horizon.winner import ranking

COLUMNS = [
    *("method", "horizon", "tokens", "lr", "beta1", "beta2"),
    *("seeds", "loss_mean", "loss_sd", "at_grid_edge"),
]


def tuning_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs that choose winners. The extra seeds that only winners get have no say."""
    return runs[~runs["winner_seed"]] if "winner_seed" in runs else runs


def mean_losses(stage: pd.DataFrame, tuned: Sequence[str]) -> pd.DataFrame:
    """The configurations of one horizon that can win, each with its mean loss, winner first."""
    stage = tuning_runs(stage)
    by_config = stage.groupby(list(tuned), dropna=False)["loss"].agg(list)
    means = ranking(dict(enumerate(by_config)), stage["seed"].nunique())
    configs = by_config.index.to_frame(index=False)
    return configs.iloc[list(means)].assign(loss=pd.Series(means, dtype=float))


def winning_config(stage: pd.DataFrame, tuned: Sequence[str]) -> dict[str, Any] | None:
    """The settings that win one horizon, or None if nothing can."""
    scores = mean_losses(stage, tuned)
    if scores.empty:
        return None
    return {name: scores[name].iloc[0] for name in tuned}


def winners(runs: pd.DataFrame) -> pd.DataFrame:
    """The table `horizon_best`: a row for each line and horizon that has a winner."""
    rows, tuned = [], tuned_columns(runs)
    for names, line in by_line(runs):
        for horizon, stage in line.groupby("horizon"):
            config = winning_config(stage, tuned)
            if config is None:
                continue
            won = matching(stage, config)
            row = {"horizon": horizon, **names, **config}
            row |= {name: won[name].iloc[0] for name in ("tokens", "params") if name in won}
            losses = won["loss"].dropna()
            row |= {"seeds": len(losses), "loss_mean": losses.mean(), "loss_sd": losses.std()}
            edges = edge_settings(line, stage, config)
            row |= {"at_grid_edge": bool(edges), "edge_settings": " ".join(edges)}
            row["configs"] = stage.groupby(tuned, dropna=False).ngroups
            if pd.notna(config["lr"]):
                row["lr_optimum"] = lr_optimum(tuning_runs(stage), config)
            rows.append(row)
    columns = [*COLUMNS, *compared_columns(runs), *tuned, "params", "configs", "lr_optimum"]
    best = leading(rows, [*columns, "edge_settings"])
    return best.assign(measure=runs["measure"].iloc[0]) if "measure" in runs else best


def judging_runs(won: pd.DataFrame) -> pd.DataFrame:
    """The winners' runs that gaps are taken on: those of the seeds that chose none, if any did not.

    A seed that chose a winner flatters it, and more so on the side that tried more settings.
    """
    if "winner_seed" not in won or won.empty:
        return won
    stages = won.groupby([*compared_columns(won), "horizon"])
    extra = set.intersection(*(set(rows.loc[rows["winner_seed"], "seed"]) for _, rows in stages))
    return won[won["seed"].isin(extra)] if extra else won


def winning_runs(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """The runs of the winners in `best`, with all their seeds."""
    keys = [*compared_columns(runs), "horizon", *tuned_columns(runs)]
    return runs.merge(best[keys], on=keys) if len(best) else runs.iloc[:0]
