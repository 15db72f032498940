"""`trunkline status`: which of a study's jobs are done, running, failed or waiting.

The study is planned again, and each job's state is read from the store: its result, its last
attempt, and any note on why Slurm has not taken it. So it needs no running Snakemake. With
`--watch` it repeats that, and also shows the leading runs.
"""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, TypedDict

import typer

from trunkline.base.errors import InputError
from trunkline.base.progress import time_left
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    by_stage,
    print_json,
    study_in_hand,
)
from trunkline.plan.cost import estimate
from trunkline.plan.kind import stage_of_part
from trunkline.plan.section import Section
from trunkline.spec.jobs import Job
from trunkline.store.attempts import Attempt, all_attempts, attempts
from trunkline.store.store import Store
from trunkline.store.waits import current_wait
from trunkline.studies.kinds import kind_of
from trunkline.studies.planner import Plan, make_plan
from trunkline.studies.study import Study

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
    # The runs that are done and have an evaluation yet to be scored.
    to_score: int
    device_hours: float
    # An estimate, if as many jobs go on running as do now. None while none does.
    seconds_left: float | None
    jobs: list[JobStatus]


Report = dict[str, SectionStatus]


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


def _seconds_left(store: Store, section: Section, runs: list[JobStatus]) -> float | None:
    """Estimate the time left: the remaining work, shared among the jobs that run now.

    A running job counts with the time that it reports, and any other with the plan's estimate.
    """
    running = {job["identity"]: job["progress"] for job in runs if job["state"] == "running"}
    if not running:
        return None
    own = {key: at["seconds_left"] for key, at in running.items() if at and at["unit"] == "step"}
    seconds = 0.0
    for run, times in section.to_come:
        # The progress of a pair is that of one arm.
        left = own.get(run.identity) if run.job.last_step else None
        seconds += times * estimate(store, run, section).seconds if left is None else left
    return seconds / len(running)


def _section_status(store: Store, section: Section, tried: list[Attempt]) -> SectionStatus:
    """Gather the status of a section's runs. Its other jobs are listed only while they matter.

    `tried` has the attempts that the study has made for it, also at runs that it no longer has.
    """
    runs = [_job_status(store, run.job, run.cached) for run in section.runs]
    pilots = filter(None, (run.job.as_pilot() for run in section.runs))
    preliminary: dict[str, Job] = {job.identity: job for job in pilots}
    preliminary |= section.data
    before = [_job_status(store, job, section.is_finished) for job in preliminary.values()]
    scoring = (job for run in section.runs for job in run.scoring.jobs)
    others: list[Job] = [*section.checks, *scoring]
    before += [_job_status(store, job, False) for job in others]
    counts = Counter(run["state"] for run in runs)
    listed = {job["identity"] for job in runs + before}
    earlier = sum(attempt.device_hours for attempt in tried if attempt.identity not in listed)
    return SectionStatus(
        done=counts["done"],
        running=counts["running"],
        failed=counts["failed"],
        waiting=counts["waiting"],
        to_score=len(section.to_score),
        device_hours=sum(job["device_hours"] for job in runs + before) + earlier,
        seconds_left=_seconds_left(store, section, runs),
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


def _section_lines(name: str, section: SectionStatus, unit: str) -> Iterator[str]:
    yield (
        f"{name}: {section['done']:,} done, {section['running']:,} running, "
        f"{section['failed']:,} failed, {section['waiting']:,} waiting; "
        f"{round(section['device_hours'], 4):.3g} {unit}-hours in all attempts"
    )
    if section["seconds_left"] is not None:
        yield f"  about {time_left(section['seconds_left'])}, with as many jobs as run now"
    if section["to_score"]:
        yield f"  {section['to_score']:,} of those that are done have yet to be scored"
    yield from (_line(job) for job in section["jobs"] if job["state"] in SHOWN)
    causes = Counter(job["cause"] for job in section["jobs"] if job["state"] == "waiting")
    for cause, count in causes.items():
        if cause:
            yield f"  waiting {count:,} {'job' if count == 1 else 'jobs'}: {cause}"


def _leaders(plan: Plan, name: str) -> list[str]:
    find = kind_of(name).leaders
    finished = plan.finished(name) if find else []
    return list(find(plan.store, finished)) if find and finished else []


def _report(plan: Plan) -> Report:
    own = [attempt for attempt in all_attempts(plan.store) if attempt.root == plan.context.root]
    return {
        name: _section_status(plan.store, part, [each for each in own if each.section == name])
        for name, part in plan.sections.items()
    }


def _text(plan: Plan, report: Report, with_leaders: bool = False) -> str:
    lines: list[str] = []
    for name, section in report.items():
        lines += _section_lines(
            stage_of_part(name), section, "GPU" if plan.study.device == "cuda" else "CPU"
        )
        if not plan.sections[name].decided:
            lines.append("  further runs will be chosen from these, and some may be stored already")
        if with_leaders:
            lines += [f"  leading {leader}" for leader in _leaders(plan, name)]
    return "\n".join(lines)


def _has(report: Report, state: str) -> bool:
    return any(job["state"] == state for section in report.values() for job in section["jobs"])


def _watch(study: Study, origin: str, seconds: float) -> Report:
    """Show the status again and again, until the study is finished or has stopped at a failure."""
    from rich.console import Console

    has_run = False
    while True:
        plan = make_plan(study, origin)
        report = _report(plan)
        text = _text(plan, report, with_leaders=True)
        # Where the output is no terminal, this does nothing.
        Console().clear()
        print(f"{origin} at {time.strftime('%H:%M:%S')}\n{text}\n", flush=True)
        # A failure from before the watch may be about to be tried again.
        has_stopped = has_run and _has(report, "failed") and not _has(report, "running")
        if has_stopped or plan.is_finished:
            return report
        has_run |= _has(report, "running")
        time.sleep(seconds)


def status(
    configfile: ConfigFiles = None,
    config: Overrides = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Go on until the study ends, and show the leaders.")
    ] = False,
    every: Annotated[float, typer.Option(min=0.1, help="With --watch, seconds between looks.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show what is done, running, failed and waiting. Exits with 1 if anything has failed."""
    study, origin = study_in_hand(configfile, config)
    if watch and as_json:
        raise InputError("give --watch or --json, not both")
    if watch:
        report = _watch(study, origin, every)
    else:
        plan = make_plan(study, origin)
        report = _report(plan)
        if as_json:
            print_json(by_stage(report))
        else:
            print(_text(plan, report))
    if _has(report, "failed"):
        raise typer.Exit(1)
