"""Checking a site with one short job. `worker.probe` is what that job does.

The job goes through Snakemake with the site's profile, as a study's jobs do, and is as wide as the
widest of those. Meanwhile the login node holds a lock for the job to see, and afterwards it reads
an entry that the job wrote.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trunkline.base import assets
from trunkline.base.errors import InputError
from trunkline.base.folders import WORK
from trunkline.base.progress import say
from trunkline.launch.resources import layout, placement
from trunkline.launch.site import Site, load_site
from trunkline.launch.submission import ask_slurm, try_placement
from trunkline.launch.tasks import Task
from trunkline.spec.base import Device
from trunkline.spec.training_jobs import TrainingJob
from trunkline.store.entries import DamagedEntryError, check_entry, remove_entry, write_json
from trunkline.store.store import Store
from trunkline.store.waits import Reason
from trunkline.worker import probe
from trunkline.worker.probe import Finding, Request

FOLDER_VARIABLE = "TRUNKLINE_DOCTOR"
RULES = assets.ROOT / "workflow" / "rules" / "doctor.smk"
RANK_MB = 2000
MEMORY_MB, LEAST_JOB_AGE_SECONDS, LATENCY_SECONDS = 4000, 240, 60


@dataclass(frozen=True)
class Visit:
    """The folder through which the command, the rules and the job tell each other things."""

    folder: Path

    @classmethod
    def current(cls) -> Self:
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    @property
    def receipt(self) -> Path:
        return self.folder / "probe.ended"

    def _read(self, key: str) -> Any:
        return json.loads((self.folder / "visit.json").read_text())[key]

    def site(self) -> Site:
        return load_site(Path(self._read("site")))

    def resources(self) -> dict[str, Any]:
        return dict(self._read("resources"))

    def submitted(self, task: str) -> None:
        say("the job is submitted, and takes a minute or two once it starts")

    def waits(self, task: str, reason: Reason, cause: str) -> None:
        say(cause)

    def stopping(self, slurm_jobs: Collection[str]) -> None:
        """Do nothing, since the probe's job has nothing to save."""


def _job_age() -> Iterator[Finding]:
    found = re.search(r"MinJobAge\s*= (\d+)", ask_slurm("scontrol", "show", "config"))
    if found and 0 < int(found[1]) < LEAST_JOB_AGE_SECONDS:
        words = f"Slurm forgets a job {found[1]} s after its end, which can cost it an attempt"
        advice = "Set slurm-status-command: sacct in the profile's config.yaml."
        yield Finding("status", "warning", f"{words}. {advice}")


def _submit(visit: Visit, profile: Path) -> str | None:
    """Run the job through Snakemake. If that fails, return its last words."""
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(RULES)]
    command += ["--profile", str(profile), "--workflow-profile", "none", "--retries", "0"]
    command += ["--nolock", "--slurm-init-seconds-before-status-checks", "5"]
    variables = os.environ | {FOLDER_VARIABLE: str(visit.folder)}
    log = visit.folder / "snakemake.log"
    with log.open("w") as file:
        done = subprocess.run(command, env=variables, stdout=sys.stderr, stderr=file, check=False)
    if not done.returncode:
        return None
    text = log.read_text().strip()
    if done.returncode == InputError.exit_code:
        return text.rpartition("\n")[2]
    return f"the job failed. See {log}, and the logs that it names."


def _seen_here(finding: Finding, request: Request) -> Finding:
    """Confirm the job's finding on renames, by reading on this machine what the job wrote."""
    give_up = time.monotonic() + LATENCY_SECONDS
    while finding.check == "renames" and finding.verdict == "ok":
        try:
            check_entry(probe.entry_path(request))
            break
        except DamagedEntryError:
            if time.monotonic() > give_up:
                words = "an entry that the node wrote is not here after a minute"
                advice = 'Choose a "store" that the login node and the nodes share.'
                return Finding("renames", "FAILED", f"{words}. {advice}")
            time.sleep(1)
    return finding


def _visit(visit: Visit, profile: Path, request: Request) -> Iterator[Finding]:
    store = Store(Path(request.store))
    write_json(visit.folder / probe.REQUEST, request._asdict())
    with store.lock(request.name):
        failure = _submit(visit, profile)
    if failure:
        yield Finding("submission", "FAILED", failure)
    else:
        yield Finding("submission", "ok", "a job went through Snakemake, sbatch and srun")
    written = visit.folder / probe.FINDINGS
    for fields in json.loads(written.read_text()) if written.exists() else ():
        yield _seen_here(Finding(*fields), request)
    remove_entry(probe.entry_path(request))
    if not failure:
        shutil.rmtree(visit.folder)


def examine(
    profile: Path, store: Store, device: Device, jobs: Sequence[TrainingJob]
) -> Iterator[Finding]:
    """Check the site of a profile, for a study with this store, this device and these jobs."""
    site_file = profile / "site.yaml"
    if not site_file.is_file():
        raise InputError(f"--profile: there is no {site_file}. Name a cluster's profile's folder.")
    site = load_site(site_file)
    warned_soon = site.model_copy(update={"warning_seconds": probe.WARNING_SECONDS})
    widest = max(jobs, key=lambda job: job.ranks, default=None)
    nodes, ranks = layout(Task("train", [widest]), site) if widest else (1, 1)
    compiles = any(job.may_compile for job in jobs)
    asked = placement(warned_soon, device == "cuda", nodes, ranks)
    try:
        for place in (placement(site, on_gpu=False), asked):
            try_placement(place, site)
    except InputError as error:
        yield Finding("submission", "FAILED", str(error))
        return
    memory = MEMORY_MB + RANK_MB * (ranks - 1)
    asked |= {"runtime": probe.MINUTES, "mem_mb": min(memory, site.max_memory_mb or memory)}
    name = f"doctor-{secrets.token_hex(4)}"
    visit = Visit(WORK / name)
    given = {key: value for key, value in asked.items() if value is not None}
    write_json(visit.folder / "visit.json", {"site": str(site_file), "resources": given})
    needs = (nodes * ranks, nodes, compiles)
    request = Request(str(store.root), name, device, probe.own_versions(), *needs)
    try:
        yield from _visit(visit, profile, request)
    except InputError as error:
        yield Finding("locks", "FAILED", str(error))
    yield from _job_age()
