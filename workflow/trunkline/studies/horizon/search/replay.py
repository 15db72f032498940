"""What a pruning policy would have cost and chosen, on runs that are already recorded.

A run that the table lacks is charged and gives no loss. Otherwise its source's pruning is free.
"""

import math
from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from trunkline.base.errors import InputError
from trunkline.studies.horizon.analysis.winners import mean_losses, tuning_runs
from trunkline.studies.horizon.lines import Candidate
from trunkline.studies.horizon.search.policies import prune
from trunkline.studies.horizon.search.state import Search
from trunkline.tables.recorded import Recorded

# The budgets' common divisor is taken for a step if the shortest has at least this many.
FEWEST_STEPS = 50


class Stage(TypedDict):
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
    max_regret: float
    horizons: list[Stage]


def _forks(tokens: "pd.Series[float]", decay_percent: int) -> "pd.Series[float]":
    """Where runs of these lengths would fork, in tokens, for a table that does not say."""
    step = max(1, math.gcd(*map(int, tokens.unique())))
    step = step if tokens.min() >= FEWEST_STEPS * step else 1
    return tokens // step * (100 - decay_percent) // 100 * step


def _runs(recorded: Recorded, decay_percent: int) -> pd.DataFrame:
    table, runs = recorded.table, recorded.runs
    if "lr" not in recorded.tuned:
        table.require(None, "", ["lr"])
    fork = table.find(None, "", ["fork_tokens"])
    runs = runs.assign(
        lr=table.positive(recorded.used["lr"]),
        fork=table.numbers(fork).fillna(0) if fork else _forks(runs["tokens"], decay_percent),
    )
    keys = ["group", "horizon", *recorded.tuned, "seed"]
    repeated = runs.index[runs.duplicated(keys)]
    if len(repeated):
        raise InputError(
            f"{table.place(repeated[0])}: a second run with the same horizon, settings and seed. "
            "Name the column that tells them apart, with --group, --tuned or --seed."
        )
    return tuning_runs(runs)


class Replay:
    """A search over the recorded runs of one group."""

    def __init__(self, runs: pd.DataFrame, tuned: list[str], first_seed: Any) -> None:
        self.runs, self.tuned = runs, tuned
        configs = list(runs[tuned].itertuples(index=False, name=None))
        candidates = map(Candidate, configs, runs["seed"], runs["horizon"])
        self.known = dict(
            zip(candidates, runs[["loss", "tokens", "fork"]].to_numpy(float), strict=True)
        )
        self.usual: Any = runs.groupby("horizon")[["loss", "tokens", "fork"]].max()
        seeds = sorted(set(runs["seed"]), key=lambda seed: (seed != first_seed, seed))
        self.search = Search(tuned, sorted(set(configs)), seeds, list(self.usual.index), self.loss)

    def loss(self, candidate: Candidate) -> float:
        return float(self.known[candidate][0]) if candidate in self.known else math.nan

    def tokens(self, candidates: Iterable[Candidate]) -> int:
        """The tokens that these runs take, if each continues its trunk from the fork before it."""
        total = 0.0
        # How far each trunk has been trained.
        reached: dict[tuple[Any, ...], float] = {}
        for candidate in sorted(candidates):
            _, tokens, fork = (
                self.known[candidate]
                if candidate in self.known
                else self.usual.loc[candidate.horizon]
            )
            total += tokens - reached.get(candidate[:2], 0)
            reached[candidate[:2]] = fork
        return round(total)

    def stage(self, group: str, horizon: float) -> Stage:
        asked = sum(candidate.horizon == horizon for candidate in self.search.asked)
        stage = Stage(group=group, horizon=horizon, runs=asked, winner=None, regret=math.nan)
        winner = self.search.winners.get(horizon)
        if winner is None:
            return stage
        scores = mean_losses(self.runs[self.runs["horizon"] == horizon], self.tuned)
        losses = dict(zip(scores[self.tuned].itertuples(False, None), scores["loss"], strict=True))
        regret = losses[winner] - min(losses.values())
        return stage | {"winner": dict(zip(self.tuned, winner, strict=True)), "regret": regret}


def replays(
    recorded: Recorded, policy: str, first_seed: str | None = None, decay_percent: int = 10
) -> dict[str, Replay]:
    runs, first = _runs(recorded, decay_percent), None
    if first_seed is not None:
        seeds = {
            f"{seed:.0f}" if isinstance(seed, float) else str(seed): seed for seed in runs["seed"]
        }
        if first_seed not in seeds:
            known = ", ".join(sorted(seeds))
            raise InputError(
                f'--first-seed: {recorded.table.origin} has the seeds {known}, not "{first_seed}"'
            )
        first = seeds[first_seed]
    found = {
        str(g): Replay(rows, recorded.tuned, first) for g, rows in runs.groupby("group", sort=False)
    }
    for replay in found.values():
        prune(replay.search, policy, need_winners=True)
    return found


def report(recorded: Recorded, found: dict[str, Replay]) -> ReplayReport:
    table, each = recorded.table, found.values()
    spent = sum(replay.tokens(replay.known) for replay in each)
    # Our own tables have the forks. Their start is where a run's last job took over.
    start = table.like(["start_tokens"])
    if start and not table.like(["fork_tokens"]):
        spent = round((recorded.runs["tokens"] - table.numbers(start[0]).fillna(0)).sum())
    stages = [
        replay.stage(group, horizon)
        for group, replay in found.items()
        for horizon in replay.search.horizons
    ]
    return {
        "runs": sum(len(replay.search.asked) for replay in each),
        "tokens": sum(replay.tokens(replay.search.asked) for replay in each),
        "tokens_recorded": spent,
        "unrecorded": sum(len(replay.search.asked.keys() - replay.known.keys()) for replay in each),
        # NaN if any horizon is left with no winner.
        "max_regret": float(np.max([stage["regret"] for stage in stages])),
        "horizons": stages,
    }
