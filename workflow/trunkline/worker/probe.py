"""The job of `trunkline doctor`: it looks at its node, and leaves what it finds in a folder."""

import json
import platform
import time
from pathlib import Path
from typing import NamedTuple

from trunkline.base import deadline
from trunkline.base.errors import TrunklineError, first_line
from trunkline.store.entries import check_entry, new_entry, write_json
from trunkline.store.provenance import LIBRARIES, versions
from trunkline.store.store import Store
from trunkline.watch.watcher import PYTHON_ONLY, kernel_watches

REQUEST, FINDINGS = "request.json", "findings.json"
# The warning is due 45 seconds into the job's four minutes, and Slurm can be a minute late with it.
MINUTES, WARNING_SECONDS, WAIT_SECONDS = 4, 195, 150


class Request(NamedTuple):
    store: str
    # The name of a lock that the login node holds, and of an entry that the job is to write.
    name: str
    device: str
    versions: dict[str, str]


class Finding(NamedTuple):
    check: str
    # "ok", "warning" or "FAILED".
    verdict: str
    message: str


def own_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **versions(LIBRARIES)}


def entry_path(request: Request) -> Path:
    return Path(request.store, request.name)


def _python(request: Request) -> Finding:
    found = own_versions()
    if found == request.versions:
        return Finding("python", "ok", f"{platform.node()} has Python {found['python']}, as here")
    words = f"the node has {found}, and this machine {request.versions}"
    return Finding("python", "FAILED", f"{words}. Install where the nodes see the same files.")


def _device(request: Request) -> Finding:
    try:
        import torch

        from trunkline.train.device import device_name, open_device

        device = open_device("cuda" if request.device == "cuda" else "cpu", 1, "the job")
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).sum().item()
    except Exception as error:  # A driver or a build that does not fit fails in many ways.
        advice = "Check gpu_partition and gpu_flag, and that torch is built for the node's driver."
        return Finding("device", "FAILED", f"{first_line(error)} {advice}")
    return Finding("device", "ok", f"torch computes on {device_name(device)}")


def _locks(request: Request) -> Finding:
    store = Store(Path(request.store))
    advice = "Put the store where flock works across nodes: on NFS 4, or Lustre mounted with flock."
    try:
        with store.lock(f"{request.name}-node"):
            is_shared = store.is_locked(request.name)
    except (TrunklineError, OSError) as error:
        return Finding("locks", "FAILED", first_line(error))
    if not is_shared:
        words = "the node does not see the login node's lock, so two jobs could train one run"
        return Finding("locks", "FAILED", f"{words}. {advice}")
    return Finding("locks", "ok", "the node sees the login node's lock, and can take its own")


def _renames(request: Request) -> Finding:
    try:
        with new_entry(entry_path(request)) as folder:
            (folder / "host").write_text(platform.node())
        check_entry(entry_path(request))
    except TrunklineError as error:
        return Finding("renames", "FAILED", f'{error}. Choose a "store" that the nodes can write.')
    return Finding("renames", "ok", "an entry that the node wrote is whole here")


def _watch(_: Request) -> Finding:
    if kernel_watches():
        return Finding("watch", "ok", "the kernel reports every file that your own code opens")
    return Finding("watch", "warning", f'{PYTHON_ONLY}. List any other under "sources".')


def _signal(began: float) -> Finding:
    while not deadline.time_is_up() and time.monotonic() - began < WAIT_SECONDS:
        time.sleep(0.2)
    if deadline.time_is_up():
        return Finding("signal", "ok", "Slurm's warning arrived before the time limit")
    words = "Slurm's warning did not arrive, unless it came while the job was still starting. "
    words += "Without it, jobs save by their own clock, which starts late"
    return Finding("signal", "FAILED", f"{words}. Raise warning_seconds by a job's start-up time.")


def probe(folder: Path) -> None:
    """Write the findings after each check, since the next may end the job."""
    began = time.monotonic()
    deadline.heed_warnings()
    request = Request(**json.loads((folder / REQUEST).read_text()))
    findings = []
    for check in (_python, _locks, _renames, _watch, _device, lambda _: _signal(began)):
        findings.append(check(request))
        write_json(folder / FINDINGS, findings)
