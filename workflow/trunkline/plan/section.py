"""The plan of one section of a study."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trunkline.spec.jobs import DataJob, TrainingJob

if TYPE_CHECKING:
    from trunkline.studies.horizon.budget.budgeting import Budgeting


@dataclass(frozen=True)
class Run:
    """What the store keeps as one entry: a run, a pair, or a search."""

    identity: str
    job: TrainingJob
    cached: bool
    # The data that it reads, and the shorter run that should lay its trunk first.
    data: tuple[str, ...] = ()
    parent: str | None = None
    tokens_from_scratch: int = 0
    tokens_to_train: int = 0


@dataclass(frozen=True)
class Section:
    runs: list[Run]
    data: dict[str, DataJob]
    # Each row of its table: an identity, and the study's names for it, which the recipe leaves out.
    rows: list[tuple[str, dict[str, Any]]]
    decisions: list[dict[str, Any]] = field(default_factory=list)
    # The most that pruning can still ask for: stand-ins, each with a number of runs.
    ahead: list[tuple[Run, int]] = field(default_factory=list)
    # Whether `runs` is all that it will ever ask for.
    decided: bool = True
    budgeting: "Budgeting | None" = None

    @property
    def missing(self) -> list[Run]:
        return [run for run in self.runs if not run.cached]

    @property
    def to_pay(self) -> list[tuple[Run, int]]:
        return [(run, 1) for run in self.missing] + self.ahead

    def cost(self) -> dict[str, Any]:
        ahead = sum(run.tokens_from_scratch * count for run, count in self.ahead)
        return {
            "runs": len(self.runs) + sum(count for _, count in self.ahead),
            "cached": len(self.runs) - len(self.missing),
            "tokens_to_train": sum(run.tokens_to_train * count for run, count in self.to_pay),
            "tokens_from_scratch": sum(run.tokens_from_scratch for run in self.runs) + ahead,
        }
