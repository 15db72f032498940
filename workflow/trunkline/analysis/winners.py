"""The best configuration of each line at each horizon.

A rung is one line's runs at one horizon. Its winner has the lowest mean loss over the tuning seeds,
by the same rule as in the search. The table of winners also says which of a winner's settings lie
at the edge of the values tried, and where between the grid's points the best lr lies. `lr_trend`
fits a power law to those best rates.
"""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.columns import (
    by_line,
    compared_columns,
    is_forecast,
    leading,
    matching,
    settings_label,
    tuned_columns,
)
from trunkline.analysis.intervals import mean_with_interval
from trunkline.sweep.measure import MEASURE_COLUMNS
from trunkline.sweep.search import INNER_NUMBER, ranking
from trunkline.sweep.verdicts import t_quantile

# Winners that have the lowest or highest value that was tried of a setting.

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def is_at_edge(value: Any, tried: "pd.Series[Any]") -> bool:
    """Say whether a value is the lowest or the highest that was tried.

    Only a number that was tuned has edges, and a setting at zero has nothing beyond it.
    """
    words = tried.drop_duplicates().astype(str)
    numbers = pd.to_numeric(words, errors="coerce")
    own = numbers[words == str(value)].min()
    return numbers.nunique() > 1 and own != 0 and own in (numbers.min(), numbers.max())


def _without_numbers(values: Iterable[Any]) -> str:
    """Write settings with each number as 0, whether it is one or the text of one."""
    words = ("" if pd.isna(value) else str(value) for value in values)
    return "/".join("0" if NUMBER.fullmatch(word) else INNER_NUMBER.sub("", word) for word in words)


def methods(runs: pd.DataFrame, tuned: Sequence[str]) -> "pd.Series[str]":
    """Name each run's method: its settings that are words, and which of the others it has."""
    name = functools.cache(_without_numbers)
    columns = (runs[column].to_numpy(object, na_value=math.nan) for column in tuned)
    return pd.Series(list(map(name, zip(*columns, strict=True))) or "", runs.index, object)


def of_its_method(
    runs: pd.DataFrame, winner: Mapping[Any, Any], tuned: Sequence[str]
) -> pd.DataFrame:
    """Select the runs that differ from a winner only in numbers, and not as LoRA from none."""
    return runs[methods(runs, tuned) == _without_numbers(winner[name] for name in tuned)]


def edge_settings(line: pd.DataFrame, rung: pd.DataFrame, winner: Mapping[str, Any]) -> list[str]:
    """List the settings at whose edge a winner lies, among the values that its method tried.

    The lr moves most with the horizon, so it has to be bracketed within the winner's own `rung`.
    """
    line, rung = (of_its_method(runs, winner, list(winner)) for runs in (line, rung))
    edges = [name for name, value in winner.items() if is_at_edge(value, line[name])]
    if winner["lr"] in (rung["lr"].min(), rung["lr"].max()) and "lr" not in edges:
        edges.insert(0, "lr")
    return edges


def edges_of(row: Mapping[Any, Any]) -> list[str]:
    """Read what `edge_settings` found from a row of the table of winners."""
    cell = row.get("edge_settings")
    return cell.split() if isinstance(cell, str) else []


def tuned_edges(line: pd.DataFrame, winners: pd.DataFrame) -> dict[str, list[float]]:
    """Map each setting that a line tunes to the horizons whose winner lies at its edge."""
    found: dict[str, list[float]] = {}
    for row in winners.to_dict("records"):
        for name in edges_of(row):
            if line[name].nunique() > 1:
                found.setdefault(name, []).append(row["horizon"])
    return found


# The best learning rate between the grid's points, and its trend with the budget.

TREND_COLUMNS = ["lr_exponent", "lr_exponent_low", "lr_exponent_high", "lr_optima"]


def lr_optimum(rung: pd.DataFrame, winner: dict[str, Any]) -> float:
    """Find the vertex of a parabola in log lr through the winner and the rate on each side of it.

    NaN unless those two bracket it, on the seeds that all three have.
    """
    others = {name: value for name, value in winner.items() if name != "lr"}
    runs = matching(rung, others)
    rates = sorted(set(runs["lr"]))
    at = rates.index(winner["lr"])
    if not 0 < at < len(rates) - 1:
        return math.nan
    three = runs[runs["lr"].isin(rates[at - 1 : at + 2])]
    losses = three.pivot(index="lr", columns="seed", values="loss").dropna(axis=1).mean(axis=1)
    below, here, above = losses
    if not below > here < above:
        return math.nan
    curvature, slope, _ = np.polyfit(np.log(losses.index.to_numpy(float)), losses, 2)
    return math.exp(-slope / (2 * curvature))


def lr_trend(best: pd.DataFrame) -> dict[str, float]:
    """Fit the exponent in lr ~ D^exponent to a line's optima. Three or more give a t interval."""
    known = best.dropna(subset="lr_optimum")
    trend: dict[str, float] = {"lr_optima": len(known)}
    if known["tokens"].nunique() < 2:
        return trend
    x, y = (np.log(known[name].to_numpy(float)) for name in ("tokens", "lr_optimum"))
    x, y = x - x.mean(), y - y.mean()
    trend["lr_exponent"] = slope = float(x @ y / (x @ x))
    degrees = len(known) - 2
    if degrees:
        error = math.sqrt(((y - slope * x) ** 2).sum() / degrees / (x @ x))
        # Horizons share a trunk, so an optimum's error can carry on to the next. Steps see that.
        steps = np.diff(y) - slope * np.diff(x)
        carried = math.sqrt((steps @ steps) / degrees * len(steps)) / (x.max() - x.min())
        half = t_quantile(degrees) * max(error, carried)
        trend |= {"lr_exponent_low": slope - half, "lr_exponent_high": slope + half}
    return trend


COLUMNS = [
    *("method", "horizon", "tokens", "lr", "beta1", "beta2"),
    *("seeds", "loss_mean", "loss_sd", "at_grid_edge"),
]


LEAD_COLUMNS = ["runner_up", "lead", "lead_low", "lead_high"]
FRESH_COLUMNS = ["fresh_seeds", "fresh_mean", "fresh_sd"]


def tuning_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Select the runs that choose winners, which leaves out the extra seeds that winners get."""
    return runs[~runs["winner_seed"]] if "winner_seed" in runs else runs


def mean_losses(rung: pd.DataFrame, tuned: Sequence[str]) -> pd.DataFrame:
    """Rank the configurations of one horizon that can win by their mean loss, winner first."""
    rung = tuning_runs(rung)
    by_config = rung.groupby(list(tuned), dropna=False)["loss"].agg(list)
    means = ranking(dict(enumerate(by_config)), rung["seed"].nunique())
    configs = by_config.index.to_frame(index=False)
    return configs.iloc[list(means)].assign(loss=pd.Series(means, dtype=float))


def winning_config(rung: pd.DataFrame, tuned: Sequence[str]) -> dict[str, Any] | None:
    """Find the settings that win one horizon, or None if nothing can."""
    scores = mean_losses(rung, tuned)
    if scores.empty:
        return None
    return {name: scores[name].iloc[0] for name in tuned}


def lead_cells(rung: pd.DataFrame, ranked: pd.DataFrame, tuned: Sequence[str]) -> dict[str, Any]:
    """Name the runner-up among what `mean_losses` ranked, and give the winner's lead over it."""
    if len(ranked) < 2:
        return {}
    configs: list[Any] = ranked[list(tuned)].head(2).to_dict("records")
    first, second = (matching(tuning_runs(rung), c).set_index("seed")["loss"] for c in configs)
    name = settings_label(configs[1], [key for key in tuned if rung[key].nunique(dropna=False) > 1])
    return dict(zip(LEAD_COLUMNS, (name, *mean_with_interval(second - first)), strict=True))


def fresh_cells(won: pd.DataFrame) -> dict[str, Any]:
    """Describe a winner's loss on its fresh seeds alone, if it has any."""
    losses = won.loc[won["winner_seed"], "loss"] if "winner_seed" in won else won["loss"][:0]
    found = (losses.count(), losses.mean(), losses.std())
    return dict(zip(FRESH_COLUMNS, found, strict=True)) if len(losses) else {}


def winners(runs: pd.DataFrame) -> pd.DataFrame:
    """Make the table `horizon_best`, with a row for each line and horizon that has a winner."""
    rows, tuned = [], tuned_columns(runs)
    for names, line in by_line(runs):
        for horizon, rung in line.groupby("horizon"):
            ranked = mean_losses(rung, tuned)
            if ranked.empty:
                continue
            config = {name: ranked[name].iloc[0] for name in tuned}
            won = matching(rung, config)
            row = {"horizon": horizon, **names, **config}
            row |= {
                name: won[name].iloc[0]
                for name in ("tokens", "params", "active_params")
                if name in won
            }
            losses = won["loss"].dropna()
            row |= {"seeds": len(losses), "loss_mean": losses.mean(), "loss_sd": losses.std()}
            edges = [] if is_forecast(rung) else edge_settings(line, rung, config)
            row |= {"at_grid_edge": bool(edges), "edge_settings": " ".join(edges)}
            row["configs"] = rung.groupby(tuned, dropna=False).ngroups
            if pd.notna(config["lr"]):
                row["lr_optimum"] = lr_optimum(tuning_runs(rung), config)
            rows.append(row | lead_cells(rung, ranked, tuned) | fresh_cells(won))
    columns = [*COLUMNS, *compared_columns(runs), *tuned, "params"]
    columns += [*runs.columns.intersection(["active_params"]), "configs", "lr_optimum"]
    best = leading(rows, [*columns, "edge_settings", *LEAD_COLUMNS])
    return best.assign(**{name: runs[name].iloc[0] for name in MEASURE_COLUMNS if name in runs})


def rests_on_fresh_seeds(best: pd.DataFrame) -> bool:
    return "fresh_seeds" in best and bool(best["fresh_seeds"].notna().all())


def as_reported(best: pd.DataFrame) -> pd.DataFrame:
    """Put the fresh seeds' count, mean and sd in the place of all seeds', if all have some."""
    if not rests_on_fresh_seeds(best):
        return best
    # A winner that diverged with all of them has no loss to report.
    best = best[best["fresh_seeds"] > 0]
    seeds, mean, sd = (best[name] for name in FRESH_COLUMNS)
    return best.assign(seeds=seeds.astype(int), loss_mean=mean, loss_sd=sd)


def judging_runs(won: pd.DataFrame) -> pd.DataFrame:
    """Select the winners' runs that claims rest on: those of their fresh seeds, or else all.

    A seed that chose a winner flatters it, and more so on the side that tried more settings.
    """
    if "winner_seed" not in won or won.empty:
        return won
    rungs = won.groupby([*compared_columns(won), "horizon"])
    shared = set.intersection(*(set(rows.loc[rows["winner_seed"], "seed"]) for _, rows in rungs))
    return won[won["winner_seed"]] if shared else won


def winning_runs(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """Select the runs of the winners in `best`, with all their seeds."""
    keys = [*compared_columns(runs), "horizon", *tuned_columns(runs)]
    return runs.merge(best[keys], on=keys) if len(best) else runs.iloc[:0]
