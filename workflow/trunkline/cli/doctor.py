"""`trunkline doctor`, which checks a cluster through `launch/doctor.py`, and the job it sends."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.base.errors import AbsentError, warn
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.store.store import Store
from trunkline.studies.planner import make_plan


def doctor(
    profile: Annotated[Path, typer.Option(help="The profile's folder.")] = Path("profiles/slurm"),
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Send one short job that checks a cluster for the study. Exits with 1 if a check fails."""
    from trunkline.launch.doctor import examine

    study, origin = chosen_study(configfile, config)
    parts = []
    try:
        parts = list(make_plan(study, origin).sections.values())
    except AbsentError as error:
        # A site is often checked before the data is there.
        warn(f"{error}. So the site is checked for one rank.")
    jobs = [run.job for part in parts for run in [*part.runs, *(run for run, _ in part.pending)]]
    findings = list(examine(profile, Store(study.store_path), study.device, jobs))
    passed = all(finding.verdict != "FAILED" for finding in findings)
    if as_json:
        print_json({"passed": passed, "checks": [finding._asdict() for finding in findings]})
    else:
        for check, verdict, message in findings:
            print(f"{verdict:8}{check}: {message}")
    if not passed:
        raise typer.Exit(1)


def probe(folder: Path) -> None:
    """Be the doctor's job."""
    from trunkline.worker import probe

    probe.probe(folder)
