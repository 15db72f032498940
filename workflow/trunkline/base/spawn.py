"""Starting ranks, on this node or through srun on several.

They meet through a file in their folder, so nobody needs a list of nodes or a free port. On each of
several nodes this runs as `python -m trunkline.base.spawn FOLDER`.
"""

import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from trunkline.base.processes import (
    PARENT_VARIABLE,
    child_process,
    module_command,
    supervise,
    thread_limits,
)

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
FILE, RENDEZVOUS = "ranks.json", "rendezvous"


@dataclass(frozen=True)
class Spawn:
    """The ranks of one run, and how to start them."""

    # Each rank's number, and its number on its node, are added to it.
    command: list[str]
    count: int
    threads: int
    variables: dict[str, str]
    place: str
    nodes: int = 1
    # How a message names them together.
    name: str = ""

    @property
    def environment(self) -> dict[str, str]:
        sockets = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if self.nodes == 1 else ()
        return thread_limits(self.threads) | dict.fromkeys(sockets, LOOPBACK) | self.variables

    @property
    def ranks_per_node(self) -> int:
        return math.ceil(self.count / self.nodes)

    def rank_name(self, rank: int) -> str:
        if self.count == 1:
            return self.name or "the run"
        return f"{self.name}, rank {rank}" if self.name else f"rank {rank}"

    def run(self, folder: Path) -> None:
        if self.nodes == 1:
            self.run_on_node(folder, 0)
            return
        (folder / FILE).write_text(json.dumps(vars(self)))
        cpus = self.threads * self.ranks_per_node
        srun = [
            "srun",
            f"--nodes={self.nodes}",
            f"--ntasks={self.nodes}",
            f"--cpus-per-task={cpus}",
        ]
        command = [*srun, "--kill-on-bad-exit=1", *module_command(__name__, folder)]
        supervise({"srun": (command, {PARENT_VARIABLE: ""})}, folder, self.place)

    def run_on_node(self, folder: Path, node: int) -> None:
        first = node * self.ranks_per_node
        ranks = range(first, min(first + self.ranks_per_node, self.count))
        children = {
            self.rank_name(rank): ([*self.command, str(rank), str(local)], self.environment)
            for local, rank in enumerate(ranks)
        }
        supervise(children, folder, self.place)


if __name__ == "__main__":
    with child_process(_folder := Path(sys.argv[1])):
        _spawn = Spawn(**json.loads((_folder / FILE).read_text()))
        _spawn.run_on_node(_folder, int(os.environ["SLURM_PROCID"]))
