"""One run of a sweep, trained by a user's command. `docs/own-code.md` has the contract."""

import functools
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from trunkline.base import assets
from trunkline.base.deadline import time_is_up
from trunkline.base.errors import (
    InfrastructureError,
    InputError,
    OutOfTimeError,
    StalledError,
    warn,
)
from trunkline.base.processes import POLL_SECONDS, end_with_parent, thread_limits
from trunkline.base.progress import Progress, say
from trunkline.data.stream import Stream
from trunkline.inputs.interpreters import versions_in
from trunkline.spec.jobs import PretrainJob
from trunkline.spec.recipes import UserSizes
from trunkline.store.entries import (
    DamagedEntryError,
    check_entry,
    write_json,
)
from trunkline.store.provenance import check_versions, cpu_name
from trunkline.store.store import HISTORY_FILE
from trunkline.train.ranks import Ranks
from trunkline.train.sweep_run import Outcome, Seconds, SweepRun
from trunkline.trainer import VARIABLE
from trunkline.trial.tail import Tail

# Inside a state's entry, beside our history.
THEIRS = "trainer"


def _parts(stream: Stream) -> list[dict[str, Any]]:
    """Where a stream's tokens lie, as JSON."""
    return [
        part._asdict() | {"path": str(part.path), "dtype": part.dtype.str} for part in stream.parts
    ]


class CommandRun(SweepRun):
    def __init__(self, job: PretrainJob, folder: Path) -> None:
        assert job.recipe.trainer and job.snapshot
        super().__init__(job, Ranks())
        self.trainer, self.snapshot = job.recipe.trainer, job.snapshot
        self.folder, self.place = folder, f"{job.place}.trainer"
        self.losses = np.full(self.recipe.rates.steps, math.nan, np.float32)
        self.logged = np.zeros(len(self.losses), bool)
        self.log = Tail(folder / "log.jsonl")
        self.saved_steps: list[int] = []

    @property
    def start(self) -> int:
        return self.checkpoints.start

    def _read_state(self, state: Path) -> NDArray[np.float32]:
        """Copy the trainer's files, so that it cannot change the store's, and read the losses."""
        check_entry(state)
        try:
            shutil.copytree(state / THEIRS, self.folder / "resume")
            return load_file(state / HISTORY_FILE)["loss"]
        except OSError as error:
            shutil.rmtree(self.folder / "resume", ignore_errors=True)
            raise DamagedEntryError(str(error)) from None

    def _write_state(self, step: int, folder: Path) -> None:
        self.data.check_files()
        (self.folder / "states" / str(step)).rename(folder / THEIRS)
        self._write_history(step, folder)

    def _resume(self) -> str | None:
        """The folder that the trainer is to resume from, if there is a state."""
        earlier = self.checkpoints.resume(self._read_state)
        if earlier is None:
            return None
        self.losses[: len(earlier)] = earlier
        self.logged[: len(earlier)] = True
        return str(self.folder / "resume")

    def _request(self) -> dict[str, Any]:
        recipe, rates, data = self.recipe, self.recipe.rates, self.data
        assert isinstance(recipe.model, UserSizes)
        keys = (
            "vocab_size",
            "parameters",
            "batch_size",
            "micro_batch",
            "seed",
            "precision",
            "device",
        )
        settings = {key: getattr(recipe, key) for key in keys} | recipe.optimizer.plain()
        settings |= recipe.model.sizes | {
            "context": recipe.model.context,
            "ranks": recipe.world_size,
        }
        resume = self._resume()
        return {
            "recipe": settings | {"options": self.trainer.options},
            "resume": resume,
            "start_step": self.start,
            "fork_step": rates.fork,
            "steps": rates.steps,
            "lr_factors": [rates.factor(step) for step in range(1, rates.steps + 1)],
            "train": _parts(data.samples.tokens),
            "validation": _parts(data.held_out),
            "validation_targets": data.validation_targets,
            "states": str(self.folder / "states"),
            "weights": str(self.folder / "weights"),
            "log": str(self.log.path),
            "result": str(self.folder / "result.json"),
        }

    def _start(self) -> subprocess.Popen[bytes]:
        """Start the trainer in a copy of the snapshot, where it finds no undeclared file."""
        check_entry(self.snapshot.path)
        planned, python = self.trainer.environment, str(self.snapshot.python or sys.executable)
        now = versions_in(self.snapshot.python, planned.variables, planned.libraries, self.place)
        check_versions(planned.libraries, now, self.place)
        code = shutil.copytree(self.snapshot.path, self.folder / "code")
        for name in ("states", "weights", "lent"):
            (self.folder / name).mkdir()
        (self.folder / "lent" / "trunkline").symlink_to(assets.PACKAGE)
        request = self.folder / "request.json"
        write_json(request, self._request())
        variables = thread_limits(self.job.threads) | {VARIABLE: str(request)} | planned.variables
        paths = [code, self.folder / "lent", variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), os.getenv("PATH", "")])
        words = [word.replace("{python}", python) for word in self.trainer.command]
        script = code / words[0]
        if script.is_file() and script.is_relative_to(code):
            script.chmod(0o755)
        try:
            return subprocess.Popen(
                words,
                cwd=code,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                preexec_fn=end_with_parent,
            )
        except OSError as error:
            raise InputError(f'{self.place}: cannot run "{words[0]}": {error.strerror}') from None

    def _read_log(self) -> int:
        """Take in the log's new lines, and return the step of the last, or 0."""
        step = 0
        for line in self.log.lines():
            try:
                entry = json.loads(line)
                step, loss = entry["step"], entry["loss"]
                if not self.start < step <= len(self.losses):
                    raise InputError(
                        f"{self.place}: it logged step {step}, and was asked for steps "
                        f"{self.start + 1} to {len(self.losses)}. Does it resume?"
                    )
                self.losses[step - 1] = math.nan if loss is None else loss
                self.logged[step - 1] = True
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f'{self.place}: a line of its log needs "step" and "loss"'
                ) from None
        return step

    def _write_history(self, steps: int, folder: Path) -> None:
        """Write the losses up to a step. One that was not logged has that of the next that was."""
        logged = np.flatnonzero(self.logged[:steps])
        losses = self.losses[:0]
        if len(logged):
            following = np.searchsorted(logged, np.arange(steps)).clip(max=len(logged) - 1)
            losses = self.losses[logged[following]]
        (folder / HISTORY_FILE).write_bytes(save({"loss": losses}))

    def _adopt_states(self) -> None:
        """Move the states that the trainer has finished into the store."""
        names = (path.name for path in (self.folder / "states").iterdir())
        for step in sorted(int(name) for name in names if name.isdecimal()):
            self._read_log()
            if not self.start < step <= len(self.losses):
                raise InputError(f"{self.place}: it saved step {step}, which it was not to train")
            self.checkpoints.save(step, functools.partial(self._write_state, step))
            self.saved_steps.append(step)

    def _follow(self, process: subprocess.Popen[bytes]) -> None:
        progress = Progress("step", len(self.losses), self.start)
        while process.poll() is None:
            step = self._read_log()
            if step:
                progress.report(step, f"loss {self.losses[step - 1]:.4f}")
            self._adopt_states()
            if time_is_up() and not self.saved_steps:
                raise StalledError(f"{self.place}: the job's time ended before it saved a state")
            if time_is_up():
                raise OutOfTimeError(
                    f"the job's time is nearly up: saved at step {self.saved_steps[-1]:,}"
                )
            time.sleep(POLL_SECONDS)
        self._read_log()
        self._adopt_states()
        code = process.returncode
        if code:
            how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
            raise InfrastructureError(f"{self.place}: it {how}. That is no result.")

    def _outcome(self) -> Outcome:
        try:
            loss = json.loads((self.folder / "result.json").read_text())["loss"]
            loss = math.nan if loss is None else float(loss)
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f'{self.place}: it ended well, and wrote no result with a "loss"'
            ) from None
        if loss < 0:
            raise InputError(f"{self.place}: its result, {loss:g}, is no cross-entropy")
        outcome = self.judged(loss, self.data.validation_targets)
        fork = self.recipe.rates.fork
        if outcome["status"] == "completed" and self.start < fork and fork not in self.saved_steps:
            warn(f"{self.place}: it saved no state at the fork, so longer horizons cannot continue")
        return outcome

    def run(self) -> None:
        began = time.monotonic()
        with self._start() as process:
            try:
                self._follow(process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        seconds = Seconds(train_seconds=time.monotonic() - began, evaluation_seconds=0.0)
        outcome = self._outcome()
        weights = self.folder / "weights"
        copy_weights = functools.partial(shutil.copytree, weights, dirs_exist_ok=True)
        self.keep(
            outcome,
            seconds,
            device_name=cpu_name() if self.recipe.device == "cpu" else self.job.hardware,
            write_weights=copy_weights if any(weights.iterdir()) else None,
            write_history=functools.partial(self._write_history, len(self.losses)),
        )
        speed = self.steps_per_second(seconds)
        if speed:
            self.save_rate(speed, 0, children_peak_mb(), "measured by a run")
        say("diverged" if outcome["loss"] is None else f"loss {outcome['loss']:.6f}")


def children_peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 2**20


def run_command(job: PretrainJob, attempt: Path) -> None:
    folder = attempt.absolute() / "trainer"
    folder.mkdir()
    try:
        CommandRun(job, folder).run()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
