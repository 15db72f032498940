"""The job of `trunkline doctor`: it looks at its node, and leaves what it finds in a folder.

It checks Python's libraries, the store's locks and renames, the watch on users' code, Slurm's time
limit and the device. Where the study needs them, it also tries Triton, `torch.compile` and a sum
over several ranks.

Its ranks start as `python -m trunkline.worker.probe FOLDER RANK LOCAL_RANK`.
"""

import itertools
import json
import platform
import sys
import time
from pathlib import Path
from typing import NamedTuple

from trunkline.base import deadline
from trunkline.base.errors import InfrastructureError, TrunklineError, first_line
from trunkline.base.processes import child_process, module_command
from trunkline.base.spawn import RENDEZVOUS, Spawn
from trunkline.spec.base import Device
from trunkline.store.entries import check_entry, new_entry, write_json
from trunkline.store.provenance import LIBRARIES, versions
from trunkline.store.store import Store
from trunkline.watch.watcher import PYTHON_ONLY, best_way

REQUEST, FINDINGS = "request.json", "findings.json"
# The warning is due 45 seconds into the job's six minutes, and Slurm can be a minute late with it.
MINUTES, WARNING_SECONDS, WAIT_SECONDS = 6, 315, 150
# One that the kernel reads once, and one that it reads in blocks.
VOCABULARIES = (32_000, 50_257)
BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
RANKS_ADVICE = "Check the nodes' network, and the variables that your site sets for NCCL."


class Request(NamedTuple):
    store: str
    # The name of a lock that the login node holds, and of an entry that the job is to write.
    name: str
    device: str
    versions: dict[str, str]
    # Those of the study's widest job, and whether any job may compile its model.
    ranks: int = 1
    nodes: int = 1
    compiles: bool = False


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
    if best_way() in ("kernel", "tracer"):
        return Finding("watch", "ok", "the kernel reports every file that your own code opens")
    return Finding("watch", "warning", f"{PYTHON_ONLY}.")


def _triton(_: Request) -> Finding:
    import torch

    from trunkline.train.objectives import softmax
    from trunkline.train.parallel.tensors import padded_width

    device = torch.device("cuda", 0)
    failure = softmax.triton_failure(device)
    if failure:
        advice = "Jobs will be slower. Triton needs a C compiler and Python's headers on the node."
        return Finding("triton", "warning", f"Triton does not run: {failure}. {advice}")
    for vocab_size, dtype in itertools.product(VOCABULARIES, (torch.float32, torch.bfloat16)):
        if not softmax.kernel_is_right(device, vocab_size, padded_width(vocab_size), dtype):
            words = f"the loss's kernel gives wrong values for {vocab_size:,} tokens in {dtype}"
            return Finding("triton", "warning", f"{words}. Jobs will take the slower path.")
    return Finding("triton", "ok", "the loss's kernel compiles, and gives torch's values")


def _compiler(request: Request) -> Finding:
    import torch

    from trunkline.train.models.compiling import compiled, share_kernels

    share_kernels()
    try:
        ones = torch.ones(8, device=request.device)
        compiled(lambda x: (x + 1).sum(), "probe")(ones).item()
    except Exception as error:  # A compiler fails in many ways.
        words = f"torch.compile does not run: {first_line(error)}"
        return Finding("compile", "warning", f"{words}. Jobs will train without it, and slower.")
    return Finding("compile", "ok", "torch.compile runs")


def _ranks(request: Request, folder: Path) -> Finding:
    command = module_command(__name__, folder.absolute())
    library = BACKENDS[request.device]
    try:
        Spawn(command, request.ranks, 1, {}, "the job", request.nodes).run(folder)
    except TrunklineError as error:
        return Finding(library, "FAILED", f"{error} {RANKS_ADVICE}")
    words = f"{request.ranks} ranks on {request.nodes} node(s) add up their tensors"
    return Finding(library, "ok", words)


def _be_a_rank(folder: Path, rank: int, local_rank: int) -> None:
    import torch

    from trunkline.train.device import open_device
    from trunkline.train.parallel.process_group import joined

    request = _read_request(folder)
    name: Device = "cuda" if request.device == "cuda" else "cpu"
    device = open_device(name, 1, "the job", index=local_rank)
    with joined(rank, request.ranks, device, folder / RENDEZVOUS) as ranks:
        numbers = torch.full((2**20,), rank + 1.0, device=device)
        ranks.sum_(numbers)
        if not (numbers == request.ranks * (request.ranks + 1) / 2).all():
            raise InfrastructureError("the sum over the ranks is wrong.")


def _signal(began: float) -> Finding:
    """Check that a job learns in time to save: from its end time, or else from Slurm's warning."""
    left = deadline.slurm_seconds_left()
    if left is not None:
        return Finding("signal", "ok", f"the job knows that Slurm will end it in {left:,.0f} s")
    while not deadline.time_is_up() and time.monotonic() - began < WAIT_SECONDS:
        time.sleep(0.2)
    if deadline.time_is_up():
        return Finding("signal", "ok", "Slurm's warning arrived before the time limit")
    words = "squeue does not tell the node when a job ends, and Slurm's warning did not arrive. "
    words += "So jobs save by their own clock, which starts late"
    return Finding("signal", "FAILED", f"{words}. Raise warning_seconds by a job's start-up time.")


def _read_request(folder: Path) -> Request:
    return Request(**json.loads((folder / REQUEST).read_text()))


def probe(folder: Path) -> None:
    """Run the checks, and write the findings after each, since the next may end the job."""
    began = time.monotonic()
    deadline.heed_warnings()
    request = _read_request(folder)
    findings = []

    def note(finding: Finding) -> None:
        findings.append(finding)
        write_json(folder / FINDINGS, findings)

    for check in (_python, _locks, _renames, _watch, lambda _: _signal(began), _device):
        note(check(request))
    if findings[-1].verdict != "ok":
        return
    if request.device == "cuda":
        note(_triton(request))
    if request.compiles:
        note(_compiler(request))
    if request.ranks > 1:
        # Ranks that cannot reach each other wait until Slurm ends the job.
        words = f"the ranks did not finish. {RANKS_ADVICE}"
        hung = Finding(BACKENDS[request.device], "FAILED", words)
        write_json(folder / FINDINGS, [*findings, hung])
        note(_ranks(request, folder))


if __name__ == "__main__":
    with child_process(Path(sys.argv[1])):
        _be_a_rank(Path(sys.argv[1]), *map(int, sys.argv[2:]))
