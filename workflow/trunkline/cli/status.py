"""`trunkline status`."""

from collections import Counter
from typing import Any, TypedDict

import typer

from trunkline.base.progress import time_left
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.plan.section import Section
from trunkline.spec.jobs import Job, PretrainJob
from trunkline.store.attempts import attempts
from trunkline.store.store import Store
from trunkline.store.waits import current_wait
from trunkline.studies.planner import make_plan

# A job in one of these states gets a line of its own.
SHOWN = ("running", "failed")
# A job's state, from that of its last attempt.
FROM_ATTEMPT = {"running": "running", "failed": "failed", "killed": "failed"}


class JobStatus(TypedDict):
    identity: str
    label: str
    state: str
    attempts: int
    device_hours: float
    # These are of its last attempt, and None for a job that is done or has not been tried.
    # The cause can also be what Slurm did with it since.
    progress: dict[str, Any] | None
    cause: str | None
    log: str | None
    host: str | None
    job_id: str | None


class SectionStatus(TypedDict):
    done: int
    running: int
    failed: int
    waiting: int
    # Of those that are done, the runs that have an evaluation yet to be scored.
    to_score: int
    device_hours: float
    jobs: list[JobStatus]


def _job_status(store: Store, job: Job, done: bool) -> JobStatus:
    tried = attempts(store, job.identity)
    last = vars(tried[-1]) if tried and not done else {}
    state = "done" if done else FROM_ATTEMPT.get(last.get("state", ""), "waiting")
    wait = None if state in ("done", "running") else current_wait(store, job.identity)
    if wait:
        state, last = "failed" if wait.reason == "rejected" else "waiting", {"cause": wait.cause}
    return JobStatus(
        identity=job.identity,
        label=job.label,
        state=state,
        attempts=len(tried),
        device_hours=sum(attempt.device_hours for attempt in tried),
        progress=last.get("progress"),
        cause=last.get("cause"),
        log=last.get("log"),
        host=last.get("host"),
        job_id=last.get("job_id"),
    )


def _section_status(store: Store, section: Section) -> SectionStatus:
    """The status of a section's runs. Its other jobs are listed only while they matter."""
    runs = [_job_status(store, run.job, run.cached) for run in section.runs]
    pilots = (run.job.as_pilot() for run in section.runs if isinstance(run.job, PretrainJob))
    preliminary: dict[str, Job] = {job.identity: job for job in pilots}
    preliminary |= section.data
    before = [_job_status(store, job, section.is_finished) for job in preliminary.values()]
    scoring = (job for run in section.runs for job in run.scoring.jobs)
    others: list[Job] = [*section.checks, *scoring]
    before += [_job_status(store, job, False) for job in others]
    counts = Counter(run["state"] for run in runs)
    return SectionStatus(
        done=counts["done"],
        running=counts["running"],
        failed=counts["failed"],
        waiting=counts["waiting"],
        to_score=len(section.to_score),
        device_hours=sum(job["device_hours"] for job in runs + before),
        jobs=[job for job in before if job["state"] in SHOWN or job["cause"]] + runs,
    )


def _line(job: JobStatus) -> str:
    where = f"job {job['job_id']} on {job['host']}" if job["job_id"] else f"on {job['host']}"
    line = f"  {job['state']:8}{job['identity'][:12]}  {job['label']}"
    if job["host"]:
        line += f" ({where})"
    if job["state"] == "failed":
        return f"{line}\n{'':10}{job['cause']}\n{'':10}log: {job['log'] or 'none'}"
    at = job["progress"]
    if not at:
        return f"{line}: starting"
    return f"{line}: {at['unit']} {at['done']:,}/{at['total']:,}, {time_left(at['seconds_left'])}"


def _print_section(name: str, section: SectionStatus, unit: str) -> None:
    print(
        f"{name}: {section['done']:,} done, {section['running']:,} running, "
        f"{section['failed']:,} failed, {section['waiting']:,} waiting; "
        f"{section['device_hours']:.3g} {unit}-hours in all attempts"
    )
    if section["to_score"]:
        print(f"  {section['to_score']:,} of those that are done have yet to be scored")
    for job in section["jobs"]:
        if job["state"] in SHOWN:
            print(_line(job))
    causes = Counter(job["cause"] for job in section["jobs"] if job["state"] == "waiting")
    for cause, count in causes.items():
        if cause:
            print(f"  waiting {count:,} {'job' if count == 1 else 'jobs'}: {cause}")


def status(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Show what is done, running, failed and waiting. Exits with 1 if anything has failed."""
    plan = make_plan(*chosen_study(configfile, config))
    report = {name: _section_status(plan.store, part) for name, part in plan.sections.items()}
    if as_json:
        print_json(report)
    else:
        for name, section in report.items():
            _print_section(name, section, "GPU" if plan.study.device == "cuda" else "CPU")
    if any(job["state"] == "failed" for section in report.values() for job in section["jobs"]):
        raise typer.Exit(1)
