"""Where and with what a result was made."""

import functools
import json
import os
import platform
import subprocess
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NotRequired, TypedDict

from trunkline.base import assets, steering
from trunkline.base.errors import InputError
from trunkline.store.installed import version_of

LIBRARIES = ("trunkline", "torch", "transformers", "tokenizers", "numpy")
# Names the folder that the processes of the present attempt share.
ATTEMPT_VARIABLE = "TRUNKLINE_ATTEMPT"


class Provenance(TypedDict):
    finished: str
    # Of a run that was trained again to the same weights: when they were first made.
    first_finished: NotRequired[str]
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
    # Of a state or a base model's score, which have no recipe to say so: the run that it came from.
    made_from: NotRequired[list[str]]
    # What a user's code has learnt beside its identity. See `watch.observed`.
    observed: NotRequired[dict[str, str]]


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


def observed_so_far() -> dict[str, str]:
    """What the watches of this job's processes have noted. A later null takes a note back."""
    folder = os.environ.get(ATTEMPT_VARIABLE)
    paths = Path(folder).glob("observed-*.jsonl") if folder else ()
    # A line without its end is still being written.
    notes = [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]
    taken_back = {key for key, value in notes if value is None}
    return {key: value for key, value in sorted(notes, key=str) if key not in taken_back}


def all_observed(made: Provenance) -> dict[str, str]:
    """What was observed in any of the jobs that made something."""
    jobs = (made, *made.get("earlier", []))
    return {key: value for job in jobs for key, value in job.get("observed", {}).items()}


def first_finished(made: Provenance) -> str:
    return made.get("first_finished", made["finished"])


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def provenance(device_name: str, made_from: Sequence[str] = ()) -> Provenance:
    made: Provenance = {
        "finished": now(),
        "libraries": dict(_loaded_versions()),
        "commit": _commit(),
        "device_name": device_name,
        "host": platform.node(),
        "job_id": os.environ.get("SLURM_JOB_ID"),
        "variables": steering.inherited(steering.ON_A_GPU),
    }
    if made_from:
        made["made_from"] = list(made_from)
    if observed := observed_so_far():
        made["observed"] = observed
    return made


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
