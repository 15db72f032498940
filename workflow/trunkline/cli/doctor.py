"""`trunkline doctor`, and the job that it sends."""

from pathlib import Path
from typing import Annotated

import typer

from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.store.store import Store


def doctor(
    profile: Annotated[Path, typer.Option(help="The profile's folder.")] = Path("profiles/slurm"),
    configfile: ConfigFiles = None,
    config: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Send one short job that checks a cluster for the study. Exits with 1 if a check fails."""
    from trunkline.launch.doctor import examine

    study, _ = chosen_study(configfile, config)
    findings = list(examine(profile, Store(study.store_path), study.device))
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
