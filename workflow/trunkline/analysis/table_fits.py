"""Scaling fits for anyone's table: over tokens, or over sizes too where a group has several.

In each group, the best configuration at each size and budget is picked as in a sweep, and those
winners are fitted. A table may have a column that the user did not name and that the loss depends
on. An F test looks for such a column, and the fit is refused if there is one.
"""

import math
import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from trunkline.analysis.columns import matching
from trunkline.analysis.comparison import tokens_to_match
from trunkline.analysis.isoflop import IsoFlop
from trunkline.analysis.joint_fit import Objective
from trunkline.analysis.power_law import Hold
from trunkline.analysis.scaling import Scaling
from trunkline.analysis.sizes import Sizes
from trunkline.analysis.winners import (
    judging_runs,
    lr_optimum,
    lr_trend,
    tuning_runs,
    winning_config,
)
from trunkline.base.errors import InputError
from trunkline.importing.recorded import Recorded
from trunkline.sweep.ladder import Ladder, Rung
from trunkline.sweep.lines import Config

# The chance, for a column that does not matter, of its being taken for one that does.
FALSE_ALARM = 1e-3
# It must also take away this share of what a smooth surface leaves unexplained.
LEAST_SHARE = 0.5


def _misfit(design: np.ndarray, values: np.ndarray) -> tuple[float, int]:
    weights, _, rank, _ = np.linalg.lstsq(design, values)
    return float(((values - design @ weights) ** 2).sum()), int(rank)


def explains_losses(runs: pd.DataFrame, labels: "pd.Series[str]") -> bool:
    """Test whether these labels explain losses that tokens and size do not.

    It is an F test of a level for each label, over a quadratic in the logs of tokens and size.
    Labels whose budgets do not overlap could be the curve's own shape, and do not count.
    """
    spans = runs["tokens"].groupby(labels).agg(["min", "max"]).sort_values("min")
    if not (spans["min"] <= spans["max"].cummax().shift()).any():
        return False
    d, n = (np.log(runs[name] / runs[name].median()) for name in ("tokens", "params"))
    smooth = np.column_stack([np.ones(len(runs)), d, d * d, n, n * n, d * n])
    losses = np.log(runs["loss"].to_numpy())
    without, rank = _misfit(smooth, losses)
    left, full_rank = _misfit(
        np.column_stack([smooth, pd.get_dummies(labels, dtype=float)]), losses
    )
    added, spare = full_rank - rank, len(runs) - full_rank
    if added < 1 or spare < 1 or left >= (1 - LEAST_SHARE) * without or without < 1e-12:
        return False
    ratio = (without - left) / added / max(left / spare, 1e-300)
    return bool(special.fdtrc(added, spare, ratio) < FALSE_ALARM)


RESULT = re.compile(
    r"(?i)loss|ppl|perplexity|bpb|acc(?!um)|err|score|status|runtime|duration|throughput|mfu"
    r"|per_sec|^(eval|val|validation|test|downstream)/"
)
# A setting that takes fractions seldom has more values than this.
FEW_VALUES = 5
POINT = ["params", "tokens"]
# The keys that every row of `trunkline fit` has, with or without a fit.
KEYS = ("E", "A", "alpha", "alpha_low", "alpha_high", "holdout_error")


class GroupFit(NamedTuple):
    """One group's fit, with what else its rows say."""

    line: Scaling | Sizes
    notes: list[str]
    # The trend of the best lr, for a fit over tokens.
    lr_trend: dict[str, float]


def _winning(runs: pd.DataFrame, tuned: list[str]) -> pd.DataFrame:
    """Select the runs of the best configuration at each size and budget. Repeats count as seeds."""
    repeat = runs.groupby(["params", "horizon", *tuned, "seed"]).cumcount().astype(str)
    runs = runs.assign(seed=runs["seed"].astype(str) + "/" + repeat, lr_optimum=math.nan)
    has_rates = "lr" in tuned and runs["lr"].dtype == float and (runs["lr"] > 0).all()
    won, keys = [runs.iloc[:0]], ["group", *tuned]
    for _, rung in runs.groupby(["params", "horizon"]):
        config = winning_config(rung, keys)
        if config is not None:
            optimum = lr_optimum(tuning_runs(rung), config) if has_rates else math.nan
            won.append(matching(rung, config).assign(lr_optimum=optimum))
    found = pd.concat(won)
    # Each size stands for a line here.
    return found.loc[judging_runs(found.assign(model=found["params"])).index].dropna(subset="loss")


def _is_a_result(cells: "pd.Series[str]", losses: "pd.Series[float]") -> bool:
    """Say whether a column was measured, as a rounded score is, and so is no cause of the loss.

    Its name may tell. Otherwise it has many fractions, unevenly often, that follow the loss.
    """
    if RESULT.search(str(cells.name)):
        return True
    values = pd.to_numeric(cells, errors="coerce")
    counts = values.value_counts()
    if len(counts) <= FEW_VALUES or counts.nunique() == 1 or not (values % 1).any():
        return False
    return bool(losses.nunique() > 1 and abs(values.rank().corr(losses.rank())) > 0.5)


def _mixed_by(recorded: Recorded, runs: pd.DataFrame) -> str | None:
    """Find a column that tells apart rows that would otherwise count as repeats of one run."""
    keys = [runs[name] for name in (*POINT, *recorded.tuned, "seed")]
    cells = recorded.table.cells.loc[runs.index].drop(columns=list(recorded.used.values()))
    for column in cells.columns:
        # Names and times differ too, but their values do not come back.
        recurs = cells[column].nunique() <= len(cells) / 2
        differs = recurs and cells[column].groupby(keys).nunique().max() > 1
        if differs and not _is_a_result(cells[column], runs["loss"]):
            return column
    return None


def _hidden_column(recorded: Recorded, won: pd.DataFrame) -> str | None:
    """Find an unused column whose values recur, and that explains the winners' losses."""
    cells = recorded.table.cells.loc[won.index].drop(columns=list(recorded.used.values()))
    # A model's name or its depth follows from its size, and its steps may from its tokens. The fit
    # has both, and their ratio.
    known = [won["params"], won["tokens"], (won["tokens"] / won["params"]).map("{:.2g}".format)]
    known = known[:1] + [each for each in known[1:] if each.nunique() <= len(won) / 2]
    causes = (
        c
        for c in cells.columns
        if 1 < cells[c].nunique() <= len(cells) / 2
        and all(cells[c].groupby(each).nunique().max() > 1 for each in known)
        and not _is_a_result(cells[c], won["loss"])
    )
    return next((column for column in causes if explains_losses(won, cells[column])), None)


def _checked_winners(recorded: Recorded, runs: pd.DataFrame) -> tuple[pd.DataFrame, str | None]:
    """Select a group's winners, unless a column that was not named would mislead a fit.

    Also gives any column in which rows of one size and budget differ.
    """
    mixed, won = _mixed_by(recorded, runs), _winning(runs, recorded.tuned)
    if mixed and won["params"].nunique() <= 1:
        raise InputError(
            f'{recorded.table.origin}: rows with the same tokens differ in "{mixed}". Name it '
            "with --group to fit each value, --tuned to take the best, --seed to average, or "
            "--ignore."
        )
    hidden = _hidden_column(recorded, won)
    if hidden:
        raise InputError(
            f'{recorded.table.origin}: the loss depends on "{hidden}", which the fit would leave '
            "out. Name it with --group to fit each value, --tuned to take the best, --seed to "
            "average, --params if it is the size, or --ignore."
        )
    return won, mixed


def _group_fit(
    recorded: Recorded,
    group: str,
    runs: pd.DataFrame,
    shared: bool,
    objective: Objective,
    hold: Hold | None,
) -> GroupFit:
    names, (won, mixed) = {"method": group}, _checked_winners(recorded, runs)
    notes = []
    failed = int(runs["loss"].isna().sum())
    if failed:
        notes.append(f"{failed} of {len(runs)} rows have no loss")
    sizes = won["params"].nunique()
    if sizes <= 1:
        if hold and hold.name == "E" and (won["loss"] <= hold.value).any():
            raise InputError(
                f"--hold: E must lie below every loss, and one is {won['loss'].min():g}"
            )
        return GroupFit(Scaling(names, won, hold), notes, lr_trend(won.drop_duplicates("horizon")))
    if hold:
        raise InputError(f"{recorded.table.origin}: --hold needs one size. Name one with --where.")
    if mixed:
        notes.append(f'rows of one size and budget differ in "{mixed}"')
    if sizes == 2 and not shared:
        notes.append("try --shared-exponent, or --group with the column of sizes")
    if "seed" in recorded.used:
        won = won.groupby(POINT)["loss"].mean().reset_index()
    return GroupFit(Sizes(names, won, shared, objective), notes, {})


def table_fits(
    recorded: Recorded, shared: bool, objective: Objective, hold: Hold | None = None
) -> Iterator[GroupFit]:
    """Fit each group of a table. With `shared`, a fit over sizes has one exponent."""
    for group, runs in recorded.runs.groupby("group", sort=False):
        yield _group_fit(recorded, str(group), runs, shared, objective, hold)


def table_ladders(recorded: Recorded) -> Iterator[tuple[str, Ladder]]:
    """Make each group's ladder, with a rung for each size and budget that has a winner."""
    tuned = recorded.tuned
    for group, runs in recorded.runs.groupby("group", sort=False):
        won, mixed = _checked_winners(recorded, runs)
        if mixed:
            raise InputError(
                f'{recorded.table.origin}: rows of one size and budget differ in "{mixed}". Name '
                "it with --group to forecast each value, --tuned to take the best, or --seed."
            )
        ladder: dict[Hashable, Rung] = {}
        tried = tuning_runs(runs).groupby(["params", "horizon"])
        for key, rows in won.groupby(["params", "horizon"]):
            by_config: dict[Config, dict[Any, float]] = {}
            # A run that gave no loss leaves its configuration's mean without one.
            means = tried.get_group(key).groupby(["seed", *tuned])["loss"].mean(skipna=False)
            for seed, *config, loss in means.reset_index().itertuples(index=False):
                by_config.setdefault(tuple(config), {})[seed] = loss
            params, tokens, *winner = next(rows[[*POINT, *tuned]].itertuples(index=False))
            rung = Rung.of(params, tokens, tuple(winner), by_config)
            ladder[key] = rung._replace(loss=rows["loss"].mean())
        yield str(group), ladder


def over_compute(recorded: Recorded) -> Recorded:
    """Make the size one more setting to take the best of, for a table whose budgets are FLOPs."""
    if "params" not in recorded.used:
        return recorded
    runs = recorded.runs.assign(size=recorded.runs["params"], params=1.0)
    return replace(recorded, runs=runs, tuned=[*recorded.tuned, "size"])


def table_isoflops(recorded: Recorded) -> Iterator[IsoFlop]:
    """Make each group's IsoFLOP fit, for a table whose budgets are FLOPs."""
    for group, runs in recorded.runs.groupby("group", sort=False):
        won = _winning(runs, recorded.tuned)
        yield IsoFlop({"method": str(group)}, won.assign(flops=won["horizon"]))


def fit_row(
    found: GroupFit, tokens: float | None, params: float | None, flops: float | None
) -> dict[str, Any]:
    """Make a fit's row, with a prediction at `tokens` and `params`, and `flops` best split."""
    line = found.line
    row: dict[str, Any] = {"group": line.label, **dict.fromkeys(KEYS)}
    if isinstance(line, Sizes):
        row |= {"B": None, "beta": None} | line.row(flops)
    else:
        row |= line.row()
    row["note"] = "; ".join(filter(None, [row["note"], *found.notes]))
    row |= found.lr_trend
    if line.fit and tokens:
        if isinstance(line, Scaling):
            row["prediction"] = line.prediction(tokens)
        elif params:
            row["prediction"] = line.prediction(params, tokens)
    return row


def matches(lines: list[Scaling]) -> Iterator[dict[str, Any]]:
    """Find the tokens that each other group needs for the first one's loss at each budget."""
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
