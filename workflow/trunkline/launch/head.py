"""What the rules ask of a plan during one start of Snakemake.

Each launch has a folder of its own for job files and receipts. So a receipt is never left over from
another store or a dropped run, and a study that is edited cannot reach jobs that already wait.
Rules ask for receipts only of runs that the store lacks: nothing that Snakemake decides, with
`--forceall` or without, can retrain or delete a finished run.
"""

import atexit
import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trunkline.base.errors import InfrastructureError, InputError
from trunkline.base.folders import WORK
from trunkline.launch import outputs
from trunkline.launch.manifests import current_path, manifests, outdated_parts
from trunkline.spec.jobs import FinetuneJob, Job, PretrainJob, write_job
from trunkline.store.entries import write_json
from trunkline.studies.planner import Plan
from trunkline.trial import headroom

LAUNCHES = WORK / "launches"


class HeadLaunch:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.folder = LAUNCHES / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.missing = {run.identity: run for run in plan.runs if not run.cached}
        self.jobs: dict[str, Job] = {key: run.job for key, run in self.missing.items()}
        self.jobs |= plan.to_prepare
        self.asked: set[str] = set()
        # The receipts of each stage of pruning that has been reached.
        self._stages: list[list[Path]] = []
        self._written: set[str] = set()
        self._passed = 0
        parts = manifests(plan)
        self.outdated = outdated_parts(plan, parts)
        atexit.register(shutil.rmtree, self.folder.absolute(), ignore_errors=True)
        self._propose(parts)
        for part in self.outdated:
            # Snakemake compares time stamps, and this one may lie in the future. It ignores zero.
            with contextlib.suppress(FileNotFoundError):
                os.utime(current_path(part), (1, 1))

    def _propose(self, parts: dict[str, dict[str, Any]]) -> None:
        for part, manifest in parts.items():
            write_json(self.folder / f"{part}.json", manifest, indent=None)

    def threads(self, identity: str, cores: int) -> int:
        """A job that takes all of this machine's cores has the machine to itself."""
        job = self.jobs[identity]
        shares = isinstance(job, PretrainJob | FinetuneJob) and job.device == "cpu"
        return job.devices if shares else cores

    def targets(self) -> list[Path]:
        parts = [*self.plan.parts, "summary"] if self.plan.parts else []
        parts += ["published"] if self.plan.study.published else []
        files = (file for part in parts for file in outputs.outputs(part))
        return [file for file in files if outputs.has_figure(self.plan.study, file.stem)]

    def prerequisites(self, identity: str) -> list[str]:
        """A run that has a parent gets its data through that."""
        if (run := self.missing[identity]).parent:
            return [f"{self.folder}/{run.parent}.stored"]
        return [f"{self.folder}/{key}.prepared" for key in run.data if key in self.plan.to_prepare]

    def receipts(self, section: str) -> list[Path]:
        self._require(section)
        return [
            self.folder / f"{run.identity}.stored" for run in self.plan.sections[section].missing
        ]

    def settle(self, wait_for: Callable[[int], object]) -> None:
        """Take the sweep through its stages. `wait_for` raises unless that stage is over."""
        while not self.plan.decided:
            if len(self._stages) == self._passed:
                self._stages.append(self.receipts("horizon"))
            wait_for(self._passed)
            self._passed += 1
            self.plan = self.plan.advanced()
            self._take_stage()
            self._write_jobs()

    def _take_stage(self) -> None:
        for run in self.plan.sections["horizon"].missing:
            if run.identity in self.missing:
                raise InfrastructureError(
                    f"{run.job.place}: {run.job.label} has run, and is not in the store. "
                    "Start the workflow again."
                )
            self.missing[run.identity], self.jobs[run.identity] = run, run.job

    def stage_receipts(self, stage: int) -> list[Path]:
        return self._stages[stage]

    def outlook(self) -> str:
        """What a list of jobs leaves out."""
        sweep = self.plan.sections["horizon"]
        cost = sweep.cost()
        return (
            f"The sweep's next stage has {len(sweep.missing):,} runs, whose results choose the "
            f"rest. In all, at most {cost['runs'] - cost['cached']:,} runs and "
            f"{cost['tokens_to_train']:,} tokens are left to train."
        )

    def advice(self) -> Iterator[str]:
        """What the searches over settings have found."""
        section = self.plan.sections.get("oom") if "oom" in self.asked else None
        for identity, names in section.rows if section else ():
            if "headroom_percent" in names and self.plan.store.has(identity):
                record = self.plan.store.read(identity)
                rows = headroom.judged(record.recipe, record.result, names["headroom_percent"])
                yield f"{names['configuration']}: {headroom.advice(rows)}."

    def proposal(self, part: str) -> Path:
        """The manifest that a part should have."""
        self._require(part)
        self.asked.add(part)
        return self.folder / f"{part}.json"

    def _require(self, part: str) -> None:
        if part in outputs.SECTIONS and part not in self.plan.parts:
            raise InputError(f'{self.plan.origin}: this target needs the "{part}" section')

    def begin(self) -> None:
        """Called once Snakemake holds its lock and is about to run jobs."""
        cleared = self.outdated & {"published"} & self.asked
        if self.asked - {"published"}:
            self._write_jobs()
            absent = set(outputs.SECTIONS) - set(self.plan.parts)
            cleared |= absent | (self.outdated - {"published"})
        # What another study left must not pass for this one's, even if this launch then fails.
        for part in cleared:
            for path in (current_path(part), *outputs.outputs(part)):
                path.unlink(missing_ok=True)

    def _write_jobs(self) -> None:
        if self.plan.unpinned:
            raise InputError(
                f"{self.plan.origin}: cannot run until {', '.join(sorted(self.plan.unpinned))} is "
                'pinned. Run `trunkline plan` where the Hub can be reached, or give a "revision".'
            )
        sweep = self.plan.sections.get("horizon")
        if sweep and sweep.budget and "horizon" in self.asked:
            sweep.budget.check(sweep)
        self.plan.store.create()
        self._propose(manifests(self.plan))  # A new store has an id only now.
        for identity in self.jobs.keys() - self._written:
            write_job(self.folder / f"{identity}.json", self.jobs[identity])
            self._written.add(identity)
