"""The search for a line's winners: a pure function from the results so far to the next runs.

A policy sees a result only by asking for its run, so a fuller store cannot change its answer.
"""

import statistics
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trunkline.studies.horizon.lines import Candidate, Config, config_order
from trunkline.studies.horizon.winner import ranking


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

    def ask(self, configs: Iterable[Config], seeds: Sequence[int], horizon: float) -> None:
        self.asked |= dict.fromkeys(Candidate(c, seed, horizon) for c in configs for seed in seeds)

    def wait(self) -> None:
        """Stop the search here, unless all the runs that it has asked for are in."""
        if len(self.asked) == self.awaited:
            return
        if any(self.outcome(run) is None for run in list(self.asked)[self.awaited :]):
            raise UndecidedError
        self.rounds += 1
        self.awaited = len(self.asked)

    def loss(self, run: Candidate) -> float:
        """The loss of a run that the search has waited for."""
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
        """The configurations that it has asked for, at one horizon or at any."""
        return list(
            dict.fromkeys(run.config for run in self.asked if horizon in (None, run.horizon))
        )

    def crown(self, losses: dict[Config, list[float]], horizon: float) -> Config | None:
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
        """Each longer horizon, with the one before it."""
        pairs = zip(self.horizons[1:], self.horizons, strict=False)
        return [(longer, before) for longer, before in pairs if longer > horizon]
