"""`trunkline status`."""

from collections import Counter
from typing import Any

import typer

from trunkline.base.progress import time_left
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.plan.section import Section
from trunkline.spec.jobs import Job, PretrainJob
from trunkline.store.attempts import attempts
from trunkline.store.store import Store
from trunkline.studies.planner import make_plan

STATES = ("done", "running", "failed", "waiting")
# A job's state, from that of its last attempt.
FROM_ATTEMPT = {"running": "running", "failed": "failed", "killed": "failed"}


def _job_status(store: Store, job: Job, done: bool) -> dict[str, Any]:
    tried = attempts(store, job.identity)
    last = vars(tried[-1]) if tried and not done else {}
    return {
        "identity": job.identity,
        "label": job.label,
        "state": "done" if done else FROM_ATTEMPT.get(last.get("state", ""), "waiting"),
        "attempts": len(tried),
        "device_hours": sum(attempt.device_hours for attempt in tried),
        **{key: last.get(key) for key in ("progress", "cause", "log", "host", "job_id")},
    }


def _section_status(store: Store, section: Section) -> dict[str, Any]:
    runs = [_job_status(store, run.job, run.cached) for run in section.runs]
    pilots = (run.job.as_pilot() for run in section.runs if isinstance(run.job, PretrainJob))
    preliminary: dict[str, Job] = {job.identity: job for job in pilots}
    preliminary |= section.data
    before = [_job_status(store, job, not section.missing) for job in preliminary.values()]
    counts = Counter(run["state"] for run in runs)
    return {state: counts[state] for state in STATES} | {
        "device_hours": sum(job["device_hours"] for job in runs + before),
        "jobs": [job for job in before if job["state"] in ("running", "failed")] + runs,
    }


def _line(job: dict[str, Any]) -> str:
    where = f"job {job['job_id']} on {job['host']}" if job["job_id"] else f"on {job['host']}"
    line = f"  {job['state']:8}{job['identity'][:12]}  {job['label']} ({where})"
    if job["state"] == "failed":
        return f"{line}\n{'':10}{job['cause']}\n{'':10}log: {job['log'] or 'none'}"
    if not (at := job["progress"]):
        return f"{line}: starting"
    return f"{line}: {at['unit']} {at['done']:,}/{at['total']:,}, {time_left(at['seconds_left'])}"


def status(
    configfile: ConfigFiles = None, config: Overrides = None, as_json: AsJson = False
) -> None:
    """Show what is done, running, failed and waiting. Exits with 1 if anything has failed."""
    plan = make_plan(*chosen_study(configfile, config))
    report = {name: _section_status(plan.store, part) for name, part in plan.sections.items()}
    unit = "GPU" if plan.study.device == "cuda" else "CPU"
    if as_json:
        print_json(report)
    for name, section in ({} if as_json else report).items():
        counts = ", ".join(f"{section[state]:,} {state}" for state in STATES)
        print(f"{name}: {counts}; {section['device_hours']:.3g} {unit}-hours in all attempts")
        for job in section["jobs"]:
            if job["state"] in ("running", "failed"):
                print(_line(job))
    if any(job["state"] == "failed" for section in report.values() for job in section["jobs"]):
        raise typer.Exit(1)
