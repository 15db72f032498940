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
from collections import deque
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
    TrunklineError,
    warn,
)
from trunkline.base.folders import OUTPUTS
from trunkline.base.processes import POLL_SECONDS, thread_limits
from trunkline.base.progress import Progress, say
from trunkline.base.tail import Tail
from trunkline.data.fetch import fetch_models, pinned_cache
from trunkline.data.stream import Stream
from trunkline.inputs.interpreters import check_environment
from trunkline.live import points
from trunkline.live.following import following
from trunkline.spec.jobs import PretrainJob
from trunkline.spec.recipes import UserSizes
from trunkline.store.entries import (
    DamagedEntryError,
    check_entry,
    copy_out,
    write_json,
)
from trunkline.store.provenance import cpu_name
from trunkline.store.store import HISTORY_FILE
from trunkline.train.ranks import Ranks
from trunkline.train.sweep_run import Outcome, Seconds, SweepRun
from trunkline.trainer import VARIABLE
from trunkline.watch.calls import Answer, Call
from trunkline.watch.judge import Judge
from trunkline.watch.mirror import Mirror
from trunkline.watch.missing import missing_module
from trunkline.watch.watcher import Watcher
from trunkline.worker.trainer_log import TrainerLog

# Inside a state's entry, beside our history.
THEIRS = "trainer"
REQUEST = "request.json"


def _parts(stream: Stream) -> list[dict[str, Any]]:
    """Where a stream's tokens lie, as JSON."""
    return [
        part._asdict() | {"path": str(part.path), "dtype": part.dtype.str} for part in stream.parts
    ]


class CommandRun(SweepRun):
    def __init__(self, job: PretrainJob, folder: Path) -> None:
        assert job.recipe.trainer and job.snapshot
        super().__init__(job, Ranks(), cpu_name() if job.device == "cpu" else job.hardware)
        self.trainer, self.snapshot = job.recipe.trainer, job.snapshot
        self.folder, self.place = folder, f"{job.place}.trainer"
        self.steps = self.recipe.rates.steps
        self.log = TrainerLog(folder / points.FILE, self.steps, self.place)
        self.errors = Tail(folder / "stderr.txt")
        self.last_errors: deque[str] = deque(maxlen=20)
        self.saved_steps: list[int] = []
        variables = self.trainer.environment.variables
        self.judge = Judge(self.snapshot, job, [folder], variables)
        self.mirror = Mirror(folder / "mirror", self.snapshot, self.judge.places, self.store)
        self.judge.mirror = self.mirror
        # Whether the trainer has read its request.
        self.has_begun = False

    @property
    def start(self) -> int:
        return self.checkpoints.start

    def _read_state(self, state: Path) -> NDArray[np.float32]:
        """Copy the trainer's files, so that it cannot change the store's, and read the losses."""
        check_entry(state)
        try:
            copy_out(state / THEIRS, self.folder / "resume")
            return load_file(state / HISTORY_FILE)["loss"]
        except OSError as error:
            shutil.rmtree(self.folder / "resume", ignore_errors=True)
            raise DamagedEntryError(str(error)) from None

    def _check_editable(self) -> None:
        if self.trainer.environment.can_be_edited:
            check_environment(self.trainer.environment, self.snapshot.python, self.place)

    def _write_state(self, step: int, folder: Path) -> None:
        self.data.check_files()
        self._check_editable()
        (self.folder / "states" / str(step)).rename(folder / THEIRS)
        self._write_history(step, folder)

    def _resume(self) -> str | None:
        """The folder that the trainer is to resume from, if there is a state."""
        earlier = self.checkpoints.resume(self._read_state)
        if earlier is None:
            return None
        self.log.continue_from(earlier, self.start)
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
        corpora = [_parts(corpus.samples.tokens) for corpus in data.corpora.values()]
        return {
            "recipe": settings | {"options": self.trainer.options},
            "resume": resume,
            "start_step": self.start,
            "fork_step": rates.fork,
            "steps": rates.steps,
            "lr_factors": [rates.factor(step) for step in range(1, rates.steps + 1)],
            # Null for a mix, so that a trainer that knows only this key cannot ignore the weights.
            "train": corpora[0] if len(corpora) == 1 else None,
            "corpora": corpora,
            "mixes": [{"samples": count, "weights": weights} for count, weights in data.stretches],
            "validation": _parts(data.held_out),
            "validation_targets": data.validation_targets,
            "states": str(self.folder / "states"),
            "weights": str(self.folder / "weights"),
            "log": str(self.log.path),
            "result": str(self.folder / "result.json"),
        }

    def _answer(self, call: Call) -> Answer:
        self.has_begun |= call.kind == "open" and call.path == self.folder / REQUEST
        return self.judge.answer(call)

    def _start(self, watcher: Watcher) -> subprocess.Popen[bytes]:
        planned, python = self.trainer.environment, str(self.snapshot.python or sys.executable)
        check_environment(planned, self.snapshot.python, self.place)
        fetch_models(self.job)
        self.mirror.create()
        if watcher.way == "hook":
            self.mirror.fill_ahead()
        code = self.mirror.directory
        for name in ("states", "weights", "lent"):
            (self.folder / name).mkdir()
        (self.folder / "lent" / "trunkline").symlink_to(assets.PACKAGE)
        request = self.folder / REQUEST
        write_json(request, self._request())
        variables = thread_limits(self.job.threads) | {VARIABLE: str(request)} | planned.variables
        paths = [code, self.folder / "lent", variables.get("PYTHONPATH", os.getenv("PYTHONPATH"))]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
        variables["PATH"] = os.pathsep.join([str(Path(python).parent), os.getenv("PATH", "")])
        words = [word.replace("{python}", python) for word in self.trainer.command]
        variables |= pinned_cache(self.job.hub_models, self.folder / "hub")
        variables["PWD"] = str(code)
        with self.errors.path.open("ab") as errors:
            return watcher.start(words, variables, self.place, cwd=code, stderr=errors)

    def _pass_on_errors(self, last: bool = False) -> None:
        for line in self.errors.lines(last):
            print(line, file=sys.stderr, flush=True)
            self.last_errors.append(line)

    def _write_history(self, steps: int, folder: Path) -> None:
        (folder / HISTORY_FILE).write_bytes(save({"loss": self.log.history(steps)}))

    def _adopt_states(self, watcher: Watcher) -> None:
        """Move the states that the trainer has finished into the store."""
        names = (path.name for path in (self.folder / "states").iterdir())
        finished = sorted(int(name) for name in names if name.isdecimal())
        # After the listing, so that no state is taken that was saved after a refusal.
        watcher.check()
        for step in finished:
            self.log.read()
            if not self.start < step <= self.steps:
                raise InputError(f"{self.place}: it saved step {step}, which it was not to train")
            self.checkpoints.save(step, functools.partial(self._write_state, step))
            self.saved_steps.append(step)

    def _follow(self, process: subprocess.Popen[bytes], watcher: Watcher) -> None:
        progress = Progress("step", self.steps, self.start)
        while process.poll() is None:
            self._pass_on_errors()
            step = self.log.read()
            if step:
                progress.report(step, f"loss {self.log.losses[step - 1]:.4f}")
            self._adopt_states(watcher)
            if time_is_up() and not self.saved_steps:
                raise StalledError(f"{self.place}: the job's time ended before it saved a state")
            if time_is_up():
                raise OutOfTimeError(
                    f"the job's time is nearly up: saved at step {self.saved_steps[-1]:,}"
                )
            time.sleep(POLL_SECONDS)
        self._pass_on_errors(last=True)
        self.log.read(last=True)
        self._adopt_states(watcher)
        if process.returncode:
            # A budget charges the steps that it got through. Without a log, that may be all.
            if self.has_begun:
                progress.publish(self.log.last_step or self.steps)
            raise self._failure(process.returncode)

    def _failure(self, code: int) -> TrunklineError:
        how = f"was killed by signal {-code}" if code < 0 else f"ended with exit code {code}"
        if self.judge.denied and code > 0:
            return InputError(
                f"{self.place}: it {how}, after it tried to write to {self.judge.denied}. "
                'Tokens are read-only: give np.memmap mode="r", and copy a batch to change it.'
            )
        left_out = missing_module(self.judge, "\n".join(self.last_errors))
        return left_out or InfrastructureError(f"{self.place}: it {how}. That is no result.")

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
        if outcome["status"] == "diverged":
            outcome["diverged_at"] = self.log.diverged_at() or self.steps
        if self.log.started_over:
            outcome["started_over"] = True
        fork = self.recipe.rates.fork
        if outcome["status"] == "completed" and self.start < fork and fork not in self.saved_steps:
            warn(f"{self.place}: it saved no state at the fork, so longer horizons cannot continue")
        return outcome

    def run(self) -> None:
        began = time.monotonic()
        with Watcher(self._answer) as watcher, self._start(watcher) as process:
            try:
                self._follow(process, watcher)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        seconds = Seconds(train_seconds=time.monotonic() - began, evaluation_seconds=0.0)
        outcome = self._outcome()
        self._check_editable()
        weights = self.folder / "weights"
        copy_weights = functools.partial(shutil.copytree, weights, dirs_exist_ok=True)
        self.keep(
            outcome,
            seconds,
            write_weights=copy_weights if any(weights.iterdir()) else None,
            write_history=functools.partial(self._write_history, self.steps),
        )
        if outcome["loss"] is not None:
            points.append(self.folder, [{"step": self.steps, "val_loss": outcome["loss"]}])
        speed = self.steps_per_second(seconds)
        if speed:
            self.save_rate(speed, 0, children_peak_mb(), "measured by a run")
        say("diverged" if outcome["loss"] is None else f"loss {outcome['loss']:.6f}")


def children_peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 2**20


def _keep_outputs(run: CommandRun, attempt: Path) -> None:
    name = f"{run.job.identity[:12]}-{time.strftime('%Y%m%d-%H%M%S')}-{attempt.name[-4:]}"
    count = run.mirror.move_outputs(run.snapshot.directory / OUTPUTS / name)
    if count:
        say(f"the trainer wrote {count:,} file(s) under relative paths: see {OUTPUTS / name}")


def run_command(job: PretrainJob, attempt: Path) -> None:
    folder = attempt.resolve() / "trainer"
    folder.mkdir()
    run = CommandRun(job, folder)
    try:
        with following(job, job.label, job.identity, job.recipe.plain(), run.log.path):
            run.run()
    finally:
        _keep_outputs(run, attempt)
        shutil.rmtree(folder, ignore_errors=True)
