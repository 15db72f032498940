"""A plan as cluster jobs. A task is what one does: prepare data, pilot, or train some runs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from trunkline.launch.site import Site
from trunkline.plan.section import Run, Section, chains
from trunkline.spec.base import digest
from trunkline.spec.jobs import DataJob, FetchJob, Job, PretrainJob
from trunkline.spec.recipes import Dataset, HubSource, Rows
from trunkline.studies.planner import Plan


@dataclass(frozen=True)
class Task:
    stage: Literal["fetch", "prepare", "pilot", "train"]
    jobs: list[Job]
    # The tasks that must have succeeded first.
    after: list["Task"] = field(default_factory=list, repr=False)
    # What it trains, or for a pilot the run that it tries out.
    runs: list[Run] = field(default_factory=list, repr=False)
    section: str | None = None

    @property
    def identity(self) -> str:
        identities = [job.identity for job in self.jobs]
        return digest(identities) if len(identities) > 1 else identities[0]

    @property
    def label(self) -> str:
        more = f" and {len(self.jobs) - 1} more" if len(self.jobs) > 1 else ""
        verb = "train " if self.stage == "train" else ""
        return f"{verb}{self.jobs[0].label}{more}"


def bundles(runs: list[Run], size: int) -> Iterator[list[Run]]:
    """Group runs into jobs of at most `size`.

    A job has whole trunks, or a piece of one. Any other mix makes trunks wait on each other.
    """
    together: list[Run] = []
    for chain in chains(runs):
        if len(chain) > size:
            yield from (chain[first : first + size] for first in range(0, len(chain), size))
            continue
        if len(together) + len(chain) > size:
            yield together
            together = []
        together += chain
    if together:
        yield together


class Tasks:
    """The tasks of a plan, each with those that it waits for."""

    def __init__(self, plan: Plan, site: Site) -> None:
        self.site = site
        self.by_identity: dict[str, Task] = {}
        # The task that makes each run or piece of data.
        self._makes: dict[str, Task] = {}
        for identity, job in plan.to_prepare.items():
            self._makes[identity] = self._add(Task("prepare", [job], self._fetches(job)))
        # The latest stage of each section.
        self.training: dict[str, list[Task]] = {}
        for name, section in plan.sections.items():
            self.add_training(name, section)

    def _add(self, task: Task) -> Task:
        return self.by_identity.setdefault(task.identity, task)

    def _fetches(self, job: Job) -> list[Task]:
        """The tasks that fetch what a job reads. Compute nodes often have no network."""
        sources: list[object] = []
        if isinstance(job, DataJob):
            if isinstance(job.recipe.corpus, Dataset | Rows) and not job.folder:
                return [self._add(Task("fetch", [job.as_fetch()]))]
            sources = [job.recipe.tokenizer]
        else:
            sources = [*job.hub_models]
        return [
            self._add(
                Task("fetch", [FetchJob.of(job, source, weights=not isinstance(job, DataJob))])
            )
            for source in sources
            if isinstance(source, HubSource)
        ]

    def _made_first(self, run: Run) -> list[Task]:
        return [self._makes[key] for key in (*run.data, run.parent) if key in self._makes]

    def _pilots(self, name: str, run: Run) -> list[Task]:
        if not (self.site.pilot and isinstance(run.job, PretrainJob)) or run.job.recipe.trainer:
            return []
        data = [self._makes[key] for key in run.data if key in self._makes]
        return [self._add(Task("pilot", [run.job.as_pilot()], data, [run], name))]

    def _add_bundle(self, name: str, runs: list[Run]) -> Task:
        after: dict[str, Task] = {}
        for run in runs:
            before = self._made_first(run) + self._pilots(name, run) + self._fetches(run.job)
            after |= {task.identity: task for task in before}
        task = self._add(Task("train", [run.job for run in runs], list(after.values()), runs, name))
        self._makes |= {run.identity: task for run in runs}
        return task

    def add_training(self, name: str, section: Section) -> None:
        """Make the tasks for a section's missing runs, in place of those of its last stage."""
        self.training[name] = []
        # A job has one set of resources, so only runs with equal ranks can share one.
        for _, alike in itertools.groupby(section.missing, lambda run: run.job.ranks):
            for runs in bundles(list(alike), self.site.runs_per_job):
                self.training[name].append(self._add_bundle(name, runs))
