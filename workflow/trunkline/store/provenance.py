"""Where and with what a result was made: the host, the device, the commit and the libraries.

`provenance` collects these for a record or a saved state. It adds what the job's file watcher saw a
user's code look at, by which planning can tell that a result is stale. None of it is part of an
identity.
"""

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
# Raise this when a policy comes to choose other runs, so that a search that has begun can keep its
# path. See `migrations.search_rules`.
SEARCH_RULES = 2


class Provenance(TypedDict):
    finished: str
    # When the weights were first made, if the run was trained again to the same ones.
    first_finished: NotRequired[str]
    # The libraries' versions, with Python's.
    libraries: dict[str, str]
    commit: str | None
    device_name: str
    host: str
    # The id of the Slurm job.
    job_id: str | None
    # The variables that steered allocators and kernels.
    variables: NotRequired[dict[str, str]]
    # The jobs that trained the state that this one went on from, each with its last `step`.
    earlier: NotRequired[list["Provenance"]]
    step: NotRequired[int]
    # The run that a state or a base model's score came from, since no recipe of theirs says so.
    made_from: NotRequired[list[str]]
    # What a user's code has learnt beside its identity. See `watch.observed`.
    observed: NotRequired[dict[str, str]]
    # The version of the rules by which searches chose their runs at the time. The first has none.
    search_rules: NotRequired[int]


def versions(names: Iterable[str]) -> dict[str, str]:
    """Find the installed versions of these libraries, without importing any."""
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
    """Find the versions that this process runs with, once."""
    return {"python": platform.python_version(), **versions(LIBRARIES)}


def observed_so_far() -> dict[str, str]:
    """Read what this job's file watchers have noted. A null for a key takes its note back."""
    folder = os.environ.get(ATTEMPT_VARIABLE)
    paths = Path(folder).glob("observed-*.jsonl") if folder else ()
    # A line without its end is still being written.
    notes = [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]
    taken_back = {key for key, value in notes if value is None}
    return {key: value for key, value in sorted(notes, key=str) if key not in taken_back}


def all_observed(made: Provenance) -> dict[str, str]:
    """Merge the file watchers' notes from all the jobs that made a result."""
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
        "search_rules": SEARCH_RULES,
    }
    if made_from:
        made["made_from"] = list(made_from)
    if observed := observed_so_far():
        made["observed"] = observed
    return made
