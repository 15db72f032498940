"""Lines against each other, horizon by horizon. A gap is b minus a, and a speed-up is b's."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trunkline.stats.intervals import mean_with_interval
from trunkline.stats.speedup import ratio_from_logs, tokens_for
from trunkline.studies.horizon.analysis.scaling import Scaling, scalings
from trunkline.studies.horizon.analysis.winners import judging_runs, mean_losses, winning_runs
from trunkline.studies.horizon.columns import (
    are_equal_budgets,
    by_line,
    differing,
    line_label,
    matching,
    tuned_columns,
)
from trunkline.studies.horizon.measure import DATA_PARTS

COLUMNS = [
    *("a", "b", "horizon", "tokens_a", "tokens_b", "seeds", "gap", "gap_low", "gap_high"),
    *("tokens_to_match", "token_speedup", "wall_clock_speedup", "configs_a", "configs_b"),
    *("matched_configs", "matched_a_lower", "note"),
    *("token_speedup_low", "token_speedup_high"),
]
POOLED = ["a", "b", "horizons", "seeds", "token_speedup", "token_speedup_low", "token_speedup_high"]
# Timings count as steady if a line's fastest winner is at most this many times its slowest.
STEADY = 1.15


def compared_pairs(lines: list[Scaling]) -> Iterator[tuple[Scaling, Scaling]]:
    """Lines that differ in one thing. If that is their data, they must share their measure."""
    for a, b in itertools.combinations(lines, 2):
        apart = differing(a.names, b.names)
        if len(apart) == 1 and (a.is_shared or apart[0] not in DATA_PARTS):
            yield (b, a) if b.is_baseline and not a.is_baseline else (a, b)


def _by_seed(won: pd.DataFrame, line: Scaling) -> pd.DataFrame:
    """A line's losses, with a row for each horizon and a column for each seed."""
    return matching(won, line.names).pivot(index="horizon", columns="seed", values="loss")


def _tokens(won: pd.DataFrame, line: Scaling) -> "pd.Series[float]":
    return matching(won, line.names).groupby("horizon")["tokens"].first()


def paired_gaps(won: pd.DataFrame, a: Scaling, b: Scaling) -> pd.DataFrame:
    """b's loss less a's, with a row for each horizon that both won and a column for each seed."""
    return (_by_seed(won, b) - _by_seed(won, a)).dropna(how="all")


def _partners(won: pd.DataFrame, a: Scaling, b: Scaling) -> dict[float, float | None]:
    """For a's horizons, b's that is the same, or else has the same tokens.

    If there is none at all, each of a's has None, and can still get a speed-up.
    """
    ours, theirs = _tokens(won, a).to_dict(), _tokens(won, b).to_dict()
    found: dict[Any, Any] = {}
    for horizon, tokens in ours.items():
        equal = [other for other, count in theirs.items() if are_equal_budgets(tokens, count)]
        if horizon in theirs or equal:
            found[horizon] = horizon if horizon in theirs else equal[0]
    return found or dict.fromkeys(ours if theirs else ())


def log_speedups(won: pd.DataFrame, a: Scaling, b: Scaling) -> pd.DataFrame:
    """The log of b's token speed-up, by a's horizon and by seed.

    It has only the horizons at which b brackets a's loss with each of two or more shared seeds.
    """
    ours, theirs = _by_seed(won, a), _by_seed(won, b).dropna(axis=1)
    budgets, their_tokens = _tokens(won, a), np.asarray(_tokens(won, b), np.float64)
    seeds = ours.columns.intersection(theirs.columns)
    needed = pd.DataFrame(index=ours.index, columns=seeds, dtype=float)
    for seed in seeds:
        losses = theirs[seed].to_numpy(float)
        needed[seed] = [tokens_for(loss, their_tokens, losses) for loss in ours[seed]]
    logs = needed.rdiv(budgets, axis=0).apply(np.log).dropna()
    return logs if len(seeds) > 1 else logs.iloc[:0]


def _bound(b: Scaling, tokens: float, loss: float) -> str:
    """What is known of the speed-up where a's loss lies outside b's."""
    if loss > b.mean.max():
        return f"by the mean losses, the speed-up is over {tokens / b.tokens[0]:.2f}"
    if loss < b.mean.min():
        return f"by the mean losses, the speed-up is under {tokens / b.tokens[-1]:.2f}"
    return ""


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


def _speed_ratio(won: pd.DataFrame, a: Scaling, b: Scaling) -> float:
    """b's tokens a second over a's, if both were timed steadily and on the same kind of card."""
    if "tokens_per_second" not in won:
        return math.nan
    sides = [matching(won, line.names).dropna(subset="tokens_per_second") for line in (a, b)]
    cards = {card for side in sides for card in side.get("timed_on", ["not said"])}
    speeds = [side["tokens_per_second"] for side in sides]
    is_steady = all(len(each) > 1 and each.max() <= STEADY * each.min() for each in speeds)
    if len(cards) != 1 or "" in cards or not is_steady:
        return math.nan
    return float(speeds[1].median() / speeds[0].median())


def _matched(runs: pd.DataFrame, a: dict[str, Any], b: dict[str, Any]) -> dict[str, int]:
    """How many configurations two stages both ran with every seed, and in how many a was lower."""
    tuned = tuned_columns(runs)
    first, second = (mean_losses(matching(runs, stage), tuned) for stage in (a, b))
    both = first.merge(second, on=tuned, suffixes=("_a", "_b"))
    lower = int((both["loss_a"] < both["loss_b"]).sum())
    return {"matched_configs": len(both), "matched_a_lower": lower}


def _speedup_cells(a: Scaling, b: Scaling, winner: Any, logs: pd.DataFrame) -> dict[str, Any]:
    """The speed-up seed by seed where that can be had. Otherwise it has no interval."""
    tokens = winner["tokens"]
    if winner["horizon"] in logs.index:
        speedup, low, high = ratio_from_logs(logs.loc[winner["horizon"]])
        ends = {"token_speedup_low": low, "token_speedup_high": high}
        return ends | {"token_speedup": speedup, "tokens_to_match": tokens / speedup, "note": ""}
    needed, note = tokens_to_match(a, b, tokens, winner["loss_mean"])
    if math.isnan(needed):
        note = "; ".join(filter(None, [note, _bound(b, tokens, winner["loss_mean"])]))
    speedup = tokens / needed if needed else math.nan
    return {"token_speedup": speedup, "tokens_to_match": needed, "note": note}


def _pair_rows(
    runs: pd.DataFrame, best: pd.DataFrame, a: Scaling, b: Scaling
) -> Iterator[dict[str, Any]]:
    won = winning_runs(runs, best)
    judged = judging_runs(won)
    logs, faster = log_speedups(judged, a, b), _speed_ratio(won, a, b)
    ours, theirs = _by_seed(judged, a), _by_seed(judged, b)
    for horizon, partner in _partners(judged, a, b).items():
        stage = a.names | {"horizon": horizon}
        winner = matching(best, stage).iloc[0]
        row: dict[str, Any] = {"a": a.label, "b": b.label, "horizon": horizon, "seeds": 0}
        row |= {"tokens_a": winner["tokens"], "configs_a": winner["configs"]}
        row |= _speedup_cells(a, b, winner, logs)
        row["wall_clock_speedup"] = row["token_speedup"] * faster
        if partner is not None:
            other = b.names | {"horizon": partner}
            rival = matching(best, other).iloc[0]
            gaps = (theirs.T[partner] - ours.T[horizon]).dropna()
            row |= dict(zip(("gap", "gap_low", "gap_high"), mean_with_interval(gaps), strict=True))
            row |= {"seeds": len(gaps), "tokens_b": rival["tokens"], "configs_b": rival["configs"]}
            row |= _matched(runs, stage, other)
        yield row


def comparison_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    pairs = compared_pairs(scalings(runs, best))
    rows = [row for a, b in pairs for row in _pair_rows(runs, best, a, b)]
    return pd.DataFrame(rows, columns=COLUMNS)


def pooled_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """Each pair's speed-up over all its bracketed horizons. A seed counts once, with its mean."""
    judged, rows = judging_runs(winning_runs(runs, best)), []
    for a, b in compared_pairs(scalings(runs, best)):
        logs = log_speedups(judged, a, b)
        if len(logs):
            rows.append([a.label, b.label, *logs.shape, *ratio_from_logs(logs.mean())])
    return pd.DataFrame(rows, columns=POOLED)


def against_the_baseline(runs: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """The rows that set another line against a baseline. Without one, all of them."""
    if "baseline" not in runs:
        return pairs
    labels = [line_label(names) for names, _ in by_line(runs[runs["baseline"]])]
    return pairs[pairs["a"].isin(labels) & ~pairs["b"].isin(labels)]
