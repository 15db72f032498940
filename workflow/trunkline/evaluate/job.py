"""The job that scores one stored run, and stores each evaluation as soon as it has it."""

import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save

from trunkline.base.errors import InputError
from trunkline.base.progress import say
from trunkline.data.documents import check_unchanged
from trunkline.evaluate.function import scores_of
from trunkline.evaluate.metrics import METRICS, items_of
from trunkline.evaluate.scores import Scores
from trunkline.evaluate.stored_run import BaseModel, StoredRun
from trunkline.spec.jobs import Scored, ScoringJob
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.evaluations import ITEMS_FILE, chosen_value, has_evaluation, new_evaluation
from trunkline.store.provenance import unknown_origin
from trunkline.store.store import Record, Store
from trunkline.train import user_code
from trunkline.train.device import device_name, keep_freed_memory, open_device

TRIAL_ITEMS, TRIAL_SECONDS = 8, 120


def _by_function(
    job: ScoringJob, run: StoredRun, scored: Scored, scratch: Path, most: int | None = None
) -> Scores:
    assert scored.recipe.function
    given = [run.model(scratch), run.tokenizer(scratch)]
    data = scored.recipe.data
    if data:
        items = items_of(run.store, scored)[:most]
        given.append([{"text": item} if isinstance(item, str) else item for item in items])
    function = user_code.imported(job, scored.recipe.function)
    torch.manual_seed(0)
    with torch.no_grad():
        return scores_of(function(*given), scored.place)


def _scores(job: ScoringJob, run: StoredRun, scratch: Path) -> Iterator[tuple[Scored, Scores]]:
    model = functools.cache(run.scorable)
    for scored in job.evaluations:
        recipe = scored.recipe
        if has_evaluation(run.store, job.run, recipe.identity):
            continue
        if recipe.function:
            yield scored, _by_function(job, run, scored, scratch)
        else:
            items = items_of(run.store, scored)
            yield scored, METRICS[recipe.metric](model(), items, scored.place)


def _keep(job: ScoringJob, scored: Scored, scores: Scores, device: torch.device) -> None:
    store, result = Store(job.store), scores.result()
    parents = job.recipe.made_from if job.scores_the_base else []
    if scored.chosen_metric:
        # At the first run, while its weights are still there.
        chosen_value(result, scored.chosen_metric, scored.place)
    with new_evaluation(store, scored.recipe, result, device_name(device), parents) as folder:
        # By their place in the record, since a user's names could be anything.
        arrays = {
            str(place): np.stack(ratio) for place, ratio in enumerate(scores.metrics.values())
        }
        (folder / ITEMS_FILE).write_bytes(save(arrays))
    values = (f"{name} {value}" for name, value in result["metrics"].items())
    say(f"{scored.name}: {', '.join(values)}")


def _try_function(job: ScoringJob, run: StoredRun, scratch: Path) -> None:
    """Raise what would go wrong with a function after the run has been paid for."""
    (scored,) = job.evaluations
    assert scored.recipe.function
    if isinstance(job.recipe, PretrainRecipe) and job.recipe.trainer:
        # Only the trainer can make its model.
        user_code.imported(job, scored.recipe.function)
        return
    try:
        scores = _by_function(job, run, scored, scratch, TRIAL_ITEMS)
    except Exception:
        if not scored.recipe.data:
            raise
        # It may only need more items.
        scores = _by_function(job, run, scored, scratch)
    if scored.chosen_metric:
        chosen_value(scores.result(), scored.chosen_metric, scored.place)


def _try(job: ScoringJob, run: StoredRun, scratch: Path) -> None:
    # A function that has got so far is taken to work. This process is the trial's alone.
    timer = threading.Timer(TRIAL_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()
    try:
        with user_code.from_snapshot(job):
            _try_function(job, run, scratch)
    except InputError as error:
        raise InputError(
            f"{error} That was on an untrained model, so nothing has been trained. If it works "
            f'only on a trained one, set "try_first: false" for {job.evaluations[0].name}.'
        ) from None


def score(job: ScoringJob, scratch: Path) -> None:
    """Score what the store lacks of a job's evaluations, in this process."""
    store = Store(job.store)
    device = open_device(job.device, job.threads, job.place)
    if device.type == "cpu":
        keep_freed_memory()
    tokenizer = next(iter(job.tokenizers), None)
    build = functools.partial(user_code.make_model, job)
    kind = BaseModel if job.scores_the_base or job.is_a_trial else StoredRun
    if kind is BaseModel:
        record = Record(job.run, job.recipe.plain(), {}, unknown_origin(0))
    else:
        record = store.read(job.run)
    run = kind(store, record, device, job.place, tokenizer, build, job.base_folder)
    try:
        if job.is_a_trial:
            _try(job, run, scratch)
            return
        with user_code.from_snapshot(job):
            for scored, scores in _scores(job, run, scratch):
                check_unchanged(job.snapshot.in_place if job.snapshot else [])
                _keep(job, scored, scores, device)
    except torch.OutOfMemoryError:
        raise InputError(
            f"{job.evaluations[0].place}: a run is scored on one GPU, and this one does not fit "
            f"{device_name(device)}. Its weights are stored, so score them on a larger card."
        ) from None
