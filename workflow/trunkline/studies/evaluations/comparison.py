"""The winners' scores with their intervals, and the gaps between lines. A gap is b minus a.

A score is a ratio of sums over items, so its interval covers both seeds and items, and a gap is
paired by both. Two points are compared if they differ in one name at equal budgets, and a fine-tune
is compared with its base. The first functions choose which of all these metrics and gaps the figure
and the summary show.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trunkline.analysis.claims import level_among, seeds_needed
from trunkline.analysis.columns import line_label
from trunkline.analysis.intervals import ratio_with_interval, share_interval
from trunkline.studies.evaluations.scored_runs import START, Point, ScoredRuns, part_columns
from trunkline.sweep.measure import Measure
from trunkline.sweep.verdicts import are_equal_budgets, differing, level_of_a_look, verdict_of

# The metrics that the figure and the summary show of one evaluation. The tables have all.

MOST_METRICS = 3
ACCURACIES = ("acc", "acc_norm", "exact_match")


def shown_metrics(best: pd.DataFrame) -> list[tuple[str, str]]:
    """List each evaluation's shown metrics, first bits per byte, which move at any size."""
    shown = []
    for evaluation, rows in best.groupby("evaluation", sort=False):
        metrics = list(rows["metric"].unique())
        if metrics == ["loss", "bits_per_byte"]:
            metrics = ["bits_per_byte"]
        metrics.sort(key=lambda metric: metric != "bits_per_byte")
        shown += [(str(evaluation), metric) for metric in metrics[:MOST_METRICS]]
    return shown


def of_metric(table: pd.DataFrame, evaluation: str, metric: str) -> pd.DataFrame:
    return table[(table["evaluation"] == evaluation) & (table["metric"] == metric)]


def longest(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Keep the rows with the most tokens in each group."""
    return rows[~(rows["tokens"] < rows.groupby(keys)["tokens"].transform("max"))]


def is_at_chance(rows: pd.DataFrame) -> bool:
    """Say whether these are a task's scores, none of which is shown to be above guessing."""
    last = longest(rows.dropna(subset="chance"), ["line"])
    return bool(len(last)) and not (last["low"] > last["chance"]).any()


def main_metrics(best: pd.DataFrame) -> list[tuple[str, str]]:
    """Choose a task's accuracy once that is above chance, and all shown metrics of a function."""
    found = []
    for evaluation, metric in shown_metrics(best):
        rows = best[best["evaluation"] == evaluation]
        main = "bits_per_byte" if is_at_chance(rows) else "acc"
        if metric == main or rows["chance"].isna().all():
            found.append((evaluation, metric))
    return found


def against_first_rivals(gaps: pd.DataFrame) -> pd.DataFrame:
    """Keep each line's gaps to the first line that it is compared with."""
    return gaps[gaps["a"] == gaps.groupby("b")["a"].transform("first")]


def short_names(best: pd.DataFrame) -> dict[str, str]:
    """Shorten the names of a sweep's lines to the parts in which they differ."""
    swept = best[best["horizon"].notna()].drop_duplicates("line")
    varied = [part for part in part_columns(best) if swept[part].nunique() > 1]
    named = {row["line"]: [row[part] for part in varied] for row in swept.to_dict("records")}
    alone = (
        "continued" if best["line"].astype(str).str.match(f"{START}( |$)").any() else "pretrained"
    )
    short = {line: ", ".join(filter(None, parts)) or alone for line, parts in named.items()}
    return {line: short.get(line, line) for line in best["line"]}


# A function's metric with such a name is a share, if none of its values says otherwise.
SHARES = re.compile(r"(?i)acc|err|rate|share|f1|exact|match|precision|recall|pass|correct")
# The rule of three: what none of n items shows can still hold for 3 / n of all.
UNSEEN_ITEMS = 3
Row = dict[str, Any]


@dataclass(frozen=True)
class Measured:
    """One metric of one evaluation at one point."""

    point: Point
    # By seed, each item's amount. The weights are the same for every seed.
    amounts: dict[int, NDArray[np.float64]]
    weights: NDArray[np.float64]
    chance: float

    @property
    def values(self) -> dict[int, float]:
        return {seed: float(row.sum() / self.weights.sum()) for seed, row in self.amounts.items()}

    def without_items(self) -> "Measured":
        """Merge all items into one, for a function whose items differ from run to run."""
        amounts = {seed: np.array([value]) for seed, value in self.values.items()}
        return Measured(self.point, amounts, np.ones(1), self.chance)


def measured(point: Point, scored: ScoredRuns, evaluation: str, metric: str) -> Measured | None:
    """Gather a metric's items over a point's seeds, or None if no seed has a finite value."""
    runs = {seed: scored[run].get(evaluation) for seed, run in point.runs.items()}
    finite = {
        seed: run
        for seed, run in runs.items()
        if run and run.result["metrics"].get(metric) is not None
    }
    if not finite:
        return None
    items = {seed: run.items(metric) for seed, run in finite.items()}
    weights = next(iter(items.values()))[1]
    if not all(np.array_equal(each[1], weights) for each in items.values()):
        items = {
            seed: np.array([[each[0].sum() / each[1].sum()], [1]]) for seed, each in items.items()
        }
        weights = np.ones(1)
    chance = next(iter(finite.values())).result.get("chance") if metric in ACCURACIES else None
    amounts = {seed: each[0] for seed, each in items.items()}
    return Measured(point, amounts, weights, chance or math.nan)


class Scale(NamedTuple):
    """The unit and the range of a metric's values."""

    unit: str
    least: float
    most: float
    # Whether each item is right or wrong.
    is_binary: bool
    # The sign of a change for the better, or 0 if that is not known.
    better: int


def scale_of(points: Sequence[Measured], metric: str, is_own: bool, better: int) -> Scale:
    """Give a metric's scale. That of a user's function is inferred from all that it returned."""
    unit = Measure("", metric, is_own).unit if metric in ("loss", "bits_per_byte") else ""
    items = np.concatenate([row for each in points for row in each.amounts.values()])
    if not is_own:
        is_share = metric in ACCURACIES
        return Scale(unit, 0, 1 if is_share else math.inf, is_share, better)
    is_binary = len(points[0].weights) > 1 and bool(np.isin(items, (0, 1)).all())
    is_share = is_binary or (bool(SHARES.search(metric)) and 0 <= items.min() <= items.max() <= 1)
    least = 0 if items.min() >= 0 else -math.inf
    return Scale(unit, least, 1 if is_share else math.inf, is_binary, better)


def level_row(each: Measured, scale: Scale) -> Row:
    """Compute a point's mean and its interval, which with one seed covers the items alone."""
    mean, low, high = ratio_with_interval(np.stack(list(each.amounts.values())), each.weights)
    if scale.is_binary:
        # A few items that are all right have no spread, and still prove little.
        least, most = share_interval(mean, len(each.weights))
        low, high = np.fmin(low, least), np.fmax(high, most)
    low, high = np.clip([low, high], scale.least, scale.most) if low < high else (math.nan,) * 2
    sizes = {"seeds": len(each.amounts), "items": len(each.weights), "unit": scale.unit}
    sizes["better"] = scale.better
    return sizes | {"mean": mean, "low": low, "high": high, "chance": each.chance}


def _gap_interval(
    gaps: NDArray[np.float64], weights: NDArray[np.float64], scale: Scale, level: float
) -> tuple[float, float, float]:
    gap, _, high = ratio_with_interval(gaps, weights, level)
    half = max(high - gap, UNSEEN_ITEMS / len(weights) if scale.is_binary else 0)
    # Items alone would call the luck of one seed a difference, and no spread is no certainty.
    if len(gaps) == 1 or not half > 0:
        return gap, math.nan, math.nan
    widest = scale.most - scale.least
    return gap, max(gap - half, -widest), min(gap + half, widest)


def _are_compared(a: Point, b: Point, metric: str) -> bool:
    """Say whether two points differ in one name only, at equal tokens, and in the same unit.

    A fine-tune is compared with its base, and with any other fine-tune of as many tokens.
    """
    if b.base == a:
        return True
    if a.horizon != b.horizon or not (a.tokens and b.tokens):
        return False
    apart = differing(a.names, b.names)
    is_per_token = metric == "loss" and (apart == ["tokenizer"] or a.tokens_of != b.tokens_of)
    is_unknown = math.isnan(a.tokens + b.tokens)
    is_equal = a.in_flops or is_unknown or are_equal_budgets(a.tokens, b.tokens)
    return len(apart) == 1 and is_equal and not is_per_token


def gap_rows(
    points: Sequence[Measured], measure: tuple[str, str], scale: Scale, among: int
) -> Iterator[Row]:
    """Compute the gap between each two points that are compared, paired by seed and item.

    Its verdict allows for being one `among` so many evaluations. A task at chance decides nothing.
    """
    _, metric = measure
    for a, b in itertools.combinations(points, 2):
        if b.point.base == a.point and len(a.point.runs) == 1:
            # The base is the same for every seed.
            a = replace(a, amounts=dict.fromkeys(b.amounts, a.amounts[0]))
        seeds = sorted(a.amounts.keys() & b.amounts.keys())
        if not (seeds and _are_compared(a.point, b.point, metric)):
            continue
        if not np.array_equal(a.weights, b.weights):
            a, b = a.without_items(), b.without_items()
        gaps = np.stack([b.amounts[seed] - a.amounts[seed] for seed in seeds])
        level = level_of_a_look(b.point.most_seeds)
        gap, low, high = _gap_interval(gaps, a.weights, scale, level)
        strict = level_among(among, level)
        _, *ends = _gap_interval(gaps, a.weights, scale, strict)
        margin = b.point.margin if b.point.ranked_by == measure else None
        is_guess = all(level_row(each, scale)["low"] <= each.chance for each in (a, b))
        verdict = "undecided" if is_guess else verdict_of(ends[0], ends[1], scale.better, margin)
        row: Row = {"a": line_label(a.point.names), "b": line_label(b.point.names)}
        row |= {"horizon": b.point.horizon, "tokens": b.point.tokens, "unit": scale.unit}
        row["better"] = scale.better
        row |= {"seeds": len(seeds), "items": len(a.weights), "verdict": verdict, "margin": margin}
        row |= {
            f"value_{n}": np.mean([e.values[s] for s in seeds]) for n, e in (("a", a), ("b", b))
        }
        if verdict == "undecided" and not (is_guess or math.isnan(low)):
            sd = (gaps.sum(axis=1) / a.weights.sum()).std(ddof=1)
            _, _, reach = ratio_with_interval(gaps.mean(axis=0)[None], a.weights, strict)
            row["seeds_needed"] = seeds_needed(
                gap, sd, strict, margin, rest=np.nan_to_num(reach - gap)
            )
        yield row | {"gap": gap, "gap_low": low, "gap_high": high}
