"""The best configuration of each method at each horizon."""

import pandas as pd

from trunkline.tables.horizon import TUNED

COLUMNS = ["method", "horizon", "tokens", *TUNED, "seeds", "loss_mean", "loss_sd", "at_grid_edge"]


def winners(runs: pd.DataFrame) -> pd.DataFrame:
    """The lowest mean loss, among configurations that completed with every seed.

    A mean over the surviving seeds alone would favour a rate at which some seeds diverge.
    """
    rows = []
    for (method, horizon), stage in runs.groupby(["method", "horizon"], sort=False):
        completed = stage[stage["status"] == "completed"]
        scores = completed.groupby(TUNED)["loss"].agg(
            seeds="count", loss_mean="mean", loss_sd="std"
        )
        scores = scores[scores["seeds"] == stage["seed"].nunique()].reset_index()
        if scores.empty:
            continue
        best = scores.nsmallest(1, "loss_mean").to_dict("records")[0]
        edge = best["lr"] in (stage["lr"].min(), stage["lr"].max())
        stats = {"tokens": stage["tokens"].iloc[0], "at_grid_edge": edge}
        rows.append({"method": method, "horizon": horizon, **best, **stats})
    return pd.DataFrame(rows, columns=COLUMNS)


def winning_runs(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    keys = ["method", "horizon", *TUNED]
    return runs.merge(best[keys], on=keys) if len(best) else runs.iloc[:0]


def winning_losses(runs: pd.DataFrame, best: pd.DataFrame, method: str) -> pd.DataFrame:
    """One method's winning runs, with a row for each token count and a column for each seed.

    In an unfinished sweep, only the seeds that every horizon has.
    """
    won = winning_runs(runs, best[best["method"] == method])
    return won.pivot(index="tokens", columns="seed", values="loss").dropna(axis=1).dropna(how="all")
