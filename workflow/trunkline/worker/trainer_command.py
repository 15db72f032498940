"""One run of a sweep, trained by a user's command. `docs/own-code.md` has the contract.

The command gets a JSON request with the settings, the token files, the schedule and any state to
resume from, and runs with its files watched. Meanwhile `CommandRun` follows its log, moves the
states that it saves into the store, and stops it when the job's time is up. At the end its result
and its weights are stored like those of any run.
"""

import functools
import json
import math
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import (
    InputError,
    OutOfTimeError,
    StalledError,
    warn,
)
from trunkline.base.processes import POLL_SECONDS
from trunkline.base.progress import Progress, say
from trunkline.base.tail import Tail
from trunkline.data.stream import Stream
from trunkline.live import points
from trunkline.live.following import following
from trunkline.spec.recipes import UserSizes
from trunkline.spec.training_jobs import PretrainJob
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
from trunkline.watch.watcher import Watcher
from trunkline.worker.watched_command import WatchedCommand, children_peak_mb

# The longest line that is read from a trainer's log.

LONGEST_LINE = 2**24


class TrainerLog:
    """The losses that a trainer logs. Its log is optional, so a fault in it is only a warning."""

    def __init__(self, path: Path, steps: int, place: str) -> None:
        self.path, self._place = path, place
        self._tail = Tail(path, LONGEST_LINE)
        self.losses = np.full(steps, math.nan, np.float32)
        self._logged = np.zeros(steps, bool)
        self._start = 0
        self._warned: set[str] = set()
        self.started_over = False
        # The highest step that this job has logged.
        self.last_step = 0

    def continue_from(self, earlier: NDArray[np.float32], step: int) -> None:
        self.losses[: len(earlier)] = earlier
        self._logged[: len(earlier)] = True
        self._start = step

    def _leave_out(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn(f"{self._place}: {cause}. Such lines are left out of the curves.")

    def _take(self, line: str) -> int:
        """Take in one line, and return its step, or 0 if it has no loss of this job's."""
        try:
            entry = json.loads(line)
            if "loss" not in entry:
                return 0
            step = int(entry["step"])
            loss = math.nan if entry["loss"] is None else float(entry["loss"])
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            self._leave_out('a line of its log is no JSON with a "step" and a "loss"')
            return 0
        if not self._start < step <= len(self.losses):
            self.started_over |= 0 < step < self._start
            self._leave_out(f"it logged a step outside {self._start + 1} to {len(self.losses)}")
            return 0
        with np.errstate(over="ignore"):
            self.losses[step - 1] = loss
        self._logged[step - 1] = True
        self.last_step = max(self.last_step, step)
        return step

    def read(self, last: bool = False) -> int:
        """Take in the new lines, and return the highest step among them, or 0."""
        try:
            return max(map(self._take, self._tail.lines(last)), default=0)
        except OSError as error:
            self._leave_out(f"its log cannot be read ({error.strerror})")
            return 0

    def history(self, steps: int) -> NDArray[np.float32]:
        """Give the losses up to a step. A step that was not logged gets the next logged loss."""
        logged = np.flatnonzero(self._logged[:steps])
        if not len(logged):
            return self.losses[:0]
        following = np.searchsorted(logged, np.arange(steps)).clip(max=len(logged) - 1)
        return self.losses[logged[following]]

    def diverged_at(self) -> int | None:
        """Find the first logged step from which no loss is finite. Mixed precision can recover."""
        logged = np.flatnonzero(self._logged)
        last_finite = logged[np.isfinite(self.losses[logged])].max(initial=-1)
        after = logged[logged > last_finite]
        return int(after[0]) + 1 if len(after) else None


# The folder of the trainer's own files in a state's entry, beside our history of losses.
THEIRS = "trainer"
REQUEST = "request.json"
READ_ONLY = 'Tokens are read-only: give np.memmap mode="r", and copy a batch to change it.'


def _parts(stream: Stream) -> list[dict[str, Any]]:
    """Describe where a stream's tokens lie, as JSON."""
    return [
        part._asdict() | {"path": str(part.path), "dtype": part.dtype.str} for part in stream.parts
    ]


class CommandRun(SweepRun):
    def __init__(self, job: PretrainJob, folder: Path) -> None:
        assert job.recipe.trainer and job.snapshot
        super().__init__(job, Ranks(), cpu_name() if job.device == "cpu" else job.hardware)
        self.trainer = job.recipe.trainer
        self.folder, self.place = folder, f"{job.place}.trainer"
        self.steps = self.recipe.rates.steps
        self.log = TrainerLog(folder / points.FILE, self.steps, self.place)
        self.saved_steps: list[int] = []
        self.command = WatchedCommand(job, self.trainer, job.snapshot, folder)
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

    def _write_state(self, step: int, folder: Path) -> None:
        self.data.check_files()
        self.command.check_editable()
        (self.folder / "states" / str(step)).rename(folder / THEIRS)
        self._write_history(step, folder)

    def _resume(self) -> str | None:
        """Copy out the state to resume from, if there is one, and return its folder."""
        earlier = self.checkpoints.resume(self._read_state)
        if earlier is None:
            return None
        self.log.continue_from(earlier, self.start)
        return str(self.folder / "resume")

    def _request(self) -> dict[str, Any]:
        """Build the request, which tells the trainer what to train and where to write."""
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
        return self.command.judge.answer(call)

    def _start(self, watcher: Watcher) -> subprocess.Popen[bytes]:
        self.command.prepare(watcher)
        for name in ("states", "weights"):
            (self.folder / name).mkdir()
        write_json(self.folder / REQUEST, self._request())
        words = [word.replace("{python}", self.command.python) for word in self.trainer.command]
        return self.command.start(watcher, words, {VARIABLE: str(self.folder / REQUEST)})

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
        """Relay the trainer's progress and store its states, until it ends or time is up."""
        progress = Progress("step", self.steps, self.start)
        while process.poll() is None:
            self.command.pass_on()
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
        self.command.pass_on(last=True)
        self.log.read(last=True)
        self._adopt_states(watcher)
        if process.returncode:
            # A budget charges the steps that it got through. Without a log, that may be all.
            if self.has_begun:
                progress.publish(self.log.last_step or self.steps)
            raise self.command.failure(process.returncode, READ_ONLY)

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
        self.command.check_editable()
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


def run_command(job: PretrainJob, attempt: Path) -> None:
    folder = attempt.resolve() / "trainer"
    folder.mkdir()
    run = CommandRun(job, folder)
    try:
        with following(job, job.label, job.identity, job.recipe.plain(), run.log.path):
            run.run()
    finally:
        run.command.keep_outputs()
        shutil.rmtree(folder, ignore_errors=True)
