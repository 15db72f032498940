"""The plan of one section of a study."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trunkline.spec.files import Snapshot
from trunkline.spec.jobs import (
    CheckJob,
    DataJob,
    FinetuneJob,
    Job,
    PairJob,
    PretrainJob,
    ScoringJob,
    TrainingJob,
)

RUNS_SCORED_TOGETHER = 16


@dataclass(frozen=True)
class Scoring:
    """How one run gets the study's evaluations."""

    # The identity of each by its name, or None where the run's weights are gone and it lacks one.
    identities: dict[str, str | None] = field(default_factory=dict)
    # The jobs for those that the store lacks.
    jobs: list[ScoringJob] = field(default_factory=list)
    # For the first run of a fine-tune's base model: the identities of that model's evaluations.
    of_the_base: dict[str, str] = field(default_factory=dict)

    @property
    def lacking(self) -> list[str]:
        """The evaluations that only training the run again could give."""
        return [name for name, identity in self.identities.items() if identity is None]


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
    scoring: Scoring = Scoring()
    # The name of the line or set-up that the plan counts it under.
    line: str = ""

    @property
    def jobs(self) -> list[Job]:
        """What is left to do for it, in order."""
        return [*self.scoring.jobs] if self.cached else [self.job, *self.scoring.jobs]

    @property
    def scores(self) -> dict[str, dict[str, str]]:
        """The identities of the evaluations that it shows, by whose they are and by their names."""
        found = {self.identity: {name: key for name, key in self.scoring.identities.items() if key}}
        if isinstance(self.job, FinetuneJob) and self.scoring.of_the_base:
            found[self.job.recipe.base_identity] = self.scoring.of_the_base
        return found

    @property
    def snapshots(self) -> list[Snapshot]:
        """The user's code that trains it."""
        job = self.job
        if isinstance(job, PairJob):
            return [command.snapshot for command in job.commands.values()]
        return [job.snapshot] if isinstance(job, PretrainJob) and job.snapshot else []

    @property
    def needs(self) -> list[str]:
        """The data that those jobs read."""
        items = [identity for job in self.scoring.jobs for identity in job.uses]
        return items if self.cached else [*self.data, *items]


def chains(runs: Iterable[Run]) -> list[list[Run]]:
    """Missing runs, in a section's order, cut into lists in which each continues the one before."""
    found: list[list[Run]] = []
    for run in runs:
        if run.parent is None:
            found.append([])
        found[-1].append(run)
    return found


def scoring_bundles(runs: Sequence[Run]) -> list[list[Run]]:
    """Stored runs in groups that one job scores, since its start can take longer than a run."""
    firsts = range(0, len(runs), RUNS_SCORED_TOGETHER)
    return [list(runs[first : first + RUNS_SCORED_TOGETHER]) for first in firsts]


class Unpaid(NamedTuple):
    """A run that has yet to be trained, or one that stands in for `times` that may be."""

    run: Run
    times: int


class Stale(NamedTuple):
    """A stored run, score or state that the study would use, and that is no longer true."""

    path: Path
    words: str


class SectionBudget(Protocol):
    """What the workflow and `trunkline plan` ask of a section's budget."""

    def check(self, section: "Section") -> None:
        """Raise, before anything is submitted, if what remains cannot pay for the missing runs."""

    def check_spent(self) -> None:
        """Raise if more than the budget has been spent."""

    def report(self, section: "Section") -> Mapping[str, Any]:
        """What is spent, planned and left out."""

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
    # What its budget sets aside for that, which is enough unless runs diverge.
    reserved: list[Unpaid] = field(default_factory=list)
    # While it is undecided, this gives sections that it might end as.
    play_out: Callable[[], Iterable["Section"]] | None = None
    # Whether `runs` is all that it will ever ask for.
    decided: bool = True
    # Another section whose runs have to be in before it can ask for any.
    waits_for: str | None = None
    budget: SectionBudget | None = None
    # What its tables read from outside the store, as JSON that holds the files' digests.
    inputs: list[Any] = field(default_factory=list)
    # The checks of its evaluations that the store lacks. Training waits for them.
    checks: list[CheckJob] = field(default_factory=list)
    # The runs that lack an evaluation and their weights, as they would be trained again.
    retraining: list[Run] = field(default_factory=list)
    # What the user should hear before it starts, and why it cannot start at all.
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    stale: list[Stale] = field(default_factory=list)

    @property
    def to_score(self) -> list[Run]:
        """The stored runs whose weights have yet to be scored."""
        return [run for run in self.runs if run.cached and run.scoring.jobs]

    @property
    def is_finished(self) -> bool:
        return self.decided and not (self.missing or self.to_score or self.refusal)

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
