"""Starting a user's training command with its files watched, for pretraining and for a fine-tune.

The command runs in a mirror of the project that holds the planned copies of its files. What it
prints is passed on, and what it writes under relative paths is moved to where the user finds it.
"""

import os
import resource
import subprocess
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.errors import InfrastructureError, InputError, TrunklineError
from trunkline.base.folders import OUTPUTS
from trunkline.base.processes import thread_limits
from trunkline.base.progress import say
from trunkline.base.tail import Tail
from trunkline.data.fetch import fetch_models, pinned_cache
from trunkline.inputs.interpreters import check_environment
from trunkline.spec.files import Snapshot
from trunkline.spec.jobs import Job
from trunkline.spec.recipes import TrainerCommand
from trunkline.store.store import Store
from trunkline.watch.judge import Judge
from trunkline.watch.mirror import Mirror
from trunkline.watch.missing import missing_module
from trunkline.watch.watcher import Watcher


def children_peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 2**20


class WatchedCommand:
    def __init__(self, job: Job, trainer: TrainerCommand, snapshot: Snapshot, folder: Path) -> None:
        """`folder` is the command's own, within that of its attempt."""
        self.job, self.environment, self.snapshot = job, trainer.environment, snapshot
        self.folder, self.place = folder, f"{job.place}.trainer"
        self.python = str(snapshot.python or sys.executable)
        self.printed = Tail(folder / "printed.log")
        self._last_lines: deque[str] = deque(maxlen=20)
        self.judge = Judge(snapshot, job, [folder], self.environment.variables)
        self.mirror = Mirror(folder / "mirror", snapshot, self.judge.places, Store(job.store))
        self.judge.mirror = self.mirror
        name = f"{job.identity[:12]}-{time.strftime('%Y%m%d-%H%M%S')}-{folder.parent.name[-4:]}"
        # Where its other files go, from the project's folder.
        self.outputs = OUTPUTS / name

    def check_editable(self) -> None:
        if self.environment.can_be_edited:
            check_environment(self.environment, self.snapshot.python, self.place)

    def prepare(self, watcher: Watcher) -> None:
        check_environment(self.environment, self.snapshot.python, self.place)
        fetch_models(self.job)
        self.mirror.create()
        if watcher.way == "hook":
            self.mirror.fill_ahead()
        (self.folder / "lent").mkdir()
        (self.folder / "lent" / "trunkline").symlink_to(assets.PACKAGE)

    def start(
        self, watcher: Watcher, words: list[str], own: Mapping[str, str], all_output: bool = False
    ) -> subprocess.Popen[bytes]:
        """Start it with its `own` variables. `printed` gets its errors, or `all_output`."""
        code = self.mirror.directory
        variables = thread_limits(self.job.threads) | dict(own) | self.environment.variables
        paths = [code, self.folder / "lent", variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        variables["PATH"] = os.pathsep.join([str(Path(self.python).parent), os.getenv("PATH", "")])
        variables |= pinned_cache(self.job.hub_models, self.folder / "hub")
        variables["PWD"] = str(code)
        with self.printed.path.open("ab") as file:
            streams: dict[str, Any] = {"stderr": file, "stdout": file if all_output else None}
            return watcher.start(words, variables, self.place, cwd=code, **streams)

    def pass_on(self, last: bool = False) -> None:
        for line in self.printed.lines(last):
            print(line, file=sys.stderr, flush=True)
            self._last_lines.append(line)

    def failure(self, code: int, read_only: str) -> TrunklineError:
        """Explain an exit code. `read_only` is the advice if it tried to change an input."""
        how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
        if self.judge.denied and code > 0:
            return InputError(
                f"{self.place}: it {how}, after it tried to write to {self.judge.denied}. "
                + read_only
            )
        left_out = missing_module(self.judge, "\n".join(self._last_lines))
        return left_out or InfrastructureError(f"{self.place}: it {how}. That is no result.")

    def keep_outputs(self) -> None:
        count = self.mirror.move_outputs(self.snapshot.directory / self.outputs)
        if count:
            say(f"the trainer wrote {count:,} file(s) under relative paths: see {self.outputs}")
