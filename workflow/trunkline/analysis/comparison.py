"""Comparing lines by their winners, horizon by horizon: gaps in loss, and token speed-ups.

Two lines a and b are compared if they differ in one thing. The gap is b's loss minus a's, paired by
seed. The speed-up says how many times fewer tokens b needs for a's loss. It is interpolated seed by
seed where b's losses bracket a's, which gives it an interval. Otherwise it comes from the fits or
from the mean losses, and has none.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator

from trunkline.analysis.claims import GAP_COLUMNS, VERDICT_COLUMNS, gap_cells
from trunkline.analysis.columns import by_line, line_label, matching, tuned_columns
from trunkline.analysis.intervals import mean_with_interval
from trunkline.analysis.power_law import Array
from trunkline.analysis.scaling import Scaling, scalings
from trunkline.analysis.winners import judging_runs, mean_losses, winning_runs
from trunkline.sweep.verdicts import (
    are_compared,
    are_contests,
    differing,
    level_of_a_look,
    partners,
)


def tokens_for(loss: float, tokens: Array, losses: Array) -> float:
    """Interpolate the tokens at which a line reaches `loss`, by a monotone cubic in log tokens.

    It is NaN unless the losses fall at every horizon and bracket it, since nothing is extrapolated.
    """
    if len(tokens) < 2 or not (np.diff(losses) < 0).all() or not losses[-1] <= loss <= losses[0]:
        return math.nan
    return math.exp(PchipInterpolator(-losses, np.log(tokens))(-loss))


def ratio_from_logs(logs: "pd.Series[float]", level: float) -> tuple[float, float, float]:
    """Compute the geometric mean of some ratios and its t interval, from their logarithms."""
    mean, low, high = np.exp(mean_with_interval(logs, level))
    return float(mean), float(low), float(high)


def rule_of(runs: pd.DataFrame) -> tuple[float, float | None]:
    """Read the level of a table's intervals, which allows for the looks, and its margin if any."""
    margin, most = (runs[name].max() if name in runs else None for name in ("margin", "most_seeds"))
    return level_of_a_look(most and int(most)), margin


PAIR = ["a", "b", "horizon", "tokens_a", "tokens_b", *GAP_COLUMNS]
COLUMNS = [
    *PAIR,
    *("tokens_to_match", "token_speedup", "wall_clock_speedup", "configs_a", "configs_b"),
    *("matched_configs", "matched_a_lower", "note", "token_speedup_low", "token_speedup_high"),
    *VERDICT_COLUMNS,
    *("speedup_over", "speedup_under"),
]
POOLED = ["a", "b", "horizons", "seeds", "token_speedup", "token_speedup_low", "token_speedup_high"]
# Timings count as steady if a line's fastest winner is at most this many times its slowest.
STEADY = 1.15


def compared_pairs(lines: list[Scaling]) -> Iterator[tuple[Scaling, Scaling]]:
    """Pair the lines that differ in one thing. If that is their data, they must share a measure."""
    for a, b in itertools.combinations(lines, 2):
        if are_compared(a.names, b.names, a.validated_on == b.validated_on, a.is_shared):
            yield (b, a) if b.is_baseline and not a.is_baseline else (a, b)


def _by_seed(won: pd.DataFrame, line: Scaling) -> pd.DataFrame:
    """Tabulate a line's losses, with a row for each horizon and a column for each seed."""
    return matching(won, line.names).pivot(index="horizon", columns="seed", values="loss")


def _tokens(won: pd.DataFrame, line: Scaling) -> "pd.Series[float]":
    return matching(won, line.names).groupby("horizon")["tokens"].first()


def paired_gaps(won: pd.DataFrame, a: Scaling, b: Scaling) -> pd.DataFrame:
    """Subtract a's losses from b's, with a row for each shared horizon and a column per seed."""
    return (_by_seed(won, b) - _by_seed(won, a)).dropna(how="all")


def _partners(won: pd.DataFrame, a: Scaling, b: Scaling) -> dict[float, float | None]:
    """Map a's horizons to those of b that are the same, or else have the same tokens.

    If no horizon has a partner, all of a's map to None, and can still get a speed-up.
    """
    ours: dict[Any, Any] = _tokens(won, a).to_dict()
    theirs: dict[Any, Any] = _tokens(won, b).to_dict()
    return {**partners(ours, theirs)} or dict.fromkeys(ours if theirs else ())


def log_speedups(won: pd.DataFrame, a: Scaling, b: Scaling) -> pd.DataFrame:
    """Compute the log of b's token speed-up, by a's horizon and by seed.

    It has only the horizons at which b brackets a's loss with each of two or more shared seeds.
    """
    ours, theirs = _by_seed(won, a), _by_seed(won, b).dropna(axis=1)
    budgets, their_tokens = _tokens(won, a), np.asarray(_tokens(won, b), np.float64)
    seeds = ours.dropna(axis=1).columns.intersection(theirs.columns)
    needed = pd.DataFrame(index=ours.index, columns=seeds, dtype=float)
    for seed in seeds:
        losses = theirs[seed].to_numpy(float)
        needed[seed] = [tokens_for(loss, their_tokens, losses) for loss in ours[seed]]
    logs = needed.rdiv(budgets, axis=0).apply(np.log).dropna()
    return logs if len(seeds) > 1 else logs.iloc[:0]


def _bound(b: Scaling, tokens: float, loss: float) -> dict[str, float]:
    """Bound the speed-up by the mean losses, where a's loss lies outside all of b's."""
    if len(b.tokens) < 2:
        return {}
    if loss > b.mean.max():
        return {"speedup_over": tokens / b.tokens[0]}
    return {"speedup_under": tokens / b.tokens[-1]} if loss < b.mean.min() else {}


def tokens_to_match(a: Scaling, b: Scaling, tokens: float, loss: float) -> tuple[float, str]:
    """Estimate the tokens that b needs for a's loss after `tokens`, with a note on any doubt."""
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
    """Divide b's throughput by a's, if both were timed steadily and on the same kind of card."""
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
    """Count the configurations that two rungs both ran with every seed, and a's wins among them."""
    tuned = tuned_columns(runs)
    first, second = (mean_losses(matching(runs, rung), tuned) for rung in (a, b))
    both = first.merge(second, on=tuned, suffixes=("_a", "_b"))
    lower = int((both["loss_a"] < both["loss_b"]).sum())
    return {"matched_configs": len(both), "matched_a_lower": lower}


def _speedup_cells(
    a: Scaling, b: Scaling, winner: Any, logs: pd.DataFrame, level: float
) -> dict[str, Any]:
    """Give the speed-up with its interval over seeds, or else a bound, and any other estimate."""
    tokens = winner["tokens"]
    if winner["horizon"] in logs.index:
        speedup, low, high = ratio_from_logs(logs.loc[winner["horizon"]], level)
        ends = {"token_speedup_low": low, "token_speedup_high": high}
        return ends | {"token_speedup": speedup, "tokens_to_match": tokens / speedup, "note": ""}
    needed, note = tokens_to_match(a, b, tokens, winner["loss_mean"])
    cells = {"token_speedup": tokens / needed if needed else math.nan, "tokens_to_match": needed}
    bound = _bound(b, tokens, winner["loss_mean"])
    for name, value in bound.items() if math.isnan(needed) else ():
        note += f"; by the mean losses, the speed-up is {name.removeprefix('speedup_')} {value:.2f}"
    return cells | {"note": note} | bound


def _pair_rows(
    runs: pd.DataFrame, best: pd.DataFrame, a: Scaling, b: Scaling
) -> Iterator[dict[str, Any]]:
    won, (level, margin) = winning_runs(runs, best), rule_of(runs)
    judged = judging_runs(won)
    logs, faster = log_speedups(judged, a, b), _speed_ratio(won, a, b)
    ours, theirs = _by_seed(judged, a).T, _by_seed(judged, b).T
    for horizon, partner in _partners(judged, a, b).items():
        rung = a.names | {"horizon": horizon}
        winner = matching(best, rung).assign(loss_mean=ours[horizon].mean()).iloc[0]
        row: dict[str, Any] = {"a": a.label, "b": b.label, "horizon": horizon, "seeds": 0}
        row |= {"tokens_a": winner["tokens"], "configs_a": winner["configs"]}
        row |= _speedup_cells(a, b, winner, logs, level) | {"verdict": "undecided"}
        row["wall_clock_speedup"] = row["token_speedup"] * faster
        if partner is not None:
            other = b.names | {"horizon": partner}
            rival = matching(best, other).iloc[0]
            row |= gap_cells(ours[horizon], theirs[partner], level, margin)
            row |= {"tokens_b": rival["tokens"], "configs_b": rival["configs"]}
            row |= _matched(runs, rung, other)
            if row["seeds"] > 1 and row["verdict"] not in ("better", "worse"):
                # A bound by the means would claim what the gap does not show.
                row |= {"speedup_over": math.nan, "speedup_under": math.nan}
                row["note"] = row["note"].partition(";")[0]
        yield row


def comparison_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    pairs = compared_pairs(scalings(runs, best))
    rows = [row for a, b in pairs for row in _pair_rows(runs, best, a, b)]
    return pd.DataFrame(rows, columns=COLUMNS)


def pooled_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """Pool each pair's speed-up over its bracketed horizons. A seed counts once, with its mean."""
    judged, rows = judging_runs(winning_runs(runs, best)), []
    level, _ = rule_of(runs)
    for a, b in compared_pairs(scalings(runs, best)):
        logs = log_speedups(judged, a, b)
        if len(logs):
            rows.append([a.label, b.label, *logs.shape, *ratio_from_logs(logs.mean(), level)])
    return pd.DataFrame(rows, columns=POOLED)


def against_the_baseline(runs: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Select the rows that set another line against a baseline, or all if there is none."""
    if "baseline" not in runs:
        return pairs
    labels = [line_label(names) for names, _ in by_line(runs[runs["baseline"]])]
    return pairs[pairs["a"].isin(labels) & ~pairs["b"].isin(labels)]


def asked_gaps(runs: pd.DataFrame, comparison: pd.DataFrame) -> pd.DataFrame:
    """Select the gaps that answer the study's question. The planner gives these their seeds."""
    rows = against_the_baseline(runs, comparison).dropna(subset="gap")
    if "baseline" in runs:
        return rows
    lines = {line_label(names): names for names, _ in by_line(runs)}
    parts = (differing(lines[a], lines[b])[0] for a, b in zip(rows["a"], rows["b"], strict=True))
    kinds = list(zip(parts, rows["tokens_a"], rows["tokens_b"], strict=True))
    return rows.loc[np.array(are_contests(kinds), bool)]


def gap_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    """Make the comparison without its speed-ups, for a sweep that does not ask about scaling."""
    return comparison_table(runs, best)[[*PAIR, "configs_a", "configs_b", *VERDICT_COLUMNS]]
