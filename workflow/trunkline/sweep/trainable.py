"""The seam between the sweep and a kind of training.

A `Trainable` says what its lines are, and how any one run of them is made: its recipe, its job, and
where its loss is in the result. The sweep asks for runs in those terms alone, and so its grids,
pruning, budgets, fresh seeds and winners are the same for every kind. All of it is planning, which
never loads torch.

A kind has to write `recipe` and `job`. The other methods have defaults for runs that neither
continue each other nor are scored. `grids.GridTrainable` also makes the lines.
"""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.functions import ModelCode
from trunkline.plan.scoring import Scorer
from trunkline.plan.section import Handover, Run, Section
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.recipes import Recipe
from trunkline.spec.training_jobs import RunJob
from trunkline.sweep.keys import SweepKeys
from trunkline.sweep.lines import Candidate, Config, Line
from trunkline.sweep.measure import Measure, stored_score
from trunkline.sweep.search import Search

LineT = TypeVar("LineT", bound=Line)


class Trainable(abc.ABC, Generic[LineT]):
    # What a budget must at least give each line, as its refusal says.
    LEAST = "a winner"

    def __init__(self, context: Context, section: str, keys: SweepKeys) -> None:
        self.context, self.section, self.keys = context, section, keys
        self.place = context.place(section)
        self.lines: list[LineT] = []
        # The lines that only inform those. They are searched first.
        self.trials: list[LineT] = []
        # The jobs that prepare what its runs read, by identity.
        self.data: dict[str, DataJob] = {}
        # If its runs can be scored: what plans that, and the score that ranks them if any does.
        self.scorer: Scorer | None = None
        self.measure: Measure | None = None
        # The sections that it starts from, and whether its recipes still wait for their winners.
        self.starts_from: tuple[str, ...] = ()
        self.waits = False
        self.warnings: list[str] = []

    @abc.abstractmethod
    def recipe(self, line: LineT, candidate: Candidate) -> Recipe:
        """Make all that decides a run's result."""

    @abc.abstractmethod
    def job(self, line: LineT, candidate: Candidate) -> RunJob:
        """Make the job that trains it. `job_fields` has what every such job needs."""

    def job_fields(self, line: LineT, candidate: Candidate) -> dict[str, Any]:
        study = self.context.study
        return {
            "store": self.context.store.root,
            "label": self.label(line, candidate),
            "place": line.place,
            "recipe": self.recipe(line, candidate),
            "hardware": study.hardware_label,
            "checkpoint_seconds": study.checkpoint_seconds,
            "keep": study.keep,
            "tensorboard": study.tensorboard_path,
            "trackio": study.trackio,
            "mfu": study.mfu,
        }

    def loss(self, result: Mapping[str, Any]) -> float:
        """Read the loss that ranks a stored run, or NaN if it gave none."""
        return math.nan if result["loss"] is None else float(result["loss"])

    def stored_value(self, recipe: Recipe, measure: Measure | None) -> float | None:
        """Read a run's loss, or a measure as a loss: NaN if it diverged, None if it is not in."""
        identity, store, scorer = recipe.identity, self.context.store, self.scorer
        if self.waits or not store.has(identity):
            return None
        if scorer and measure:
            keys = {n: scorer.scored(n, identity, recipe).recipe.identity for n, _ in measure.parts}
            score = stored_score(store, identity, keys, measure)
            return None if score is None else measure.as_loss(score)
        return self.loss(store.read(identity).result)

    def reads(self, line: LineT, job: RunJob) -> tuple[str, ...]:
        """List the identities of the data that has to be prepared before a job."""
        return tuple(job.uses)

    # Its search.

    def can_train(self, line: LineT, config: Config) -> bool:
        """Say whether a configuration from beyond the grid can be trained, and is a new one."""
        return True

    def begin(
        self,
        line: LineT,
        search: Search,
        done: Sequence[tuple[LineT, Search]],
        opening: Callable[[LineT], Search],
    ) -> tuple[LineT, Search] | None:
        """Adapt a line's search before it starts, given those of earlier groups. None drops it."""
        return line, search

    def series(self, line: LineT, config: Config) -> str:
        """Name a configuration's runs at all horizons. A budget chooses anew if this changes."""
        return self.recipe(line, Candidate(config, 0, line.horizons[-1])).identity

    @property
    def ledger_suffix(self) -> str:
        """What tells its budget's ledger from those of the study's other sections."""
        return self.section

    # Runs that continue each other.

    def on_one_trunk(self, runs: list[Run], is_decided: bool) -> list[Run]:
        """Tell the jobs of a trunk's runs, which are in order, what they must know of the rest."""
        return runs

    def needs_no_training(self, runs: list[Run]) -> set[str]:
        """Find those of a trunk's missing runs whose result follows from one that is stored."""
        return set()

    # Its evaluations.

    def corpora(self) -> dict[str, tuple[str, DataJob]]:
        """List the data that evaluations must not occur in, with its name, by identity."""
        return {}

    def shortest_context(self) -> int | None:
        return None

    def model_code(self, run: Run) -> ModelCode | None:
        """Find the code that builds a run's model again, if that is the user's."""
        return None

    # Later stages.

    def handover(self, line: LineT, recipe: Recipe | None, place: str) -> Handover:
        """Describe the model of a line's winner. Until that is known, there is no `recipe`."""
        raise InputError(f'{place}: no run can start from those of "{self.section}"')

    # What the plan and the tables show.

    def label(self, line: LineT, candidate: Candidate) -> str:
        words = [line.name, f"horizon={candidate.horizon:g}"]
        for name, value in zip(line.axes, candidate.config, strict=True):
            if value is not None:
                words.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
        return " ".join([*filter(None, words), f"seed={candidate.seed}"])

    def counted_under(self, line: LineT, config: Config) -> str:
        """Name the row of `trunkline plan` that a configuration's runs are counted in."""
        return line.name or self.section

    def cells(self, line: LineT, config: Config) -> dict[str, Any]:
        """Give what the tables say of a configuration, beside its line's names and its record."""
        return {"settings": dict(zip(line.axes, config, strict=True))}

    def validated_on(self, line: LineT) -> object:
        """Give a value that is equal for lines whose validation losses can be compared."""
        return None

    def completed(self, section: Section) -> Section:
        """Add what only this kind has to a plan of its section."""
        return section
