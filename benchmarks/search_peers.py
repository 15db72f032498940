"""The policies beside other searches, on a recorded sweep: `search_peers.py [TABLE TIMES]`.

`model` gets the table's tokens over TIMES, and each peer gets what `model` then spent. Without
arguments, it is the published sweep at a seventh. Optuna takes part if it is installed.
"""

import functools
import importlib.util
import math
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from trunkline.analysis.replay import Replay, replays, report, unplayed
from trunkline.importing.foreign import read_foreign
from trunkline.importing.recorded import Choice, Recorded, recorded_runs
from trunkline.sweep.lines import Candidate, Config
from trunkline.sweep.search import Search
from trunkline.sweep.spending import Account

PUBLISHED = Path(__file__).parents[1] / "resources/published/horizon_runs.csv"
SEARCH_SEEDS = range(5)
# Optuna's turn at a horizon ends after so many proposals in a row that bought nothing.
MOST_IDLE = 10

Peer = Callable[[Search], None]


class Stage:
    """One horizon of a peer's search. Each gets an equal part of the tokens that are spare."""

    def __init__(self, account: Account, stage: int) -> None:
        self.account, self.search = account, account.search
        self.horizon = self.search.horizons[stage]
        self.pick = len(self.search.seeds) * account.increments[stage]
        spare = (account.room(stage) - self.pick) / (len(self.search.horizons) - stage)
        self.limit = account.spent + account.increments[stage] + max(0, spare)
        # On the first seed. A run without a loss counts as infinite.
        self.losses: dict[Config, float] = {}

    def can_pay(self, config: Config) -> bool:
        price = self.account.price(config, self.search.seeds[:1], self.horizon)
        return self.account.spent + price <= self.limit

    def run(self, configs: Iterable[Config], whatever_it_costs: bool = False) -> None:
        """One round, of those that it can pay for."""
        bought = []
        for config in configs:
            if whatever_it_costs or self.can_pay(config):
                self.account.pay(config, self.search.seeds[:1], self.horizon)
                bought.append(config)
        self.search.wait()
        for config in bought:
            loss = self.search.loss(Candidate(config, self.search.seeds[0], self.horizon))
            self.losses[config] = loss if math.isfinite(loss) else math.inf

    def ranked(self) -> list[Config]:
        return sorted(self.losses, key=self.losses.__getitem__)

    def finish(self, others: Sequence[Config]) -> Config:
        """Give the best its other seeds, beside the next round. `others` stand in for failures."""
        for config in [*self.ranked(), *others]:
            if config not in self.losses:
                self.run([config], whatever_it_costs=True)
            if math.isfinite(self.losses[config]):
                self.account.pay(config, self.search.seeds, self.horizon)
                runs = (Candidate(config, seed, self.horizon) for seed in self.search.seeds)
                if all(math.isfinite(self.search.loss(run)) for run in runs):
                    self.search.winners[self.horizon] = config
                    return config
        raise AssertionError("no configuration has a loss")


class Steps:
    """A grid in steps along each of its axes."""

    def __init__(self, search: Search) -> None:
        axes = [sorted(set(column)) for column in zip(*search.configs, strict=True)]
        self.sizes = list(map(len, axes))
        self.places = {config: list(map(list.index, axes, config)) for config in search.configs}
        self.centre = self.around([(size - 1) / 2 for size in self.sizes])[0]

    def around(self, place: Sequence[float]) -> list[Config]:
        """All configurations, the nearest first."""
        return sorted(self.places, key=lambda config: math.dist(self.places[config], place))

    def neighbours(self, config: Config, axis: int) -> list[Config]:
        """The nearest configuration on each side along one axis."""
        own, found = self.places[config], {}
        for other in self.around(own)[1:]:
            place = self.places[other]
            if (
                sum(a != b for a, b in zip(own, place, strict=True)) == 1
                and place[axis] != own[axis]
            ):
                found.setdefault(place[axis] > own[axis], other)
        return list(found.values())


def _halve(search: Search, field: list[Config], factor: int) -> int:
    account, steps = Account(search), Steps(search)
    for at in range(len(search.horizons)):
        stage = Stage(account, at)
        stage.run(field, whatever_it_costs=True)
        stage.finish(steps.around(steps.places[field[0]]))
        field = stage.ranked()[: math.ceil(len(field) / factor)]
    return account.spent


def halving(search: Search, factor: int) -> None:
    """Successive halving, from as many random configurations as turn out to be affordable."""
    field = random.Random(search.search_seed).sample(search.configs, len(search.configs))
    while len(field) > 1:
        if _halve(replace(search, asked={}, winners={}), field, factor) <= search.allowance:
            break
        field.pop()
    _halve(search, field, factor)


def coordinate_descent(search: Search) -> None:
    """From the centre, and then from each horizon's winner, step along one axis at a time."""
    account, steps = Account(search), Steps(search)
    shuffler, best = random.Random(search.search_seed), steps.centre
    for at in range(len(search.horizons)):
        stage, start = Stage(account, at), None
        while best != start:
            start = best
            for axis in shuffler.sample(range(len(steps.sizes)), len(steps.sizes)):
                stage.run([best, *steps.neighbours(best, axis)])
                best = next(iter(stage.ranked()), best)
        best = stage.finish(steps.around(steps.places[best]))


def with_optuna(search: Search, sampler: str, remembers: bool) -> None:
    """One trial at a time, from the last winner. A study that `remembers` serves all horizons."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    account, steps = Account(search), Steps(search)
    best, best_value, study = steps.centre, 0.0, None
    for at in range(len(search.horizons)):
        if not (study and remembers):
            kind = getattr(optuna.samplers, sampler)
            study = optuna.create_study(sampler=kind(seed=search.search_seed, n_startup_trials=3))
        study.enqueue_trial(dict(zip(search.axes, steps.places[best], strict=True)))
        stage, idle, level = Stage(account, at), 0, math.inf
        while idle < MOST_IDLE:
            trial = study.ask()
            sizes = zip(search.axes, steps.sizes, strict=True)
            config = steps.around([trial.suggest_int(name, 0, size - 1) for name, size in sizes])[0]
            idle = 0 if config not in stage.losses and stage.can_pay(config) else idle + 1
            stage.run([config])
            if config not in stage.losses:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
                continue
            # The last winner keeps its value, so that the horizons' losses can be compared.
            if math.isinf(level):
                level = stage.losses[config] - best_value
            value = stage.losses[config] - level if math.isfinite(level) else math.inf
            study.tell(trial, min(value, best_value + 0.15))
        best = stage.finish(steps.around(steps.places[best]))
        best_value = stage.losses[best] - level if math.isfinite(level) else best_value


def peers() -> dict[str, Peer]:
    found: dict[str, Peer] = {"coordinate descent": coordinate_descent}
    for factor in (2, 3, 4, 6):
        found[f"halving by {factor}"] = functools.partial(halving, factor=factor)
    for sampler in ("TPESampler", "GPSampler") if importlib.util.find_spec("optuna") else ():
        for remembers in (False, True):
            name = f"{sampler}, a study for {'all horizons' if remembers else 'each horizon'}"
            found[name] = functools.partial(with_optuna, sampler=sampler, remembers=remembers)
    return found


def played(recorded: Recorded, policy: str, times: float | None = None) -> list[dict[str, Replay]]:
    """A policy's searches for each search seed, with the table's tokens over `times` to spend."""
    whole = report(recorded, replays(recorded, "none"))["tokens_recorded"]
    budget = whole / times if times else None
    return [replays(recorded, policy, budget=budget, search_seed=seed) for seed in SEARCH_SEEDS]


def at_equal_cost(
    recorded: Recorded, peer: Peer, ours: Sequence[dict[str, Replay]]
) -> list[dict[str, Replay]]:
    theirs = [unplayed(recorded) for _ in SEARCH_SEEDS]
    for seed, groups in enumerate(theirs):
        for name, replay in groups.items():
            replay.search.search_seed = seed
            replay.search.allowance = replay.tokens(ours[seed][name].search.asked)
            peer(replay.search)
            replay.search.wait()
    return theirs


def means(recorded: Recorded, each: Sequence[dict[str, Replay]]) -> dict[str, float]:
    reports = [report(recorded, groups) for groups in each]
    keys = ("mean_regret", "max_regret", "rounds", "unrecorded", "unpicked")
    found = {key: statistics.fmean(one[key] for one in reports) for key in keys}
    saving = statistics.fmean(one["tokens_recorded"] / one["tokens"] for one in reports)
    return found | {"times": saving}


def main(table: Path, times: float) -> None:
    recorded = recorded_runs(read_foreign(table), Choice(), by_size=False)

    def show(name: str, each: Sequence[dict[str, Replay]]) -> None:
        row = (
            "{times:5.2f} times fewer, regret {mean_regret:.5f} (largest {max_regret:.4f}), "
            "{rounds:4.1f} rounds, {unrecorded:.1f} unrecorded, {unpicked:.1f} unpicked"
        )
        print(f"{name:38}", row.format(**means(recorded, each)), flush=True)

    ours = played(recorded, "model", times)
    show("model", ours)
    show("model, without a budget", played(recorded, "model"))
    show("race", played(recorded, "race"))
    for name, peer in peers().items():
        show(name, at_equal_cost(recorded, peer, ours))


if __name__ == "__main__":
    arguments = sys.argv[1:] or [PUBLISHED, 7]
    main(Path(arguments[0]), float(arguments[1]))
