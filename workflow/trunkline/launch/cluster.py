"""What the cluster rules ask of a plan.

`ClusterLaunch` is the head's side: it groups jobs into tasks, works out their resources, and writes
a file for each task. `JobSide` answers the same rules inside a Slurm job, from that file alone.

Snakemake retries every failure alike. So a job whose failure no retry can mend ends well and writes
the cause into its receipt, and a step on the login node, which has no retries, then fails for it.
"""

import json
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trunkline.base.deadline import STOP_FILE
from trunkline.base.progress import say
from trunkline.launch import resources
from trunkline.launch.head import ALONE, LAUNCHES, HeadLaunch
from trunkline.launch.outputs import Outputs
from trunkline.launch.site import Site
from trunkline.launch.submission import ask_slurm, try_placement
from trunkline.launch.tasks import Task, Tasks
from trunkline.store.attempts import attempts
from trunkline.store.entries import write_json
from trunkline.store.waits import Reason, note_submitted, note_wait
from trunkline.studies.planner import Plan


def _task_file(launch: str, identity: str) -> Path:
    return LAUNCHES / launch / f"{identity}.task.json"


class JobSide:
    """The view from inside a cluster job, which parses the rules again but never the study."""

    # Its rules use none of these.
    outputs = Outputs()

    def _read(self, launch: str, identity: str) -> Any:
        return json.loads(_task_file(launch, identity).read_text())

    def targets(self) -> list[Path]:
        return []

    def tasks_before(self, identity: str) -> list[Path]:
        return []

    def advice(self) -> list[str]:
        return []

    def end(self) -> list[str]:
        return []

    def task_label(self, launch: str, identity: str) -> str:
        return str(self._read(launch, identity)["label"])

    def task_threads(self, launch: str, identity: str) -> int:
        return int(self._read(launch, identity)["threads"])

    def resource(self, name: str, launch: str, identity: str, attempt: int) -> Any:
        return self._read(launch, identity)["resources"].get(name)


class ClusterLaunch(HeadLaunch):
    """A launch that trains on a Slurm cluster."""

    def __init__(self, plan: Plan, site: Site) -> None:
        super().__init__(plan)
        self.site, self.tasks = site, Tasks(plan, site)
        self._take_jobs()
        # A later round's job that cannot fit the nodes is refused now, before anything trains.
        for section in plan.sections.values():
            for run, _ in section.pending:
                resources.layout(Task("train", [run.job]), site)
        self.begun = False
        self._asked: dict[tuple[str, int], dict[str, Any]] = {}

    def _take_jobs(self) -> None:
        for task in self.tasks.by_identity.values():
            resources.layout(task, self.site)
            self.jobs |= {job.identity: job for job in task.jobs}
            self._sections |= {job.identity: task.section or "" for job in task.jobs}

    def _take_round(self, section: str) -> None:
        super()._take_round(section)
        self.tasks.add_training(section, self.plan.parts[section])
        self._take_jobs()

    def begin(self, written: Collection[Path]) -> None:
        self._try_placements()
        super().begin(written)
        (self.folder / STOP_FILE).touch()
        self.begun = True
        self._asked.clear()

    def _try_placements(self) -> None:
        """Refuse a site that Slurm would, before anything is fetched or prepared."""
        if not self.asked - ALONE:
            return
        tasks = (task for task in self.tasks.by_identity.values() if task.purpose != "fetch")
        places = (resources.task_placement(task, self.plan, self.site) for task in tasks)
        for place in {str(place): place for place in places}.values():
            try_placement(place, self.site)

    def submitted(self, task: str) -> None:
        for job in self.tasks.by_identity[task].jobs:
            note_submitted(self.plan.store, job.identity)

    def waits(self, task: str, reason: Reason, cause: str) -> None:
        for job in self.tasks.by_identity[task].jobs:
            note_wait(self.plan.store, job.identity, reason, cause)

    def stopping(self, slurm_jobs: Collection[str]) -> None:
        """Ask the jobs that train to save a state, and wait until they have."""
        (self.folder / STOP_FILE).write_text("stop")
        store, give_up = self.plan.store, time.monotonic() + self.site.warning_seconds
        savers = [key for key, job in self.jobs.items() if job.saves_when_told]

        def saving() -> set[str]:
            running = (a for key in savers if store.is_locked(key) for a in attempts(store, key))
            return {a.job_id or "" for a in running if a.state == "running"} & {*slurm_jobs}

        if jobs := saving():
            say(f"{len(jobs):,} job(s) are saving their states. Press Ctrl-C again not to wait.")
            # For ranks on other nodes.
            ask_slurm("scancel", "--signal=URG", *jobs)
        while saving() and time.monotonic() < give_up:
            time.sleep(1)

    def _receipt(self, task: Task) -> Path:
        end = "fetched" if task.purpose == "fetch" else f"{task.purpose}.confirmed"
        return self.folder / f"{task.identity}.{end}"

    def _own_receipts(self, part: str) -> list[Path]:
        return [self._receipt(task) for task in self.tasks.training.get(part, [])]

    def tasks_before(self, identity: str) -> list[Path]:
        return [self._receipt(task) for task in self.tasks.by_identity[identity].after]

    def task_label(self, launch: str, identity: str) -> str:
        return self.tasks.by_identity[identity].label

    def task_threads(self, launch: str, identity: str) -> int:
        return resources.threads(self.tasks.by_identity[identity], self.site)

    def resource(self, name: str, launch: str, identity: str, attempt: int) -> Any:
        """Give one of a task's resources.

        Snakemake asks again once a job's inputs are there. By then a pilot has measured its speed,
        so that answer is the one that is kept and written to the task's file.
        """
        task = self.tasks.by_identity[identity]
        if (identity, attempt) not in self._asked:
            asked = resources.resources(task, self.plan, self.site, attempt, self.begun)
            if self.begun and not all(path.exists() for path in self.tasks_before(identity)):
                return asked.get(name)
            self._asked[identity, attempt] = asked
            budget = self.plan.sections[task.section].budget if task.section else None
            if self.begun and budget:
                budget.check_spent()
            if self.begun:
                self._write_task(task, asked)
        return self._asked[identity, attempt].get(name)

    def _write_task(self, task: Task, asked: dict[str, Any]) -> None:
        content = {
            "label": task.label,
            "jobs": [f"{job.identity}.json" for job in task.jobs],
            "threads": resources.threads(task, self.site),
            "warning_seconds": self.site.warning_seconds,
            "resources": asked,
        }
        write_json(_task_file(self.folder.name, task.identity), content)
