"""Carrying out a scoring job: here, or as `python -m trunkline.worker.scoring JOB_FILE FOLDER`.

A built-in pretrained model is scored in this process, unless it was trained on several GPUs. Any
other is scored in a child, which is watched if it runs a user's code. Each function then has a
judge of its own, and so may read only its own files. Weights that were kept only to be scored are
removed once all their scores are stored.
"""

import os
import platform
import sys
import time
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.processes import child_process, module_command, supervise, thread_limits
from trunkline.base.progress import say
from trunkline.base.startup import large_module, release_memory
from trunkline.spec.jobs import read_job, write_job
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import TransformersModel
from trunkline.spec.scoring_jobs import PART, ScoringJob
from trunkline.store.attempts import Attempt, recording
from trunkline.store.entries import remove_entry, write_json
from trunkline.store.evaluations import has_evaluation
from trunkline.store.rates import save_rate
from trunkline.store.roots import Wanted
from trunkline.store.store import Store
from trunkline.watch.calls import GO_AHEAD, Answer, Call
from trunkline.watch.judge import Judge
from trunkline.watch.observed import drop_notes
from trunkline.watch.watcher import Watcher

MODULE = "trunkline.worker.scoring"


def is_scored(job: ScoringJob) -> bool:
    """Say whether a job has nothing left to do. A run that diverged has no weights to score."""
    store = Store(job.store)
    if store.has(job.run) and store.read(job.run).result["status"] != "completed":
        return True
    return all(has_evaluation(store, job.run, identity) for identity in job.identities)


def _score_here(job: ScoringJob, folder: Path) -> None:
    large_module("trunkline.evaluate.job").score(job, folder)


class Judges:
    """Judges each call of a scoring's process by the part of the job that it has reached."""

    def __init__(self, job: ScoringJob, job_file: Path, folder: Path) -> None:
        self._job_file, self._folder = job_file, folder.absolute()
        self._parts = {f"{PART}{number}": part for number, part in enumerate(job.parts)}
        self._judge: Judge | None = None

    def answer(self, call: Call) -> Answer:
        if call.path.name in self._parts and call.path.parent.samefile(self._folder):
            part = self._parts.pop(call.path.name)
            drop_notes()
            self._judge = Judge(part.snapshot, part, [self._job_file]) if part.snapshot else None
        return self._judge.answer(call) if self._judge else GO_AHEAD


def _score_in_a_child(job: ScoringJob, job_file: Path, folder: Path) -> None:
    command = module_command(MODULE, job_file.absolute(), folder)
    variables = thread_limits(job.threads)
    if not job.runs_users_code:
        supervise({"the scoring": (command, variables)}, folder, job.place)
        return
    # Otherwise it keeps the network, and the watch sees to it that the base is the pinned one.
    if job.named_models or (job.listed_models and os.getenv("HF_HUB_OFFLINE")):
        from trunkline.data.fetch import fetch_models, pinned_cache

        fetch_models(job)
        variables |= pinned_cache(job.hub_models, folder / "hub")
    with Watcher(Judges(job, job_file, folder).answer) as watcher:
        child = (command, watcher.variables(variables))
        supervise({"the scoring": child}, folder, job.place, watcher.enter_child)


def try_out(job: ScoringJob) -> None:
    """Try an evaluation's function on an untrained model, unless a job has done so already."""
    store = Store(job.store)
    mark = store.root / "checks" / f"tried-{job.identity}.json"
    if mark.exists():
        return
    with store.lock(job.identity):
        if mark.exists():
            return
        say(job.label)
        attempt = Attempt(job.identity, job.label, job.device, job.devices, None, job.uses)
        attempt.root, attempt.section = job.root, job.section
        with recording(store, attempt) as folder:
            write_job(folder / "job.json", job)
            _score_in_a_child(job, folder / "job.json", folder)
        write_json(mark, True)
        store.retire_lock(job.identity)


def _shares_the_process(job: ScoringJob) -> bool:
    """Say whether this process may hold the model, as it does when it trains a run itself.

    Other runs train in children, which must find the GPU free and no threads started.
    """
    is_one_of_ours = isinstance(job.recipe.model, PretrainModel | TransformersModel)
    is_one_of_ours = is_one_of_ours and not job.runs_users_code
    return is_one_of_ours and (job.device == "cpu" or job.recipe.world_size == 1)


def run_scoring(job: ScoringJob, job_file: Path, folder: Path) -> None:
    """Score a run, note how long that took, and drop weights that were kept only for this."""
    store, began = Store(job.store), time.monotonic()
    if not (store.has(job.run) or job.scores_the_base):
        raise InputError(f"{job.place}: the run {job.run[:12]} is not stored, so it is not scored")
    if (
        job.recipe.kind == "pretrain"
        and job.recipe.trainer
        and not store.weights_path(job.run).is_dir()
    ):
        raise InputError(f'{job.place}.trainer: it left nothing in "weights" for the evaluations')
    if _shares_the_process(job):
        _score_here(job, folder)
        release_memory()
    else:
        _score_in_a_child(job, job_file, folder)
    source = f"measured by scoring on {platform.node()}"
    save_rate(store, job.rate_key, {"seconds": time.monotonic() - began, "source": source})
    wanted = job.drops_weights_after
    is_over = wanted and all(has_evaluation(store, job.run, identity) for identity in wanted)
    if is_over and not Wanted.by_others(store, job.root).weights_of(job.run):
        remove_entry(store.weights_path(job.run))


def main(job_file: str, folder: str) -> None:
    with child_process(Path(folder)):
        job = read_job(Path(job_file))
        assert isinstance(job, ScoringJob)
        _score_here(job, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
