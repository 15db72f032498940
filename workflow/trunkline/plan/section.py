"""The plan of one section of a study.

Every kind's planner returns a `Section`: the runs that it asks for, the data that they read, and
the rows of its table. Each `Run` says whether the store has it, and which jobs are left to do.
While pruning is undecided, the section has the runs asked for so far and a bound on the rest.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from trunkline.spec.data_jobs import DataJob
from trunkline.spec.jobs import Job
from trunkline.spec.recipes import Pretrained, Recipe
from trunkline.spec.scoring_jobs import CheckJob, ScoringJob
from trunkline.spec.sources import WinnerName
from trunkline.spec.training_jobs import TrainingJob

RUNS_SCORED_TOGETHER = 16


@dataclass(frozen=True)
class Scoring:
    """How one run gets the study's evaluations."""

    # Each evaluation's identity, by name. It is None if that is not stored and cannot be made.
    identities: dict[str, str | None] = field(default_factory=dict)
    # The jobs for those that the store lacks.
    jobs: list[ScoringJob] = field(default_factory=list)
    # Only the first fine-tune of each base model has this: {base's identity: {name: identity}}.
    base_scores: dict[str, dict[str, str]] = field(default_factory=dict)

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
    # The data that it reads, and the shorter run whose saved state it continues.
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
        own = {name: key for name, key in self.scoring.identities.items() if key}
        return {self.identity: own} | self.scoring.base_scores

    @property
    def needs(self) -> list[str]:
        """The data that those jobs read."""
        items = [identity for job in self.scoring.jobs for identity in job.uses]
        return items if self.cached else [*self.data, *items]


def chains(runs: Iterable[Run]) -> list[list[Run]]:
    """Cut missing runs, in a section's order, into lists in which each continues the one before."""
    found: list[list[Run]] = []
    for run in runs:
        if run.parent is None:
            found.append([])
        found[-1].append(run)
    return found


def scoring_bundles(runs: Sequence[Run]) -> list[list[Run]]:
    """Group stored runs for scoring, since starting a job can take longer than scoring a run."""
    firsts = range(0, len(runs), RUNS_SCORED_TOGETHER)
    return [list(runs[first : first + RUNS_SCORED_TOGETHER]) for first in firsts]


class RunsToCome(NamedTuple):
    """A run that has yet to be trained, or one that stands in for `times` that may be."""

    run: Run
    times: int


class Stale(NamedTuple):
    """A stored run, score or state that the study would use, and that is no longer true."""

    path: Path
    words: str


class Handover(NamedTuple):
    """What a later stage has to know of a run's model, which is the same for each of its seeds."""

    # The job of some data that has its tokenizer, or that tokenizer. None if the run saves one.
    tokenizer: DataJob | Pretrained | None
    # Its config, as Transformers has it, as far as that is known.
    config: dict[str, Any]
    # The model under its adapter, if it stores only that.
    base: Pretrained | None = None
    # What a later stage should be told of it.
    note: str = ""


@dataclass(frozen=True)
class WinningLine:
    """A line's winner, as a later stage that starts from it sees it."""

    # What tells it from the other lines that go on. It is empty if there are none.
    name: str
    is_baseline: bool
    # Its run with each seed. Until the winner is known, those of another configuration stand in.
    runs: dict[int, Recipe]
    is_known: bool
    # Those of these seeds that had no say in who won.
    fresh_seeds: list[int]
    handover: Handover


class SectionBudget(Protocol):
    """What the workflow and `trunkline plan` ask of a section's budget."""

    def check(self, section: "Section") -> None:
        """Raise, before anything is submitted, if what remains cannot pay for the missing runs."""

    def check_spent(self) -> None:
        """Raise if more than the budget has been spent."""

    def report(self, section: "Section") -> Mapping[str, Any]:
        """Report what is spent, planned and left out."""

    def sentences(self, report: Any) -> Iterator[str]:
        """Put what `report` returned into words."""


@dataclass(frozen=True)
class Section:
    runs: list[Run]
    data: dict[str, DataJob]
    # Each row of its table: an identity, and the study's names for it, which the recipe leaves out.
    rows: list[tuple[str, dict[str, Any]]]
    # The rows of its table of decisions.
    decisions: list[dict[str, Any]] = field(default_factory=list)
    # What it has forecast, and the trials of its searches for a mix, as JSON by their kind.
    predictions: dict[str, list[Any]] = field(default_factory=dict)
    # A bound on what its search can still ask for.
    pending: list[RunsToCome] = field(default_factory=list)
    # What its budget sets aside for that, which is enough unless runs diverge.
    reserved: list[RunsToCome] = field(default_factory=list)
    # While it is undecided, this gives sections that it might end as.
    possible_ends: Callable[[], Iterable["Section"]] | None = None
    # Whether `runs` is all that it will ever ask for.
    decided: bool = True
    # The sections whose winners its runs start from, and whether it still has to wait for those.
    starts_from: tuple[str, ...] = ()
    waits: bool = False
    budget: SectionBudget | None = None
    # Finds the winners that a study names. The second argument is that key's place, for errors.
    winners: Callable[[WinnerName, str], list[WinningLine]] | None = None
    # What its tables read from outside the store, as JSON that holds the files' digests.
    inputs: list[Any] = field(default_factory=list)
    # The checks of its evaluations that the store lacks. Training waits for them.
    checks: list[CheckJob] = field(default_factory=list)
    # The data that has to be prepared before it can choose its runs, by identity.
    awaited_data: Sequence[str] = ()
    # The runs that lack an evaluation and their weights, as they would be trained again.
    retraining: list[Run] = field(default_factory=list)
    # What the user should hear before it starts, and why it cannot start at all.
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    stale: list[Stale] = field(default_factory=list)

    @property
    def first_jobs(self) -> list[str]:
        """The identities of the checks and the data that come before any of its training."""
        return [*(job.identity for job in self.checks), *self.awaited_data]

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
    def to_come(self) -> list[RunsToCome]:
        return [RunsToCome(run, 1) for run in self.missing] + self.pending

    def cost(self) -> dict[str, int]:
        """Count the section's runs and tokens. Until it is decided, these are upper bounds."""
        planned = sum(run.tokens_from_scratch for run in self.runs)
        pending = sum(run.tokens_from_scratch * times for run, times in self.pending)
        return {
            "runs": len(self.runs) + sum(times for _, times in self.pending),
            "cached": len(self.runs) - len(self.missing),
            "tokens_to_train": sum(run.tokens_to_train * times for run, times in self.to_come),
            "tokens_from_scratch": planned + pending,
        }
