"""Running trials. A trial is one recipe in fresh processes, under its arm's interpreter.

`Launcher.run` writes the trial into a new folder, starts its ranks (`arm.py`) or the monitor of its
command (`command.py`), and reads the result back. On a Linux CPU, a pair's ranks are forked from a
process that has the libraries imported (`host.py`). An arm's own interpreter finds Trunkline
through a link on its PYTHONPATH.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trunkline.base import assets
from trunkline.base.errors import InputError, RanOutError
from trunkline.base.processes import PARENT_VARIABLE, failure, module_command
from trunkline.base.spawn import Spawn
from trunkline.base.steering import PINNED_ALLOCATOR
from trunkline.data.fetch import fetch_models
from trunkline.inputs.interpreters import check_environment
from trunkline.live import points
from trunkline.live.following import following
from trunkline.spec.recipes import ArmRecipe
from trunkline.spec.training_jobs import ArmsJob, FinetuneJob, PairJob
from trunkline.store import steplog
from trunkline.store.provenance import check_versions, versions
from trunkline.trial.folder import RESULT, Trial, write_trial
from trunkline.trial.host import Host


def check_libraries(job: ArmsJob, planned: dict[str, str]) -> None:
    check_versions(planned, versions(planned), job.place)
    for name, arm in job.arms.items():
        if arm.environment:
            check_environment(arm.environment, job.pythons.get(name), job.place)


def _check_editable(job: ArmsJob) -> None:
    """Check the arms' libraries again at the end, if any could have been edited meanwhile."""
    for name, arm in job.arms.items():
        if arm.environment and arm.environment.can_be_edited:
            check_environment(arm.environment, job.pythons.get(name), job.place)


class Launcher:
    def __init__(
        self, job: PairJob | FinetuneJob, folder: Path, nodes: int, stack: ExitStack
    ) -> None:
        self.job, self.folder, self.nodes, self._stack = job, folder, nodes, stack
        self._hosts: dict[str, Host] = {}
        self._trials: Counter[str] = Counter()

    def _spawn(self, arm: str, recipe: ArmRecipe, folder: Path) -> Spawn:
        job, python = self.job, self.job.pythons.get(arm)
        variables = dict(PINNED_ALLOCATOR) if job.kind == "pair" and job.device == "cpu" else {}
        variables |= recipe.environment.variables if recipe.environment else {}
        # The arm's path gets Trunkline alone, and none of the libraries that lie beside it.
        paths = [str(self.folder / "lent"), variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # So that no file in the working directory can pass for a library.
        variables["PYTHONSAFEPATH"] = "1"
        nodes = -(-recipe.world_size * self.nodes // job.ranks)
        if getattr(recipe, "trl", None):
            # TRL would otherwise report each run to the Hub.
            variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
        module = "watched_arm" if job.kind == "finetune" and job.snapshot else "arm"
        command = [str(python or sys.executable), "-m", f"trunkline.trial.{module}", str(folder)]
        name = f"arm {arm}" if job.kind == "pair" else ""
        return Spawn(command, recipe.world_size, job.threads, variables, job.place, nodes, name)

    def _start(self, spawn: Spawn, folder: Path) -> None:
        # CUDA does not survive a fork, and a single run has no start-up to save.
        forks = self.job.kind == "pair" and self.job.device == "cpu" and sys.platform == "linux"
        if not forks or spawn.nodes > 1:
            spawn.run(folder)
            return
        key = json.dumps([spawn.command[0], spawn.environment])
        if key not in self._hosts:
            self._hosts[key] = self._stack.enter_context(Host(spawn))
        self._hosts[key].run(spawn, folder)

    def _watch(self, arm: str, folder: Path) -> None:
        """Run an outside command's trial.

        Its watcher has a session of its own, so that what kills this job leaves it time to tidy up.
        """
        if sys.platform != "linux":
            raise InputError(f"{self.job.place}: commands can be capped and metered only on Linux")
        command = module_command("trunkline.trial.command", folder)
        variables = os.environ | {PARENT_VARIABLE: str(os.getpid())}
        with subprocess.Popen(command, env=variables, start_new_session=True) as watcher:
            try:
                code = watcher.wait()
                if code:
                    raise failure({f"arm {arm}": code}, folder, self.job.place)
            finally:
                watcher.terminate()

    def _following(self, trial: Trial, folder: Path) -> AbstractContextManager[None]:
        """Show a trial while it runs. Those of a search are numbered."""
        job, label = self.job, self.job.label
        self._trials[trial.arm] += 1
        if job.kind == "pair":
            label += f" arm {trial.arm}"
        if job.kind == "pair" and job.recipe.kind != "pair":
            label += f" trial {self._trials[trial.arm]}"
        identity = job.identity
        if job.kind == "finetune" and job.recipe.stop_after:
            # The stops of a pruned fine-tune make one curve.
            identity, label = job.recipe.whole.identity, label.rpartition(" to ")[0]
        source = folder / (steplog.FILE if trial.recipe.kind == "finetune" else points.FILE)
        return following(job, label, identity, trial.recipe.plain(), source)

    def run(self, arm: str, recipe: ArmRecipe | None = None) -> dict[str, Any]:
        """Run one trial for its result. Running out of memory is one; other failures are raised."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        trial = Trial(job=self.job, arm=arm, recipe=recipe or self.job.arms[arm])
        write_trial(folder, trial)
        try:
            with self._following(trial, folder):
                if trial.recipe.kind == "command":
                    self._watch(arm, folder)
                else:
                    self._start(self._spawn(arm, trial.recipe, folder), folder)
        except RanOutError as error:
            steps, _ = steplog.read(folder)
            return (steplog.as_result(steps) if steps else {}) | dict(json.loads(str(error)))
        return dict(json.loads((folder / RESULT).read_text()))


@contextmanager
def launching(job: PairJob | FinetuneJob, shared: Path, nodes: int) -> Iterator[Launcher]:
    """Yield a launcher for the job's trials. `shared` is a folder that all its nodes see."""
    fetch_models(job)
    with ExitStack() as stack:
        lent = shared.absolute() / "trials" / "lent"
        lent.mkdir(parents=True)
        stack.callback(shutil.rmtree, lent.parent, ignore_errors=True)
        (lent / "trunkline").symlink_to(assets.PACKAGE)
        yield Launcher(job, lent.parent, nodes, stack)
    _check_editable(job)
