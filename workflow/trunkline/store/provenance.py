"""Where and with what a result was made."""

import functools
import os
import platform
import subprocess
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import NotRequired, TypedDict

from trunkline.base import assets, steering
from trunkline.base.errors import InputError
from trunkline.store.installed import version_of

LIBRARIES = ("trunkline", "torch", "transformers", "tokenizers", "numpy")


class Provenance(TypedDict):
    finished: str
    # Their versions, with Python's.
    libraries: dict[str, str]
    commit: str | None
    device_name: str
    host: str
    # Slurm's.
    job_id: str | None
    # The variables that steered allocators and kernels.
    variables: NotRequired[dict[str, str]]
    # The jobs that trained the state that this one went on from, each with its last `step`.
    earlier: NotRequired[list["Provenance"]]
    step: NotRequired[int]


def versions(names: Iterable[str]) -> dict[str, str]:
    """Installed versions, found without importing anything."""
    return {name: version_of(name) for name in names}


def check_versions(planned: dict[str, str], installed: dict[str, str], place: str) -> None:
    """Refuse a job whose identity names other versions than it has, as after days in a queue."""
    if planned != installed:
        raise InputError(
            f"{place}: planned for {planned}, but this job has {installed}. "
            "Plan and run in the same environment."
        )


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":", 1)[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


@functools.cache
def _commit() -> str | None:
    # An installed wheel may lie inside somebody else's repository.
    if not (assets.ROOT / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=assets.ROOT, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None


@functools.cache
def _loaded_versions() -> dict[str, str]:
    """The versions that this process runs with."""
    return {"python": platform.python_version(), **versions(LIBRARIES)}


def provenance(device_name: str) -> Provenance:
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "libraries": dict(_loaded_versions()),
        "commit": _commit(),
        "device_name": device_name,
        "host": platform.node(),
        "job_id": os.environ.get("SLURM_JOB_ID"),
        "variables": steering.inherited(steering.ON_A_GPU),
    }


def unknown_origin(step: int) -> Provenance:
    """For a state that does not say where it was made, as those of the first release do not."""
    return Provenance(
        finished="",
        libraries={},
        commit=None,
        device_name="unknown",
        host="",
        job_id=None,
        step=step,
    )
