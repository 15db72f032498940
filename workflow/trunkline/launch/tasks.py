"""A plan as tasks, each of which is one job of the cluster rules.

A task fetches from the Hub, prepares data, times a pilot, or trains or scores some runs, and lists
the tasks that must succeed before it. Fetching is a task of its own because compute nodes often
have no network. A large corpus is tokenized by several tasks, and up to `runs_per_job` runs share
one.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from trunkline.data import blocks
from trunkline.launch.site import Site
from trunkline.plan.section import Run, Section, chains, scoring_bundles
from trunkline.spec.base import digest
from trunkline.spec.data_jobs import DataJob, FetchJob
from trunkline.spec.jobs import Job
from trunkline.spec.recipes import Dataset, HarnessTasks, HubSource, Rows
from trunkline.spec.scoring_jobs import CheckJob
from trunkline.studies.planner import Plan

# Four CPUs tokenize this much in about five minutes.
BYTES_FOR_A_JOB, MOST_PREPARING_JOBS = 2 * 10**9, 32


@dataclass(frozen=True)
class Task:
    purpose: Literal["fetch", "prepare", "pilot", "train", "score"]
    jobs: list[Job]
    # The tasks that must have succeeded first.
    after: list["Task"] = field(default_factory=list, repr=False)
    # What it trains or scores, or for a pilot the run that it tries out.
    runs: list[Run] = field(default_factory=list, repr=False)
    section: str | None = None

    @property
    def identity(self) -> str:
        identities = [job.identity for job in self.jobs]
        return digest(identities) if len(identities) > 1 else identities[0]

    @property
    def label(self) -> str:
        more = f" and {len(self.runs) - 1} more" if len(self.runs) > 1 else ""
        verb = "train " if self.purpose == "train" else ""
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


def _is_on_the_hub(job: DataJob) -> bool:
    corpus = job.recipe.corpus
    if isinstance(corpus, HarnessTasks):
        return bool(corpus.datasets)
    return isinstance(corpus, Dataset | Rows) and not job.folder


def preparing_jobs(job: DataJob, site: Site) -> int:
    """Count the jobs among which the tokenizing of a corpus is divided."""
    if not job.is_sharded:
        return 1
    count = site.prepare_jobs or min(MOST_PREPARING_JOBS, math.ceil(job.bytes / BYTES_FOR_A_JOB))
    return min(count, math.ceil(job.bytes / blocks.BLOCK_BYTES))


class Tasks:
    """The tasks of a plan, each with those that it waits for."""

    def __init__(self, plan: Plan, site: Site) -> None:
        self.site = site
        self.by_identity: dict[str, Task] = {}
        # The task that makes each run or piece of data.
        self._makes: dict[str, Task] = {}
        for identity, job in plan.to_prepare.items():
            self._makes[identity] = self._add(self._preparation(job))
        # The latest round of each section.
        self.training: dict[str, list[Task]] = {}
        for name, section in plan.sections.items():
            self.add_training(name, section)

    def _add(self, task: Task) -> Task:
        return self.by_identity.setdefault(task.identity, task)

    def _preparation(self, job: DataJob | CheckJob) -> Task:
        if isinstance(job, DataJob) and job.recipe.is_items and _is_on_the_hub(job):
            # Reading items is all fetching.
            return Task("fetch", [job])
        before = self._made_first(job.uses) + self._fetches(job)
        if isinstance(job, DataJob) and (count := preparing_jobs(job, self.site)) > 1:
            if not _is_on_the_hub(job):
                before = [self._add(Task("prepare", [job.as_fetch()], before))]
            parts = (job.as_part(number, count) for number in range(count))
            before = [self._add(Task("prepare", [part], before)) for part in parts]
        return Task("prepare", [job], before)

    def _data_fetches(self, job: DataJob) -> list[Task]:
        """Add the tasks that fetch a corpus and its tokenizer.

        Fetching a dataset's text also makes its tokenizer.
        """
        remote = [data for data in (job, job.tokenizer_corpus) if data and _is_on_the_hub(data)]
        # Fetching a stream makes the tokenizer that it borrows too, and fetching rows does not.
        remote = remote[:1] if job.recipe.kind == "stream" else remote
        tasks = [self._add(Task("fetch", [data.as_fetch()])) for data in remote]
        return tasks or self._hub_fetches(job, [job.recipe.tokenizer], weights=False)

    def _hub_fetches(self, job: Job, sources: Iterable[object], weights: bool) -> list[Task]:
        from_the_hub = (source for source in sources if isinstance(source, HubSource))
        return [self._add(Task("fetch", [FetchJob.of(job, s, weights)])) for s in from_the_hub]

    def _fetches(self, job: Job) -> list[Task]:
        """Add the tasks that fetch what a job reads. Compute nodes often have no network."""
        if isinstance(job, DataJob):
            return self._data_fetches(job)
        tasks = self._hub_fetches(job, job.tokenizers, weights=False)
        return tasks + self._hub_fetches(job, job.hub_models, weights=True)

    def _made_first(self, identities: Iterable[str | None]) -> list[Task]:
        return [self._makes[key] for key in identities if key in self._makes]

    def _pilots(self, name: str, run: Run) -> list[Task]:
        pilot = run.job.as_pilot() if self.site.pilot else None
        if pilot is None:
            return []
        return [self._add(Task("pilot", [pilot], self._made_first(run.data), [run], name))]

    def _add_bundle(self, name: str, runs: list[Run], checks: list[Task]) -> Task:
        """Add the task that trains and scores these runs, or only scores them if stored."""
        jobs = [job for run in runs for job in run.jobs]
        before = list(checks)
        for run in runs:
            before += self._made_first([*run.needs, run.parent])
            if not run.cached:
                before += self._pilots(name, run)
        before += [task for job in jobs for task in self._fetches(job)]
        after = list({task.identity: task for task in before}.values())
        task = self._add(Task("score" if runs[0].cached else "train", jobs, after, runs, name))
        self._makes |= {run.identity: task for run in runs}
        return task

    def add_training(self, name: str, section: Section) -> None:
        """Make the tasks for what a section's runs lack, in place of those of its last round."""
        checks = self._made_first(section.first_jobs)
        tasks = [self._add_bundle(name, runs, []) for runs in scoring_bundles(section.to_score)]
        # A job has one set of resources, so only runs with equal ranks can share one.
        for _, alike in itertools.groupby(section.missing, lambda run: run.job.ranks):
            for runs in bundles(list(alike), self.site.runs_per_job):
                tasks.append(self._add_bundle(name, runs, checks))
        self.training[name] = tasks + checks
