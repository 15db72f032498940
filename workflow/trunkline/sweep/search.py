"""The search for one line's winners, which every pruning policy works through.

A policy is a pure function from the results so far to the next runs. It asks a `Search` for runs
and then for their losses. If one is not in yet, `UndecidedError` ends it there. Once those runs are
trained it is called again from its start, makes the same choices, and gets further. So it has no
state to lose, and since it sees only what it asked for, a fuller store cannot change its answer.

This file also has the rule for a winner, and the steps by which `extend` leaves the grid.
"""

import math
import re
import statistics
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from trunkline.store.provenance import SEARCH_RULES
from trunkline.sweep.lines import Candidate, Config, config_order
from trunkline.sweep.scales import is_number

Key = TypeVar("Key")


def ranking(losses: Mapping[Key, Sequence[float]], seeds: int) -> dict[Key, float]:
    """Rank the configurations that can win by their mean loss, the winner first.

    A configuration can win only if it has a finite loss with each of the `seeds` seeds. A mean over
    the surviving seeds alone would favour a rate at which some seeds diverge. Of equal means, the
    one that is given first comes first.
    """
    means = {}
    for key, by_seed in losses.items():
        finite = [loss for loss in by_seed if math.isfinite(loss)]
        if len(finite) == seeds:
            means[key] = statistics.fmean(finite)
    return dict(sorted(means.items(), key=lambda item: item[1]))


class Decision(NamedTuple):
    horizon: float
    config: Config
    decision: str
    reason: str


class PendingRuns(NamedTuple):
    """Runs that a policy may still ask for at one horizon.

    They continue the trunk of the horizon `continuing`, or with None they start from scratch.
    """

    horizon: float
    runs: int
    continuing: float | None
    # The most tokens that they can take together, if a budget says so.
    tokens: float | None = None


class Span(NamedTuple):
    """The tokens of a run: all of them, and those up to its fork, which its trunk can supply."""

    # Runs of one seed share a trunk if this is equal.
    trunk: Hashable
    fork: int
    tokens: int


class Observation(NamedTuple):
    """A finished run. Its loss is NaN if it gave none."""

    config: Config
    seed: int
    # Its horizon in tokens.
    tokens: float
    loss: float


class UndecidedError(Exception):
    """The search cannot go on until the runs that it has asked for are in."""


@dataclass
class Search:
    """What a policy may choose from, and all that it has asked for and decided so far."""

    axes: Sequence[str]
    configs: Sequence[Config]
    seeds: Sequence[int]
    horizons: Sequence[float]
    # A run's loss: NaN if it gave none, and None if it has yet to run.
    outcome: Callable[[Candidate], float | None]
    # By default no run continues another, and horizons count tokens.
    span: Callable[[Config, float], Span] = lambda config, horizon: Span(config, 0, round(horizon))
    asked: dict[Candidate, None] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    winners: dict[float, Config] = field(default_factory=dict)
    # What the policy may still ask for if no run diverges and no winner lies at an edge. A budget
    # sets that much aside.
    pending: list[PendingRuns] = field(default_factory=list)
    decided: bool = True
    # How often it has waited for new runs, and how many it had asked for by the last time.
    rounds: int = 0
    awaited: int = 0
    # What a decision's reason calls the unit of the losses, and that of the spans.
    unit: str = "nats"
    cost_unit: str = " tokens"
    # For each setting that may leave the grid, all the values that it may take, in order.
    lattices: Mapping[str, Sequence[float]] = field(default_factory=dict)
    is_valid: Callable[[Config], bool] = lambda _: True
    # Whether a longer run will find the state of one that has been asked for.
    leaves_a_state: Callable[[Candidate], bool] = lambda _: True
    # The runs that a budget has chosen for it.
    chosen: Sequence[Candidate] | None = None
    # For `model`: the tokens that it may spend, the runs that its budget bought under an earlier
    # plan, those of the smaller model that it starts from, and the seed of its draws.
    allowance: float | None = None
    bought: Sequence[Candidate] = ()
    earlier: Sequence[Observation] = ()
    search_seed: int = 0
    # The version of the policies' rules under which a run was stored. A search keeps the oldest.
    rules: Callable[[Candidate], int] = lambda _: SEARCH_RULES
    # The horizons at which a run is only stopped to be judged. Their winners get no fresh seeds.
    stops: Collection[float] = ()
    # Whether its losses are made up, to estimate what it will cost.
    is_pretended: bool = False

    @property
    def reported(self) -> list[float]:
        """The horizons whose winners are results of the sweep."""
        return [horizon for horizon in self.horizons if horizon not in self.stops]

    def ask(self, configs: Iterable[Config], seeds: Sequence[int], horizon: float) -> None:
        self.asked |= dict.fromkeys(Candidate(c, seed, horizon) for c in configs for seed in seeds)

    def hold(self) -> None:
        """Let it see no result. Its runs are not known yet, and others stand in for their cost."""
        self.outcome, self.decided = lambda _: None, False

    def wait(self) -> None:
        """Stop the search here, unless all the runs that it has asked for are in."""
        if len(self.asked) == self.awaited:
            return
        if any(self.outcome(run) is None for run in list(self.asked)[self.awaited :]):
            raise UndecidedError
        self.rounds += 1
        self.awaited = len(self.asked)

    def loss(self, run: Candidate) -> float:
        """Read the loss of a run that the search has waited for."""
        loss = self.outcome(run)
        assert loss is not None
        return loss

    def losses(
        self, configs: Sequence[Config], seeds: Sequence[int], horizon: float
    ) -> dict[Config, list[float]]:
        """Ask for runs, and return the losses by seed of the configurations that can win.

        The best comes first. If a run has yet to finish, the search stops here.
        """
        self.ask(configs, seeds, horizon)
        self.wait()
        # Sorted, so that a tie goes to the same configuration as in the table of winners.
        found = {
            config: [self.loss(Candidate(config, seed, horizon)) for seed in seeds]
            for config in sorted(configs, key=config_order)
        }
        return {config: found[config] for config in ranking(found, len(seeds))}

    def tried(self, horizon: float | None = None) -> list[Config]:
        """List the configurations that it has asked for, at one horizon or at any."""
        return list(
            dict.fromkeys(run.config for run in self.asked if horizon in (None, run.horizon))
        )

    def record_winner(self, losses: dict[Config, list[float]], horizon: float) -> Config | None:
        """Record the winner of a horizon, given what `losses` returned."""
        if not losses:
            return None
        winner = next(iter(losses))
        self.winners[horizon] = winner
        mean = statistics.fmean(losses[winner])
        reason = f"mean loss {mean:.6f}, the lowest of the {len(losses)} that have every seed"
        self.decide(horizon, winner, "wins", reason)
        return winner

    def decide(self, horizon: float, config: Config, decision: str, reason: str) -> None:
        self.decisions.append(Decision(horizon, config, decision, reason))

    def after(self, horizon: float) -> list[tuple[float, float]]:
        """List each longer horizon with the one before it."""
        pairs = zip(self.horizons[1:], self.horizons, strict=False)
        return [(longer, before) for longer, before in pairs if longer > horizon]


# Each with the reason for adding it.
Additions = dict[Config, str]
# A number within a mapping that is written out in words, as in `rank=4`.
INNER_NUMBER = re.compile(r"(?<==)[-+.\de]+(?= |$)")


def method_of(config: Iterable[Any]) -> Config:
    """Leave out a configuration's numbers. The rest, such as LoRA or none, is its method.

    Methods want different values, so a winner is at an edge if it is among those of its own.
    """
    cells = (INNER_NUMBER.sub("", value) if isinstance(value, str) else value for value in config)
    return tuple(... if is_number(value) else value for value in cells)


def _moved(config: Config, axis: int, value: float) -> Config:
    return (*config[:axis], value, *config[axis + 1 :])


def _edges(
    search: Search, leader: Config, tried: Sequence[Config]
) -> Iterator[tuple[int, list[float], str]]:
    """List each edge that the leader lies at, as its axis, the values beyond, and words."""
    for name, lattice in search.lattices.items():
        axis = search.axes.index(name)
        own = leader[axis]
        if not is_number(own):
            continue
        values = [
            config[axis] for config in (leader, *tried) if method_of(config) == method_of(leader)
        ]
        if own <= min(values):
            yield axis, [value for value in reversed(lattice) if value < own], f"the lowest {name}"
        if own >= max(values):
            yield axis, [value for value in lattice if value > own], f"the highest {name}"


def outward(
    search: Search, leader: Config | None, tried: Sequence[Config], whole_edge: bool = False
) -> Additions:
    """Step beyond each edge that the leader lies at, from the leader or from the whole edge.

    Where nothing gave a loss there is no leader, and the step is to a lower rate.
    """
    if not search.lattices or not (leader or "lr" in search.axes):
        return {}
    has_leader = leader is not None
    leader = leader or min(tried, key=lambda config: config[search.axes.index("lr")])
    additions = {}
    for axis, values, edge in _edges(search, leader, tried):
        if not has_leader and edge != "the lowest lr":
            continue
        reason = f"the leader has {edge} tried" if has_leader else f"even {edge} gave no loss"
        starts = [c for c in tried if c[axis] == leader[axis]] if whole_edge else [leader]
        for start in starts:
            beyond = (_moved(start, axis, value) for value in values)
            nearest = next(filter(search.is_valid, beyond), None)
            if nearest:
                additions[nearest] = reason
    return additions


def extend(search: Search, additions: Additions, horizon: float) -> None:
    """Record that these configurations are added at a horizon."""
    search.configs = list(dict.fromkeys([*search.configs, *additions]))
    for config, reason in additions.items():
        search.decide(horizon, config, "added", reason)
