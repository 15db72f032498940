"""One fine-tune by a user's script, which need know nothing of Trunkline.

Its placeholders are filled in, and it runs with its files watched. The Transformers model that it
leaves in `{output}` becomes the run's weights, and its curves are read as any other tool's log is.
All else that it has written there is moved to where the user finds it.
"""

import math
import os
import platform
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trunkline.base.deadline import time_is_up
from trunkline.base.errors import InputError, StalledError, warn
from trunkline.base.processes import POLL_SECONDS
from trunkline.base.progress import say
from trunkline.data.documents import check_unchanged
from trunkline.importing.logs.read import read_logs
from trunkline.importing.logs.runs import LoggedRun
from trunkline.spec.arms import fill
from trunkline.spec.files import model_files
from trunkline.spec.training_jobs import ScriptJob
from trunkline.store.entries import new_entry
from trunkline.store.provenance import cpu_name
from trunkline.store.rates import save_rate
from trunkline.store.roots import Wanted
from trunkline.train.models.chat_files import copy_tokenizer
from trunkline.trial.starts import start_folder
from trunkline.watch.watcher import Watcher
from trunkline.worker.runners import RunRunner
from trunkline.worker.watched_command import WatchedCommand, children_peak_mb

READ_ONLY = "Its model and its data are read-only."
STATE = "trainer_state.json"


def _latest(paths: Iterator[Path]) -> Path | None:
    """Pick the file that is least deep, and of those in checkpoints the one with the last step."""

    def order(path: Path) -> tuple[int, bool, int]:
        step = path.parent.name.rpartition("-")[2]
        return len(path.parts), step.isdecimal(), -int(step) if step.isdecimal() else 0

    return min(sorted(paths), key=order, default=None)


def _model_in(output: Path, place: str, kept: Path) -> Path:
    has_weights = (
        p for p in output.rglob("config.json") if any(p.parent.glob("model*.safetensors"))
    )
    config = _latest(has_weights)
    if config:
        return config.parent
    cause = "no model in the safetensors format. Have it call save_pretrained there"
    if any(output.rglob("adapter_config.json")):
        cause = "only an adapter. Have it save what merge_and_unload returns"
    kept_at = f" What it wrote is in {kept}." if any(output.iterdir()) else ""
    raise InputError(f'{place}: it ended well, and "{{output}}" holds {cause}.{kept_at}')


def _logged(logs: list[Path], place: str) -> LoggedRun | None:
    """Read the first of these logs that has a loss."""
    causes = []
    for path in (path for path in logs if path.is_file() and path.stat().st_size):
        try:
            run, *others = read_logs([path])
        except InputError as error:
            causes.append(str(error).replace(str(path.parent) + "/", ""))
            continue
        if not others and (run.loss_name or run.validation_names):
            return run
    warn(f"{place}: no loss was found in its log, so the run has no curve. {' '.join(causes[:1])}")
    return None


def _result(run: LoggedRun | None) -> dict[str, Any]:
    """Make a result like a fine-tune's, at those steps at which the script has logged anything."""
    curves: dict[str, dict[int, float | None]] = {}
    for name, points in run.metrics.items() if run else ():
        kept = points.surviving()
        values = [value if math.isfinite(value) else None for value in kept.values.tolist()]
        curves[name] = dict(zip(kept.steps.tolist(), values, strict=True))
    losses = curves.pop(run.loss_name, {}) if run and run.loss_name else {}
    steps = sorted({*losses, *(step for curve in curves.values() for step in curve)})
    result: dict[str, Any] = {"steps": steps, "losses": list(map(losses.get, steps))}
    result["logged"] = {name: list(map(curve.get, steps)) for name, curve in curves.items()}
    held_out = [curves[name] for name in run.validation_names] if run else []
    # Of several, none is known to be the one to rank by.
    if len(held_out) == 1:
        kept_losses = {"steps": list(held_out[0]), "losses": list(held_out[0].values())}
        result["validation"] = kept_losses | {"keeps_the_last": True}
    is_finite = all(curve[max(curve)] is not None for curve in filter(None, [losses, *held_out]))
    return result | {"status": "completed" if is_finite else "diverged"}


class ScriptRunner(RunRunner[ScriptJob]):
    def _words(self, command: WatchedCommand, paths: dict[str, Path | None]) -> list[str]:
        recipe, files = self.job.recipe, self.job.files
        given = recipe.trainer.options | {"seed": recipe.seed, "ranks": recipe.world_size}
        values = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in given.items()}
        values |= {name: str(path) for name, path in paths.items()} | {"python": command.python}
        values |= {name: str(each[0].path) for name, each in files.items()}
        # A placeholder that is a whole word gives a word for each of its files.
        several = {f"{{{name}}}": [str(file.path) for file in files[name]] for name in files}
        words = recipe.trainer.command
        return [each for word in words for each in several.get(word) or [fill(word, values)]]

    def _run(self, command: WatchedCommand, output: Path) -> Path | None:
        """Run the script to its end, and return the folder of the model that it started from."""
        with Watcher(command.judge.answer) as watcher:
            command.prepare(watcher)
            start = start_folder(self.job, command.folder)
            paths = {"model": start, "output": output, "log": command.folder / "own.log"}
            variables = {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
            with command.start(watcher, self._words(command, paths), variables, True) as process:
                try:
                    while process.poll() is None:
                        command.pass_on()
                        if time_is_up():
                            raise StalledError(
                                f"{command.place}: the job's time ended before the script did, and "
                                "a script cannot go on in another job"
                            )
                        time.sleep(POLL_SECONDS)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        command.pass_on(last=True)
        if process.returncode:
            raise command.failure(process.returncode, READ_ONLY)
        return start

    def _store(self, command: WatchedCommand, output: Path, start: Path | None) -> None:
        job, store = self.job, self.store
        command.check_editable()
        data = [file for files in job.files.values() for file in files]
        check_unchanged([*data, *job.snapshot.in_place, *(job.folder.files if job.folder else ())])
        logs = [command.folder / "own.log", _latest(output.glob(STATE)), command.printed.path]
        logs.append(_latest(output.rglob(STATE)))
        result = _result(_logged(list(filter(None, logs)), command.place)) | {"base": job.base}
        taken: list[Path] = []
        if result["status"] == "completed":
            model = _model_in(output, command.place, command.outputs)
            taken = model_files(model)
            if job.keep.weights != "none" or Wanted.by_others(store, job.root).weights_of(
                job.identity
            ):
                with new_entry(store.staged_weights(job.identity)) as entry:
                    for path in taken:
                        shutil.copyfile(path, entry / path.name)
                    if start and not any(entry.glob("tokenizer*")):
                        copy_tokenizer(start, entry)
        name = cpu_name() if job.device == "cpu" else job.hardware
        with store.new_run(job.identity, job.recipe.plain(), result, name):
            say(result["status"])
        for path in taken:
            path.unlink(missing_ok=True)

    def carry_out(self, job_file: Path, folder: Path, nodes: int) -> None:
        job, own, began = self.job, folder.resolve() / "trainer", time.monotonic()
        output = own / "output"
        output.mkdir(parents=True)
        command = WatchedCommand(job, job.recipe.trainer, job.snapshot, own)
        try:
            self._store(command, output, self._run(command, output))
        finally:
            command.keep_outputs()
            if any(path.is_file() for path in output.rglob("*")):
                kept = job.snapshot.directory / command.outputs
                kept.mkdir(parents=True, exist_ok=True)
                shutil.move(output, kept / "output")
                say(f"the script's other files are in {command.outputs}")
            shutil.rmtree(own, ignore_errors=True)
        rate = {"seconds": time.monotonic() - began, "memory_mb": children_peak_mb()}
        save_rate(
            self.store, job.rate_key, rate | {"source": f"measured by a run on {platform.node()}"}
        )
