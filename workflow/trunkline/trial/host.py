"""A process that imports the libraries once, never computes, and forks each trial's ranks.

Importing takes seconds, and a small trial less than one. A fork of this process is as fresh as one
that has just imported: no trial has touched its memory, its threads or its random numbers.
It runs as `python -m trunkline.trial.host PIPE`, and reads a line for each trial.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Self

from trunkline.base.errors import TrunklineError
from trunkline.base.processes import PARENT_VARIABLE, child_process, failure, post, supervise
from trunkline.base.spawn import Spawn


class Host:
    def __init__(self, spawn: Spawn) -> None:
        replies, their_end = os.pipe()
        self.replies = os.fdopen(replies)
        self.process = subprocess.Popen(
            [spawn.command[0], "-m", "trunkline.trial.host", str(their_end)],
            env={**os.environ, PARENT_VARIABLE: str(os.getpid()), **spawn.environment},
            stdin=subprocess.PIPE,
            pass_fds=[their_end],
            bufsize=0,
        )
        os.close(their_end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process, self.replies:
            self.process.kill()

    def run(self, spawn: Spawn, folder: Path) -> None:
        assert self.process.stdin
        try:
            self.process.stdin.write(json.dumps([str(folder), vars(spawn)]).encode() + b"\n")
            reply = self.replies.readline()
        except BrokenPipeError:
            reply = ""
        if reply != "done\n":
            code = 1 if reply else self.process.wait() or 1
            raise failure({spawn.name: code}, folder, spawn.place)


def main(pipe: int) -> None:
    for line in sys.stdin:
        name, fields = json.loads(line)
        folder, spawn = Path(name), Spawn(**fields)
        with child_process(folder):
            from trunkline.trial import arm

            arm.preload(folder)
        verdicts = folder / "ranks"
        verdicts.mkdir()
        ranks = {
            spawn.rank_name(rank): functools.partial(arm.main, folder, rank, rank, verdicts)
            for rank in range(spawn.count)
        }
        try:
            supervise(ranks, verdicts, spawn.place)
            os.write(pipe, b"done\n")
        except TrunklineError as error:
            post(error, folder)
            os.write(pipe, b"failed\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
