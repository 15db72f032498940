"""What to run after a sweep: first what would make it fair, then what would make it sure."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.report.blocks import ENOUGH_SEEDS, NextStep, seeds_key
from trunkline.report.prose import code, count, escape, listed
from trunkline.spec.functions import OPTION
from trunkline.spec.settings import BY_NAME
from trunkline.studies.horizon.analysis.edges import edges_of
from trunkline.studies.horizon.analysis.winners import tuning_runs
from trunkline.studies.horizon.columns import (
    are_equal_budgets,
    by_line,
    is_modelled,
    lacks_a_shared_measure,
    line_label,
    matching,
)
from trunkline.studies.horizon.scales import lattice
from trunkline.studies.horizon.words_answer import reference_gaps
from trunkline.studies.horizon.words_doubts import runner_up
from trunkline.studies.horizon.words_sweep import SweepResults, gap_side

# An interval for a fit over tokens needs this many budgets, and one for the best size's growth.
BUDGETS_FOR_A_FIT, BUDGETS_FOR_SIZES = 4, 3
# A first search for the lr goes in steps of this factor.
LR_STEP = 3


def _numbers(cells: "pd.Series[Any]") -> list[float]:
    """The distinct numbers among some cells, in order. If all are whole, they are integers."""
    values = sorted(set(pd.to_numeric(cells, errors="coerce").dropna().tolist()))
    return list(map(int, values)) if all(value % 1 == 0 for value in values) else values


def values_beyond(
    name: str, best: Any, tried: "pd.Series[Any]", grid: "pd.Series[Any]"
) -> list[float]:
    """The neighbours of a best value that were not `tried`, on the spacing of its `grid`."""
    own, near = float(best), _numbers(tried)
    values = lattice(name, _numbers(grid))
    lower = [value for value in values if value < own] if own <= near[0] else []
    higher = [value for value in values if value > own] if own >= near[-1] else []
    return [*lower[-1:], *higher[:1]]


def _codes(values: set[float]) -> str:
    return listed(code(f"{value:.10g}") for value in sorted(values))


def _edge_step(sweep: SweepResults, setting: str) -> Iterator[str]:
    new: set[float] = set()
    skipped: set[float] = set()
    for names, winners in by_line(sweep.best):
        line = matching(sweep.runs, names)
        grid = _numbers(line[setting])
        for winner in winners.to_dict("records"):
            if setting not in edges_of(winner) or len(grid) < 2:
                continue
            stage = line[line["horizon"] == winner["horizon"]]
            tried = stage if setting == "lr" and not is_modelled(line) else line
            for value in values_beyond(setting, winner[setting], tried[setting], line[setting]):
                (skipped if value in grid else new).add(value)
    key = setting.removeprefix(OPTION)
    if new:
        words = f"Widen the search for {code(key)}: add {_codes(new)} to its values in the `grid`"
        yield f"{words}, for all {sweep.subject} alike." if sweep.varied else f"{words}."
    if skipped:
        yield (
            f"Try {code(key)} at {_codes(skipped)} at every budget. The search left that out "
            "beside a best value, and `prune: none` without a `budget` runs it."
        )


def _for_fairness(sweep: SweepResults) -> Iterator[str]:
    runs, pairs = sweep.runs, sweep.contests
    if lacks_a_shared_measure(runs):
        yield (
            "Score all runs on the same held-out text: add "
            "`evaluations: {shared: {files: held_out.jsonl}}` if the study has none, and name it "
            "under `horizon` with `choose_by: shared`."
        )
    stages = [line.groupby("horizon")["tokens"] for _, line in by_line(runs)]
    ends = [(tokens.min().iloc[-1], tokens.max().iloc[-1]) for tokens in stages]
    ends += zip(pairs["tokens_a"], pairs["tokens_b"], strict=True)
    if "flops" not in runs and not all(are_equal_budgets(*both) for both in ends):
        longest = f"{runs['tokens'].max():.0f}"
        yield (
            "To compare at equal budgets, give them in tokens or FLOPs, as in "
            f"`horizons: {{tokens: [{longest}]}}`."
        )
    tried = pairs.groupby(["a", "b"])[["configs_a", "configs_b"]].max()
    if not is_modelled(runs) and (tried["configs_a"] != tried["configs_b"]).any():
        yield (
            f"Tune all {sweep.subject} as much: give each a `grid` of {tried.max().max():g} "
            "configurations."
        )
    if runs["lr"].notna().all() and all(line["lr"].nunique() == 1 for _, line in by_line(runs)):
        rate = runs["lr"].iloc[0]
        rates = ", ".join(f"{value:.3g}" for value in (rate / LR_STEP, rate, rate * LR_STEP))
        yield f"Tune the learning rate, as with `grid: {{lr: [{rates}]}}`."
    for setting in sweep.edges:
        yield from _edge_step(sweep, setting)
    free = [name for name in sweep.edges if name in BY_NAME and BY_NAME[name].group != "model"]
    if free:
        yield (
            "Or let `extend` widen the grid until no best value is at its edge: "
            f"`extend: [{', '.join(free)}]`."
        )


def _for_divergence(sweep: SweepResults) -> Iterator[str]:
    for names, line in by_line(sweep.runs):
        last = line[line["horizon"] == line["horizon"].max()]
        has_winner = len(matching(sweep.best, names | {"horizon": last["horizon"].iloc[0]}))
        if not has_winner and (last["status"] == "diverged").any():
            yield (
                f"Give {escape(line_label(names))} a lower learning rate: add "
                f"`{last['lr'].min() / LR_STEP:.3g}` to the values of `lr` in the `grid`."
            )


def _for_certainty(sweep: SweepResults) -> Iterator[str]:
    runs = sweep.runs
    choosing = set(tuning_runs(runs)["seed"])
    if not sweep.varied:
        second = runner_up(sweep)
        if second and second[0] != "above":
            total = max(ENOUGH_SEEDS, 2 * len(choosing))
            key = seeds_key("seeds", choosing, runs["seed"], total)
            yield f"To tell the best configuration from the next, run more seeds: {key}."
        return
    if sweep.asked.empty:
        return
    rows = reference_gaps(sweep)[1] if len(sweep.varied) == 1 else sweep.asked
    last = rows.groupby(["a", "b"], sort=False).tail(1)
    sides = set(map(gap_side, last.to_dict("records")))
    if sides & {"untested", "tie"}:
        total = max(ENOUGH_SEEDS, 2 * int(last["seeds"].max()))
        key = seeds_key("winner_seeds", set(runs["seed"]) - choosing, runs["seed"], total)
        purpose = "To get intervals" if "untested" in sides else "To narrow the ties' intervals"
        yield f"{purpose}, train the best settings with more seeds: {key}."


def _for_sizes(sweep: SweepResults) -> Iterator[str]:
    minima = sweep.table("horizon_isoflop")
    sizes = {float(f"{size:.2g}") for size in minima["size_to_add"].dropna()}
    if sizes:
        yield (
            f"Add to `models` a size of about {listed(f'{n:,.0f}' for n in sorted(sizes))} "
            "parameters, since at some budget the best size is the smallest or largest tried."
        )


def _longer(sweep: SweepResults, is_settled: bool) -> Iterator[str]:
    budgets = sweep.best["horizon"].nunique()
    addition = f"add `{2 * sweep.runs['horizon'].max():.10g}` to `horizons`"
    if len(sweep.table("horizon_isoflop")):
        if budgets < BUDGETS_FOR_SIZES:
            yield f"An interval for the best size's growth needs three budgets, so {addition}."
            return
    elif not sweep.varied and budgets < BUDGETS_FOR_A_FIT:
        yield (
            "A curve of loss against tokens needs four budgets to get an interval, and the sweep "
            f"has {count(budgets, 'budget')} with a result, so {addition}."
        )
        return
    if is_settled:
        yield f"To see whether the answer holds in longer runs, {addition}."


def next_steps(sweep: SweepResults) -> Iterator[NextStep]:
    steps = list(_for_divergence(sweep))
    if len(sweep.best):
        steps += [*_for_fairness(sweep), *_for_certainty(sweep), *_for_sizes(sweep)]
        steps += _longer(sweep, is_settled=not steps)
    return map(NextStep, steps)
