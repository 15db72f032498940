"""Lines against each other, horizon by horizon. A gap is b minus a, and a speed-up is b's."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trunkline.stats.intervals import mean_with_interval
from trunkline.studies.horizon.analysis.scaling import Scaling, scalings
from trunkline.studies.horizon.analysis.winners import mean_losses, winning_runs
from trunkline.studies.horizon.columns import differing, matching, tuned_columns
from trunkline.studies.horizon.measure import DATA_PARTS

COLUMNS = [
    *("a", "b", "horizon", "tokens_a", "tokens_b", "seeds", "gap", "gap_low", "gap_high"),
    *("tokens_to_match", "token_speedup", "wall_clock_speedup", "configs_a", "configs_b"),
    *("matched_configs", "matched_a_lower", "note"),
]


def compared_pairs(lines: list[Scaling]) -> Iterator[tuple[Scaling, Scaling]]:
    """Lines that differ in one thing. If that is their data, they must share their measure."""
    for a, b in itertools.combinations(lines, 2):
        apart = differing(a.names, b.names)
        if len(apart) == 1 and (a.is_shared or apart[0] not in DATA_PARTS):
            yield a, b


def paired_gaps(won: pd.DataFrame, a: Scaling, b: Scaling) -> pd.DataFrame:
    """b's loss less a's, with a row for each horizon that both won and a column for each seed."""
    first, second = (
        matching(won, line.names).pivot(index="horizon", columns="seed", values="loss")
        for line in (a, b)
    )
    return (second - first).dropna(how="all")


def tokens_to_match(a: Scaling, b: Scaling, tokens: float, loss: float) -> tuple[float, str]:
    """The tokens that b needs for the loss that a has after `tokens`, and a note on trust."""
    if a.fit and b.fit and not (a.doubtful or b.doubtful):
        target, curve = float(a.fit.curve(np.array(tokens))), b.fit.curve
        if target <= curve.E:
            return math.nan, "by its fit, b never reaches a's loss"
        with np.errstate(over="ignore"):
            needed = float(np.power(curve.A / (target - curve.E), 1 / curve.alpha))
        inside = b.tokens[0] <= needed <= b.tokens[-1]
        return needed, "" if inside else "the match is extrapolated"
    if len(b.tokens) < 2 or (np.diff(b.mean) >= 0).any() or not b.mean[-1] <= loss <= b.mean[0]:
        return math.nan, "no sound fit, and b's losses do not bracket a's"
    needed = math.exp(np.interp(-loss, -b.mean, np.log(b.tokens)))
    return needed, "no sound fit, so the match is interpolated"


def _speed(won: pd.DataFrame, line: Scaling) -> float:
    speeds = matching(won, line.names).get("tokens_per_second", pd.Series(dtype=float)).dropna()
    return float(speeds.median()) if len(speeds) else math.nan


def _matched(runs: pd.DataFrame, a: Scaling, b: Scaling, horizon: float) -> dict[str, int]:
    """How many configurations both sides ran with every seed, and in how many a was lower."""
    tuned = tuned_columns(runs)
    first, second = (
        mean_losses(matching(runs, line.names | {"horizon": horizon}), tuned) for line in (a, b)
    )
    both = first.merge(second, on=tuned, suffixes=("_a", "_b"))
    lower = int((both["loss_a"] < both["loss_b"]).sum())
    return {"matched_configs": len(both), "matched_a_lower": lower}


def comparison_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    rows, won = [], winning_runs(runs, best)
    for a, b in compared_pairs(scalings(runs, best)):
        by_horizon, faster = paired_gaps(won, a, b), _speed(won, b) / _speed(won, a)
        for horizon in by_horizon.index:
            gaps = by_horizon.loc[horizon].dropna()
            row: dict[str, Any] = {"a": a.label, "b": b.label, "horizon": horizon}
            row |= dict(zip(("gap", "gap_low", "gap_high"), mean_with_interval(gaps), strict=True))
            for side, line in (("a", a), ("b", b)):
                winner = matching(best, line.names | {"horizon": horizon}).iloc[0]
                row |= {f"{key}_{side}": winner[key] for key in ("tokens", "configs", "loss_mean")}
            needed, note = tokens_to_match(a, b, row["tokens_a"], row["loss_mean_a"])
            speedup = row["tokens_a"] / needed if needed else math.nan
            row |= {"seeds": len(gaps), "tokens_to_match": needed, "note": note}
            row |= {"token_speedup": speedup, "wall_clock_speedup": speedup * faster}
            rows.append(row | _matched(runs, a, b, horizon))
    return pd.DataFrame(rows, columns=COLUMNS)
