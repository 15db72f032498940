"""The plan of one section of a study."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from trunkline.spec.jobs import DataJob, TrainingJob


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


def chains(runs: Iterable[Run]) -> list[list[Run]]:
    """Missing runs, in a section's order, cut into lists in which each continues the one before."""
    found: list[list[Run]] = []
    for run in runs:
        if run.parent is None:
            found.append([])
        found[-1].append(run)
    return found


class Unpaid(NamedTuple):
    """A run that has yet to be trained, or one that stands in for `times` that may be."""

    run: Run
    times: int


class SectionBudget(Protocol):
    """What the workflow and `trunkline plan` ask of a section's budget."""

    def check(self, section: "Section") -> None:
        """Raise, before anything is submitted, if what remains cannot pay for the missing runs."""

    def check_spent(self) -> None:
        """Raise if more than the budget has been spent."""

    def report(self, section: "Section", cost: Mapping[str, Any]) -> Mapping[str, Any]:
        """What is spent, planned and left out, given the section's cost."""

    def sentences(self, report: Any) -> Iterator[str]:
        """What `report` returned, in words."""


@dataclass(frozen=True)
class Section:
    runs: list[Run]
    data: dict[str, DataJob]
    # Each row of its table: an identity, and the study's names for it, which the recipe leaves out.
    rows: list[tuple[str, dict[str, Any]]]
    # The rows of its table of decisions.
    decisions: list[dict[str, Any]] = field(default_factory=list)
    # A bound on what its search can still ask for.
    pending: list[Unpaid] = field(default_factory=list)
    # Whether `runs` is all that it will ever ask for.
    decided: bool = True
    budget: SectionBudget | None = None
    # What its tables read from outside the store, as JSON that holds the files' digests.
    inputs: list[Any] = field(default_factory=list)

    @property
    def missing(self) -> list[Run]:
        return [run for run in self.runs if not run.cached]

    @property
    def to_pay(self) -> list[Unpaid]:
        return [Unpaid(run, 1) for run in self.missing] + self.pending

    def cost(self) -> dict[str, int]:
        """Its counts of runs and tokens. Until it is decided they are upper bounds."""
        planned = sum(run.tokens_from_scratch for run in self.runs)
        pending = sum(run.tokens_from_scratch * times for run, times in self.pending)
        return {
            "runs": len(self.runs) + sum(times for _, times in self.pending),
            "cached": len(self.runs) - len(self.missing),
            "tokens_to_train": sum(run.tokens_to_train * times for run, times in self.to_pay),
            "tokens_from_scratch": planned + pending,
        }
