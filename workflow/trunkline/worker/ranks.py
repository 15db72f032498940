"""Starting a run's ranks, on this node or through srun on several.

They meet through a file in the attempt's folder, so nobody needs a list of nodes or a free port.
On each of several nodes this runs as `python -m trunkline.worker.ranks JOB_FILE FOLDER NODES`.
"""

import os
import sys
from pathlib import Path

from trunkline.plan.jobs import PretrainJob, read_job
from trunkline.processes import (
    PARENT_VARIABLE,
    child_process,
    module_command,
    supervise,
    thread_limits,
)

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def start(job: PretrainJob, job_file: Path, folder: Path, nodes: int) -> None:
    if nodes == 1:
        _start_on_node(job, job_file, folder, 0, 1)
        return
    cpus = job.threads * job.recipe.world_size // nodes
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", f"--cpus-per-task={cpus}"]
    command = module_command("trunkline.worker.ranks", job_file.absolute(), folder, nodes)
    children = {"srun": ([*srun, "--kill-on-bad-exit=1", *command], {PARENT_VARIABLE: ""})}
    supervise(children, folder, job.place)


def _start_on_node(job: PretrainJob, job_file: Path, folder: Path, node: int, nodes: int) -> None:
    count = job.recipe.world_size // nodes
    variables = thread_limits(job.threads)
    if nodes == 1:
        variables |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK}
    children = {}
    for local in range(count):
        rank = node * count + local
        command = module_command("trunkline.worker.rank", job_file, folder, rank, local)
        children[f"rank {rank}"] = (command, variables)
    supervise(children, folder, job.place)


def main(job_file: str, folder: str, nodes: str) -> None:
    with child_process(Path(folder)):
        job = read_job(Path(job_file))
        assert isinstance(job, PretrainJob)
        node = int(os.environ["SLURM_PROCID"])
        _start_on_node(job, Path(job_file), Path(folder), node, int(nodes))


if __name__ == "__main__":
    main(*sys.argv[1:])
