"""The search for a line's winners: a pure function from the results so far to the next runs.

A policy sees a result only by asking for its run, so a fuller store cannot change its answer.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trunkline.studies.horizon.lines import Candidate, Config
from trunkline.studies.horizon.winner import ranking


class Decision(NamedTuple):
    horizon: float
    config: Config
    decision: str
    reason: str


class PendingRuns(NamedTuple):
    """A bound on the runs that a policy may still ask for at one horizon.

    They continue the trunk of the horizon `continuing`, or with None they start from scratch.
    """

    horizon: float
    runs: int
    continuing: float | None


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
    asked: dict[Candidate, None] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    winners: dict[float, Config] = field(default_factory=dict)
    # What the policy may still ask for, if it has to stop where it is.
    pending: list[PendingRuns] = field(default_factory=list)
    decided: bool = True
    # What a decision's reason calls the unit of the losses.
    unit: str = "nats"

    def ask(self, configs: Iterable[Config], seeds: Sequence[int], horizon: float) -> None:
        self.asked |= dict.fromkeys(Candidate(c, seed, horizon) for c in configs for seed in seeds)

    def losses(
        self, configs: Sequence[Config], seeds: Sequence[int], horizon: float
    ) -> dict[Config, list[float]]:
        """Ask for runs, and return the losses by seed of the configurations that can win.

        The best comes first. If a run has yet to finish, the search stops here.
        """
        self.ask(configs, seeds, horizon)
        # Sorted, so that a tie goes to the same configuration as in the table of winners.
        found: dict[Config, Any] = {
            config: [self.outcome(Candidate(config, seed, horizon)) for seed in seeds]
            for config in sorted(configs)
        }
        if any(None in losses for losses in found.values()):
            raise UndecidedError
        return {config: found[config] for config in ranking(found, len(seeds))}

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
