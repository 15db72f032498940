"""One trial of an outside command: `python -m trunkline.trial.command FOLDER`.

This process starts the command under a memory cap and polls its memory. It follows the command's
output and phase markers, to learn which phase it is in and why it ended. It adopts the command's
orphans and outlives a killed job for a moment, so nothing that the command started is left behind.
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trunkline.base.errors import InfrastructureError
from trunkline.base.processes import child_process, end_with_parent, thread_limits
from trunkline.base.steering import PINNED_ALLOCATOR
from trunkline.base.tail import Tail
from trunkline.data.documents import check_unchanged
from trunkline.data.fetch import pinned_cache
from trunkline.live import points
from trunkline.spec.arms import fill, values_of
from trunkline.spec.recipes import CommandRecipe
from trunkline.spec.training_jobs import PairJob
from trunkline.store.entries import check_entry, write_json
from trunkline.store.provenance import cpu_name
from trunkline.trial.failures import Diagnosis, Ending, plain
from trunkline.trial.folder import RESULT, read_trial
from trunkline.trial.outside_memory import GpuMemory, TreeMemory
from trunkline.trial.phases import Phases
from trunkline.watch.judge import Judge
from trunkline.watch.watcher import Watcher

PR_SET_CHILD_SUBREAPER = 36
MARKER_VARIABLE, DECLARED_OOM = "TRUNKLINE_PHASES", "oom"
POLL_SECONDS, TREE_SECONDS = 0.01, 0.25


def end_descendants() -> None:
    """Kill all that this process started, in rounds, since one may fork while others are ended."""
    while True:
        found = psutil.Process().children(recursive=True)
        if not found:
            return
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(found, timeout=1)


class CommandTrial:
    def __init__(self, job: PairJob, arm: str, recipe: CommandRecipe, folder: Path) -> None:
        self.job, self.arm, self.recipe, self.outside = job, arm, recipe, job.commands[arm]
        self.memory = (GpuMemory if recipe.device == "cuda" else TreeMemory)(recipe, job.place)
        self.output, self.markers = Tail(folder / "output.log"), Tail(folder / "phases.txt")
        self.patterns = {name: re.compile(text) for name, text in recipe.phases.items()}
        self.diagnosis, self.phases = Diagnosis(recipe.device), Phases(self.memory.take_peak)
        self.folder, self.snapshot = folder, self.outside.snapshot

    def _start(self, watcher: Watcher) -> subprocess.Popen[bytes]:
        recipe, python = self.recipe, str(self.job.pythons.get(self.arm) or sys.executable)
        values = values_of(recipe, python)
        variables = thread_limits(self.job.threads) | {"PYTHONUNBUFFERED": "1"}
        variables |= PINNED_ALLOCATOR if recipe.device == "cpu" else {}
        # So that `python`, `torchrun` and `accelerate` are those whose versions were counted.
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), os.getenv("PATH", "")])
        variables |= {k: fill(v, values) for k, v in recipe.environment.variables.items()}
        variables |= pinned_cache(recipe.hub_models, self.folder / "hub")
        variables[MARKER_VARIABLE] = str(self.markers.path)
        words = [fill(word, values) for word in recipe.command]
        place, directory = f"{self.job.place}.command", self.snapshot.directory
        with self.output.path.open("ab") as log:
            return watcher.start(
                words, variables, place, self.memory.limit, cwd=directory, stdout=log, stderr=log
            )

    def _enter(self, phase: str, pids: list[int]) -> None:
        # Other ranks can still get to a phase after one has ended.
        if phase != self.phases.current and not self.diagnosis.declared:
            self.memory.sample(pids)
            self.phases.enter(phase)
            self._show_peak()
            self.diagnosis.moved_on()

    def _show_peak(self) -> None:
        """Log the peak of the phase that has just ended. A command tells us no steps."""
        visits = self.phases.visits
        points.append(self.folder, [{"step": len(visits), "peak_mib": visits[-1].peak_mib}])

    def _read(self, pids: list[int], last: bool = False) -> bool:
        """Handle new markers and output, and say whether there were any.

        The output is read first, so that the markers of its phases have already been written.
        """
        lines, markers = self.output.lines(last), self.markers.lines(last)
        for marker in filter(None, map(str.strip, markers)):
            if marker == DECLARED_OOM:
                self.diagnosis.declare(self.phases.current, "the command marked it")
            else:
                self._enter(marker, pids)
        for line in lines:
            print(line, flush=True)
            text = plain(line)
            for name, pattern in self.patterns.items():
                if pattern.search(text):
                    self._enter(name, pids)
            self.diagnosis.read(text, self.phases.current)
        return bool(lines or markers)

    def _follow(self, process: subprocess.Popen[bytes], watcher: Watcher) -> Ending:
        began = heard = listed = time.monotonic()
        pids, outside = [process.pid], self.outside
        while process.poll() is None:
            watcher.check()
            now = time.monotonic()
            if now - listed > TREE_SECONDS:
                children = psutil.Process().children(recursive=True)
                listed, pids = now, [child.pid for child in children if child.pid != watcher.tracer]
            if self.memory.sample(pids):
                self.diagnosis.declare(self.phases.current, "its processes together passed the cap")
                break
            if self._read(pids):
                heard = now
            if self.diagnosis.fatal and now - heard > outside.hang_seconds:
                break
            if now - began > outside.timeout_seconds:
                return Ending(None, f"it ran past timeout_seconds {outside.timeout_seconds:g}")
            time.sleep(POLL_SECONDS)
        self._read(pids, last=True)
        return self.diagnosis.ending(process.returncode)

    def run(self) -> dict[str, object]:
        check_entry(self.snapshot.path)
        check_unchanged(self.snapshot.in_place)
        variables = self.recipe.environment.variables
        judge = Judge(self.snapshot, self.job, [self.folder], variables)
        with Watcher(judge.answer) as watcher:
            try:
                ending = self._follow(self._start(watcher), watcher)
                self.phases.close()
                self._show_peak()
            finally:
                end_descendants()
        if not ending.status:
            raise InfrastructureError(
                f"{self.job.place}: arm {self.arm}: {ending.evidence}. That is no result."
            )
        self.memory.check_alone()
        check_unchanged(self.snapshot.in_place)
        result = self.phases.result(ending.status) | {"evidence": ending.evidence}
        return {"device_name": cpu_name()} | result | self.memory.facts()


def _stop(*_: object) -> None:
    end_descendants()
    os._exit(1)


def main(folder: Path) -> None:
    with child_process(folder):
        signal.signal(signal.SIGTERM, _stop)
        end_with_parent(signal.SIGTERM)
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
        trial = read_trial(folder)
        assert isinstance(trial.job, PairJob) and isinstance(trial.recipe, CommandRecipe)
        write_json(folder / RESULT, CommandTrial(trial.job, trial.arm, trial.recipe, folder).run())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
