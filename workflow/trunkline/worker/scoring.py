"""Carrying out a scoring job: here, or as `python -m trunkline.worker.scoring JOB_FILE FOLDER`."""

import os
import platform
import sys
import time
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.processes import child_process, module_command, supervise, thread_limits
from trunkline.base.progress import say
from trunkline.base.startup import large_module, release_memory
from trunkline.spec.jobs import ScoringJob, read_job, write_job
from trunkline.spec.parts import PretrainModel
from trunkline.store.attempts import Attempt, recording
from trunkline.store.entries import remove_entry, write_json
from trunkline.store.evaluations import has_evaluation
from trunkline.store.rates import save_rate
from trunkline.store.roots import Wanted
from trunkline.store.store import Store
from trunkline.watch.judge import Judge
from trunkline.watch.watcher import Watcher

MODULE = "trunkline.worker.scoring"


def is_scored(job: ScoringJob) -> bool:
    """Whether a job has nothing to do. A run that diverged has no weights to score."""
    store = Store(job.store)
    if store.has(job.run) and store.read(job.run).result["status"] != "completed":
        return True
    return all(has_evaluation(store, job.run, identity) for identity in job.identities)


def _score_here(job: ScoringJob, folder: Path) -> None:
    large_module("trunkline.evaluate.job").score(job, folder)


def _score_in_a_child(job: ScoringJob, job_file: Path, folder: Path) -> None:
    command = module_command(MODULE, job_file.absolute(), folder)
    variables = thread_limits(job.threads)
    if not job.snapshot:
        supervise({"the scoring": (command, variables)}, folder, job.place)
        return
    # Otherwise it keeps the network, and the watch sees to it that the base is the pinned one.
    if job.named_models or (job.listed_models and os.getenv("HF_HUB_OFFLINE")):
        from trunkline.data.fetch import fetch_models, pinned_cache

        fetch_models(job)
        variables |= pinned_cache(job.hub_models, folder / "hub")
    with Watcher(Judge(job.snapshot, job, [job_file]).answer) as watcher:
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
    """Whether this process may hold the model, as it does that of a run which it trains itself.

    Other runs train in children, which must find the GPU free and no threads started.
    """
    is_one_of_ours = isinstance(job.recipe.model, PretrainModel) and not job.snapshot
    return is_one_of_ours and (job.device == "cpu" or job.recipe.world_size == 1)


def run_scoring(job: ScoringJob, job_file: Path, folder: Path) -> None:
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
