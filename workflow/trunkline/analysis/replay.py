"""What a pruning policy would have cost and chosen, on runs that are already recorded.

Each group of a table gets the same `Search` as a line of a sweep, with its losses looked up in the
table. The report has the tokens that the policy asked for, and the regret of its picks. A run that
the table lacks is charged and gives no loss, or else the policy would profit from the pruning that
the table's authors did.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from decimal import Decimal
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from trunkline.analysis.winners import mean_losses, tuning_runs
from trunkline.base.errors import InputError
from trunkline.importing.recorded import Recorded
from trunkline.spec.settings import settings_of
from trunkline.sweep.lines import Candidate, Config, candidate_order, config_order
from trunkline.sweep.policies import prune
from trunkline.sweep.search import Search, Span
from trunkline.sweep.spending import allowances, least_tokens

# The budgets' common divisor is taken for a step if the shortest has at least this many.
FEWEST_STEPS = 50
# Rounding to two digits moves a number by less than this share.
MOST_ROUNDING = 0.05


class Pick(TypedDict):
    """What a policy did at one horizon of one group."""

    group: str
    horizon: float
    runs: int
    # The winning settings by name, or None if nothing won.
    winner: dict[str, Any] | None
    # The pick's mean loss over all seeds, less the lowest that was recorded.
    regret: float


class ReplayReport(TypedDict):
    runs: int
    tokens: int
    tokens_recorded: int
    unrecorded: int
    # These two are NaN if any horizon is left with no winner.
    max_regret: float
    horizons: list[Pick]
    mean_regret: float
    rounds: int
    unpicked: int
    # Rates that were taken for roundings of others, as pairs of the two.
    merged_rates: list[tuple[float, float]]


def _forks(tokens: "pd.Series[float]", decay_percent: int) -> "pd.Series[float]":
    """Estimate the tokens at which runs of these lengths fork, for a table that does not say."""
    step = max(1, math.gcd(*map(int, tokens.unique())))
    step = step if tokens.min() >= FEWEST_STEPS * step else 1
    return tokens // step * (100 - decay_percent) // 100 * step


def _last_place(value: float) -> float:
    """Give the place value of a number's last digit, such as 0.001 for 0.025."""
    return 10.0 ** int(Decimal(f"{value:.12g}").normalize().as_tuple().exponent)


def _roundings(runs: pd.DataFrame, keys: list[str]) -> dict[float, float]:
    """Map each rate that is a rounding of another to that other.

    Two rates stay apart if some run was made with both.
    """
    rates = sorted(map(float, set(runs["lr"])), key=_last_place)
    merged: dict[float, float] = {}
    for at, short in enumerate(rates):
        finer = (r for r in rates[:at] if r not in merged and _last_place(r) < _last_place(short))
        nearest = min(finer, key=lambda rate: abs(rate - short), default=math.inf)
        if abs(nearest - short) >= min(_last_place(short), MOST_ROUNDING * short):
            continue
        joined = runs.assign(lr=runs["lr"].replace(merged | {short: nearest}))
        if not joined.duplicated(keys).any():
            merged[short] = nearest
    return merged


def _by_size(recorded: Recorded) -> "pd.Series[str]":
    """Name each run's group, with its size if a group has several that no setting explains."""
    runs = recorded.runs
    has_several = (runs.groupby("group")["params"].nunique() > 1).any()
    if not has_several or {setting.column for setting in settings_of("model")} & {*recorded.tuned}:
        return runs["group"]
    sizes = recorded.table.cells[recorded.used["params"]].groupby(runs["params"]).transform("first")
    return runs["group"] + ", " + sizes if recorded.groups else sizes


def _runs(recorded: Recorded, decay_percent: int) -> pd.DataFrame:
    table, runs = recorded.table, recorded.runs
    if "lr" not in recorded.tuned:
        table.require(None, "", ["lr"])
    fork = table.find(None, "", ["fork_tokens"])
    runs = runs.assign(
        group=_by_size(recorded),
        written_lr=table.positive(recorded.used["lr"]),
        fork=table.numbers(fork).fillna(0) if fork else _forks(runs["tokens"], decay_percent),
    )
    runs["lr"] = runs["written_lr"]
    keys = ["group", "horizon", *recorded.tuned, "seed"]
    repeated = runs.index[runs.duplicated(keys)]
    if len(repeated):
        raise InputError(
            f"{table.place(repeated[0])}: a second run with the same horizon, settings and seed. "
            "Name the column that tells them apart, with --group, --tuned or --seed."
        )
    for _, rows in runs.groupby("group"):
        runs.loc[rows.index, "lr"] = rows["lr"].replace(_roundings(rows, keys))
    return tuning_runs(runs)


class Replay:
    """A search over the recorded runs of one group."""

    def __init__(self, runs: pd.DataFrame, tuned: list[str], first_seed: Any) -> None:
        self.runs, self.tuned = runs, tuned
        configs = _configs(runs[tuned])
        candidates = list(map(Candidate, configs, runs["seed"], runs["horizon"]))
        self.known = dict(zip(candidates, runs["loss"], strict=True))
        lengths = list(zip(runs["fork"].astype(int), runs["tokens"].astype(int), strict=True))
        self.lengths = {run[::2]: pair for run, pair in zip(candidates, lengths, strict=True)}
        usual = runs.groupby("horizon")[["fork", "tokens"]].max().astype(int)
        self.usual = dict(zip(usual.index, usual.itertuples(False, None), strict=True))
        seeds = sorted(set(runs["seed"]), key=lambda seed: (seed != first_seed, seed))
        grid = sorted(set(configs), key=config_order)
        self.search = Search(tuned, grid, seeds, list(self.usual), self.loss, self.span)

    def loss(self, candidate: Candidate) -> float:
        return float(self.known.get(candidate, math.nan))

    def span(self, config: Config, horizon: float) -> Span:
        fork, tokens = self.lengths.get((config, horizon)) or self.usual[horizon]
        return Span(config, fork, tokens)

    def tokens(self, candidates: Iterable[Candidate]) -> int:
        """Count the tokens that these runs take, if each continues from the fork before it."""
        total = 0
        # How far each trunk has been trained.
        reached: dict[tuple[Config, int], int] = {}
        for config, seed, horizon in sorted(candidates, key=candidate_order):
            _, fork, tokens = self.span(config, horizon)
            total += tokens - reached.get((config, seed), 0)
            reached[config, seed] = fork
        return total

    def pick(self, group: str, horizon: float) -> Pick:
        asked = sum(candidate.horizon == horizon for candidate in self.search.asked)
        pick = Pick(group=group, horizon=horizon, runs=asked, winner=None, regret=math.nan)
        winner = self.search.winners.get(horizon)
        if winner is None:
            return pick
        scores = mean_losses(self.runs[self.runs["horizon"] == horizon], self.tuned)
        losses = dict(zip(_configs(scores[self.tuned]), scores["loss"], strict=True))
        regret = losses[winner] - min(losses.values())
        return pick | {"winner": dict(zip(self.tuned, winner, strict=True)), "regret": regret}


def _configs(settings: pd.DataFrame) -> list[Config]:
    """Turn each row into a configuration. An empty cell is None, since NaN equals nothing."""
    rows = settings.itertuples(index=False, name=None)
    return [tuple(None if pd.isna(value) else value for value in row) for row in rows]


def _first_seed(runs: pd.DataFrame, written: str | None, origin: str) -> Any:
    if written is None:
        return None
    seeds = {f"{seed:.0f}" if isinstance(seed, float) else str(seed): seed for seed in runs["seed"]}
    if written not in seeds:
        known = ", ".join(sorted(seeds))
        raise InputError(f'--first-seed: {origin} has the seeds {known}, not "{written}"')
    return seeds[written]


def unplayed(
    recorded: Recorded, first_seed: str | None = None, decay_percent: int = 10
) -> dict[str, Replay]:
    """Set up each group's search, which has not yet asked for anything."""
    runs = _runs(recorded, decay_percent)
    first = _first_seed(runs, first_seed, recorded.table.origin)
    groups = runs.groupby("group", sort=False)
    return {str(name): Replay(rows, recorded.tuned, first) for name, rows in groups}


def _share(searches: list[Search], policy: str, budget: float) -> None:
    """Divide a budget of tokens among the searches."""
    if policy != "model":
        raise InputError(f"--budget works with --prune model, and not with {policy}")
    least = sum(map(least_tokens, searches))
    if budget < least:
        raise InputError(
            f"--budget: {budget:,.0f} tokens cannot give each horizon a pick. "
            f"The least that would do is {least:,}."
        )
    shares = allowances(searches, budget, [1.0] * len(searches))
    for search, tokens in zip(searches, shares, strict=True):
        search.allowance = tokens


def _play(found: dict[str, Replay], policy: str, budget: float | None, search_seed: int) -> None:
    """Run the searches. Groups of one size and the same horizons are compared, as lines are."""
    compared: dict[Hashable, list[Search]] = defaultdict(list)
    for replay in found.values():
        replay.search.search_seed = search_seed
        compared[replay.runs["params"].max(), *replay.search.horizons].append(replay.search)
    if budget is not None:
        _share([replay.search for replay in found.values()], policy, budget)
    for searches in compared.values():
        prune(searches, policy, need_winners=True)


def replays(
    recorded: Recorded,
    policy: str,
    first_seed: str | None = None,
    decay_percent: int = 10,
    budget: float | None = None,
    search_seed: int = 0,
) -> dict[str, Replay]:
    """Run the policy on each group, and return the finished searches."""
    found = unplayed(recorded, first_seed, decay_percent)
    _play(found, policy, budget, search_seed)
    return found


def report(recorded: Recorded, found: dict[str, Replay]) -> ReplayReport:
    """Sum up the finished searches: their cost beside the table's, their picks and their regret."""
    table, each = recorded.table, found.values()
    spent = sum(replay.tokens(replay.known) for replay in each)
    # Our own tables have the forks. Their start is where a run's last job took over.
    start = table.like(["start_tokens"])
    if start and not table.like(["fork_tokens"]):
        spent = round((recorded.runs["tokens"] - table.numbers(start[0]).fillna(0)).sum())
    picks = [
        replay.pick(group, horizon)
        for group, replay in found.items()
        for horizon in replay.search.horizons
    ]
    regrets = [pick["regret"] for pick in picks]
    rates = (zip(replay.runs["written_lr"], replay.runs["lr"], strict=True) for replay in each)
    return {
        "runs": sum(len(replay.search.asked) for replay in each),
        "tokens": sum(replay.tokens(replay.search.asked) for replay in each),
        "tokens_recorded": spent,
        "unrecorded": sum(len(replay.search.asked.keys() - replay.known.keys()) for replay in each),
        "max_regret": float(np.max(regrets)),
        "horizons": picks,
        "mean_regret": float(np.mean(regrets)),
        "rounds": max(replay.search.rounds for replay in each),
        "unpicked": sum(pick["winner"] is None for pick in picks),
        "merged_rates": sorted({pair for pairs in rates for pair in pairs if pair[0] != pair[1]}),
    }
