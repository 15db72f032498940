"""One run of a sweep, trained by a user's command. `docs/own-code.md` has the contract."""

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
from trunkline.data.run_data import RunData
from trunkline.inputs.interpreters import versions_in
from trunkline.spec.jobs import PretrainJob
from trunkline.spec.recipes import OwnSizes
from trunkline.store.entries import (
    DamagedEntryError,
    check_entry,
    new_entry,
    remove_entry,
    write_json,
)
from trunkline.store.provenance import check_versions, cpu_name
from trunkline.store.rates import STEPS_FOR_A_RATE, save_rate
from trunkline.store.states import RunStates
from trunkline.store.store import HISTORY_FILE, Store
from trunkline.trainer import VARIABLE
from trunkline.trial.tail import Tail

# Inside a state's entry, beside our history.
THEIRS = "trainer"


class CommandRun:
    def __init__(self, job: PretrainJob, folder: Path) -> None:
        assert job.recipe.trainer and job.snapshot
        self.job, self.recipe, self.folder = job, job.recipe, folder
        self.trainer, self.snapshot = job.recipe.trainer, job.snapshot
        self.store, self.place = Store(job.store), f"{job.place}.trainer"
        self.data, self.states = RunData(job), RunStates(self.store, job.recipe)
        self.losses = np.full(self.recipe.rates.steps, math.nan, np.float32)
        self.logged = np.zeros(len(self.losses), bool)
        self.start, self.saved, self.log = 0, list[int](), Tail(folder / "log.jsonl")

    def _resume(self) -> str | None:
        """A copy, so that the trainer cannot change the store's."""
        for state in self.states.usable():
            try:
                check_entry(state.path)
                shutil.copytree(state.path / THEIRS, self.folder / "resume")
                earlier = load_file(state.path / HISTORY_FILE)["loss"]
            except (DamagedEntryError, OSError) as error:
                warn(f"{error}. Going back to an earlier state.")
                shutil.rmtree(self.folder / "resume", ignore_errors=True)
                remove_entry(state.path)
                continue
            self.losses[: len(earlier)], self.logged[: len(earlier)] = earlier, True
            self.start = state.step
            say(f"continuing from step {state.step:,}")
            return str(self.folder / "resume")
        return None

    def _request(self) -> dict[str, Any]:
        recipe, rates, data = self.recipe, self.recipe.rates, self.data
        assert isinstance(recipe.model, OwnSizes)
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
        streams = {"train": data.samples.tokens, "validation": data.held_out}
        return {
            "recipe": settings | {"options": self.trainer.options},
            "resume": self._resume(),
            "start_step": self.start,
            "fork_step": rates.fork,
            "steps": rates.steps,
            "lr_factors": [rates.factor(step) for step in range(1, rates.steps + 1)],
            **{
                name: [p._asdict() | {"path": str(p.path), "dtype": p.dtype.str} for p in own.parts]
                for name, own in streams.items()
            },
            "validation_targets": data.validation_targets,
            **{name: str(self.folder / name) for name in ("states", "weights")},
            "log": str(self.log.path),
            "result": str(self.folder / "result.json"),
        }

    def _start(self) -> subprocess.Popen[bytes]:
        """In a copy of the snapshot, where a file that was not declared cannot be found."""
        check_entry(self.snapshot.path)
        own, python = self.trainer.environment, str(self.snapshot.python or sys.executable)
        now = versions_in(self.snapshot.python, own.variables, own.libraries, self.place)
        check_versions(own.libraries, now, self.place)
        code = shutil.copytree(self.snapshot.path, self.folder / "code")
        for name in ("states", "weights", "lent"):
            (self.folder / name).mkdir()
        (self.folder / "lent" / "trunkline").symlink_to(assets.PACKAGE)
        write_json(request := self.folder / "request.json", self._request())
        variables = thread_limits(self.job.threads) | {VARIABLE: str(request)} | own.variables
        paths = [code, self.folder / "lent", variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), os.getenv("PATH", "")])
        words = [word.replace("{python}", python) for word in self.trainer.command]
        if (script := code / words[0]).is_file() and script.is_relative_to(code):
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
        step = 0
        for line in self.log.lines():
            try:
                step, loss = (entry := json.loads(line))["step"], entry["loss"]
                if not self.start < step <= len(self.losses):
                    raise InputError(
                        f"{self.place}: it logged step {step}, and was asked for steps "
                        f"{self.start + 1} to {len(self.losses)}. Does it resume?"
                    )
                self.losses[step - 1], self.logged[step - 1] = (
                    math.nan if loss is None else loss,
                    True,
                )
            except (ValueError, LookupError, TypeError):
                raise InputError(
                    f'{self.place}: a line of its log needs "step" and "loss"'
                ) from None
        return step

    def _write_history(self, folder: Path, steps: int) -> None:
        """A step that was not logged has the loss of the next that was."""
        known = np.flatnonzero(self.logged[:steps])
        after = np.searchsorted(known, np.arange(steps * bool(len(known)))).clip(max=len(known) - 1)
        (folder / HISTORY_FILE).write_bytes(save({"loss": self.losses[known[after]]}))

    def _adopt_states(self) -> None:
        names = (path.name for path in (self.folder / "states").iterdir())
        for step in sorted(int(name) for name in names if name.isdecimal()):
            self._read_log()
            if not self.start < step <= len(self.losses):
                raise InputError(f"{self.place}: it saved step {step}, which it was not to train")
            self.data.check_files()
            with self.states.new(step) as folder:
                (self.folder / "states" / str(step)).rename(folder / THEIRS)
                self._write_history(folder, step)
            self.saved.append(step)

    def _follow(self, process: subprocess.Popen[bytes]) -> None:
        progress = Progress("step", len(self.losses), self.start)
        while (code := process.poll()) is None:
            if step := self._read_log():
                progress.report(step, f"loss {self.losses[step - 1]:.4f}")
            self._adopt_states()
            if time_is_up() and not self.saved:
                raise StalledError(f"{self.place}: the job's time ended before it saved a state")
            if time_is_up():
                raise OutOfTimeError(
                    f"the job's time is nearly up: saved at step {self.saved[-1]:,}"
                )
            time.sleep(POLL_SECONDS)
        self._read_log()
        self._adopt_states()
        if code:
            how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
            raise InfrastructureError(f"{self.place}: it {how}. That is no result.")

    def _outcome(self) -> dict[str, Any]:
        try:
            loss = json.loads((self.folder / "result.json").read_text())["loss"]
            loss = math.nan if loss is None else float(loss)
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(
                f'{self.place}: it ended well, and wrote no result with a "loss"'
            ) from None
        if loss < 0:
            raise InputError(f"{self.place}: its result, {loss:g}, is no cross-entropy")
        if not self.recipe.is_sound(loss):
            return {"status": "diverged", "loss": None, "diverged_at": len(self.losses)}
        if self.start < self.states.fork not in self.saved:
            warn(f"{self.place}: it saved no state at the fork, so longer horizons cannot continue")
        return {
            "status": "completed",
            "loss": loss,
            "validation_tokens": self.data.validation_targets,
        }

    def run(self) -> None:
        began, recipe = time.monotonic(), self.recipe
        with self._start() as process:
            try:
                self._follow(process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        seconds = {"train_seconds": time.monotonic() - began, "evaluation_seconds": 0.0}
        result = self._outcome() | self.data.counts(self.start) | seconds
        self.data.check_files()
        remove_entry(weights := self.store.weights_path(recipe.identity))
        if any((own := self.folder / "weights").iterdir()) and self.job.keep.weights != "none":
            with new_entry(weights) as folder:
                shutil.copytree(own, folder, dirs_exist_ok=True)
        name = cpu_name() if recipe.device == "cpu" else self.job.hardware
        with self.store.new_run(recipe.identity, recipe.plain(), result, name) as folder:
            self._write_history(folder, len(self.losses))
        self.states.finish(self.job.keep.states, self.job.ends_chain)
        if (steps := len(self.losses) - self.start) >= STEPS_FOR_A_RATE:
            speed = steps * recipe.batch_tokens / seconds["train_seconds"]
            rate = {
                "tokens_per_second": speed,
                "evaluation_seconds": 0,
                "source": "measured by a run",
            }
            save_rate(self.store, self.job.rate_key, rate | {"memory_mb": children_peak_mb()})
        say(f"loss {result['loss']:.6f}" if result["loss"] is not None else "diverged")


def children_peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 2**20


def run_command(job: PretrainJob, attempt: Path) -> None:
    (folder := attempt.absolute() / "trainer").mkdir()
    try:
        CommandRun(job, folder).run()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
