"""Scaling fits for anyone's table: over tokens, or over sizes too where a group has several."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from trunkline.base.errors import InputError
from trunkline.stats.held import Hold
from trunkline.stats.hidden import explains_losses
from trunkline.stats.joint import Objective
from trunkline.studies.horizon.analysis.comparison import tokens_to_match
from trunkline.studies.horizon.analysis.isoflop import IsoFlop
from trunkline.studies.horizon.analysis.rates import lr_optimum, lr_trend
from trunkline.studies.horizon.analysis.scaling import Scaling
from trunkline.studies.horizon.analysis.sizes import Sizes
from trunkline.studies.horizon.analysis.winners import tuning_runs, winning_config
from trunkline.studies.horizon.columns import matching
from trunkline.tables.recorded import Recorded

RESULT = re.compile(r"(?i)loss|ppl|perplexity|bpb|acc|err|score|status")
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
    """The runs of the best configuration at each size and budget. Repeats count as seeds."""
    repeat = runs.groupby(["params", "horizon", *tuned, "seed"]).cumcount().astype(str)
    runs = runs.assign(seed=runs["seed"].astype(str) + "/" + repeat, lr_optimum=math.nan)
    has_rates = "lr" in tuned and runs["lr"].dtype == float and (runs["lr"] > 0).all()
    won, keys = [runs.iloc[:0]], ["group", *tuned]
    for _, stage in runs.groupby(["params", "horizon"]):
        config = winning_config(stage, keys)
        if config is not None:
            optimum = lr_optimum(tuning_runs(stage), config) if has_rates else math.nan
            won.append(matching(stage, config).assign(lr_optimum=optimum))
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


def _hidden_column(recorded: Recorded, won: pd.DataFrame) -> str | None:
    """A column that is not used, whose values come back, and that explains the winners' losses."""
    cells = recorded.table.cells.loc[won.index].drop(columns=list(recorded.used.values()))
    # A result, such as a rounded loss, follows the loss and is no cause of it.
    causes = (
        c
        for c in cells.columns
        if not RESULT.search(c) and 1 < cells[c].nunique() <= len(cells) / 2
    )
    return next((column for column in causes if explains_losses(won, cells[column])), None)


def _group_fit(
    recorded: Recorded,
    group: str,
    runs: pd.DataFrame,
    shared: bool,
    objective: Objective,
    hold: Hold | None,
) -> GroupFit:
    names, mixed = {"method": group}, _mixed_by(recorded, runs)
    won = _winning(runs, recorded.tuned)
    notes = []
    failed = int(runs["loss"].isna().sum())
    if failed:
        notes.append(f"{failed} of {len(runs)} rows have no loss")
    sizes = won["params"].nunique()
    hidden = None if mixed and sizes <= 1 else _hidden_column(recorded, won)
    if hidden:
        raise InputError(
            f'{recorded.table.origin}: the loss depends on "{hidden}", which the fit would leave '
            "out. Name it with --group to fit each value, --tuned to take the best, --seed to "
            "average, or --params if it is the size."
        )
    if sizes <= 1:
        if mixed:
            raise InputError(
                f'{recorded.table.origin}: rows with the same tokens differ in "{mixed}". Name it '
                "with --group to fit each value, --tuned to take the best, or --seed to average."
            )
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
    """Each group's fit. With `shared`, a fit over sizes has one exponent."""
    for group, runs in recorded.runs.groupby("group", sort=False):
        yield _group_fit(recorded, str(group), runs, shared, objective, hold)


def over_compute(recorded: Recorded) -> Recorded:
    """A table whose budgets are FLOPs, with its sizes as one more setting to take the best of."""
    if "params" not in recorded.used:
        return recorded
    runs = recorded.runs.assign(size=recorded.runs["params"], params=1.0)
    return replace(recorded, runs=runs, tuned=[*recorded.tuned, "size"])


def table_isoflops(recorded: Recorded) -> Iterator[IsoFlop]:
    """Each group's IsoFLOP fit, for a table whose budgets are FLOPs."""
    for group, runs in recorded.runs.groupby("group", sort=False):
        won = _winning(runs, recorded.tuned)
        yield IsoFlop({"method": str(group)}, won.assign(flops=won["horizon"]))


def fit_row(
    found: GroupFit, tokens: float | None, params: float | None, flops: float | None
) -> dict[str, Any]:
    """A fit as a row, with a prediction at `tokens` and `params`, and the best split of `flops`."""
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
    """The tokens that each other group needs for the first one's loss, at each of its budgets."""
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
