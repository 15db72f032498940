"""The job that scores one stored run, and stores each evaluation as soon as it has it.

An evaluation is a built-in metric, tasks of the harness, or a user's function, whose return value
is checked and turned into metrics. Each function gets a model of its own, and finds nothing
imported of another's. The same job can score the model that a fine-tune starts from. It can also
try a user's function on an untrained model, so that a mistake shows before any training.
"""

import functools
import os
import random
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save

from trunkline.base.errors import InputError
from trunkline.base.progress import say
from trunkline.base.startup import release_memory
from trunkline.data.documents import check_unchanged
from trunkline.evaluate.metrics import METRICS, items_of
from trunkline.evaluate.scores import Ratio, Scores
from trunkline.evaluate.stored_run import BaseModel, StoredRun
from trunkline.spec.scoring_jobs import PART, Scored, ScoringJob
from trunkline.store.entries import write_json
from trunkline.store.evaluations import (
    ITEMS_FILE,
    SAMPLES_FILE,
    chosen_value,
    has_evaluation,
    new_evaluation,
)
from trunkline.store.migrations import unknown_origin
from trunkline.store.store import Record, Store
from trunkline.train import user_code
from trunkline.train.device import device_name, keep_freed_memory, leaving_no_trace, open_device

# The name of the metric of a function that returns no mapping.
ONLY_METRIC = "value"


def _ratio(given: Any) -> Ratio | None:
    """Convert a number, or one for each item, from any of Python's, NumPy's or torch's types."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    listed = plain if isinstance(plain, list | tuple) else [plain]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in listed]
    if not values or not all(isinstance(value, int | float) for value in values):
        return None
    return Ratio(np.array(values, float), np.ones(len(values)))


def scores_of(returned: Any, place: str) -> Scores:
    """Convert what a user's function returned to metrics, or refuse it."""
    named = returned if isinstance(returned, Mapping) else {ONLY_METRIC: returned}
    ratios = {name: _ratio(given) for name, given in named.items()}
    metrics = {name: ratio for name, ratio in ratios.items() if ratio and _is_a_name(name)}
    if not metrics or len(metrics) < len(named):
        raise InputError(
            f"{place}: its function must return a number, a list with a number for each item, or "
            f"a mapping from names to those. It returned {repr(returned)[:80]}."
        )
    return Scores(metrics)


def _is_a_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name.strip())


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
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    with torch.no_grad():
        return scores_of(function(*given), scored.place)


def _by_its_answers(run: StoredRun, scored: Scored, scratch: Path) -> Scores:
    """Score what needs the run as a Transformers model, which takes seconds to import."""
    from trunkline.evaluate import generation, harness
    from trunkline.evaluate.transformers_model import context_of

    model, tokenizer = run.transformers_model(scratch), run.tokenizer(scratch)
    if not scored.recipe.generating:
        return harness.score(model, tokenizer, run.store, scored)
    items, how = items_of(run.store, scored), scored.recipe.generating
    return generation.score(model, tokenizer, context_of(model), items, how)


def _scores(job: ScoringJob, run: StoredRun, scratch: Path) -> Iterator[tuple[Scored, Scores]]:
    model = functools.cache(run.scorable)
    for scored in job.evaluations:
        recipe = scored.recipe
        if has_evaluation(run.store, job.run, recipe.identity):
            continue
        if job.recipe.kind == "script" and not recipe.function and run.tokenizer(scratch) is None:
            raise InputError(f"{job.place}.trainer: it has saved no tokenizer beside its model")
        if recipe.function:
            yield scored, _by_function(job, run, scored, scratch)
        elif recipe.generating or recipe.prompting:
            yield scored, _by_its_answers(run, scored, scratch)
        else:
            items = items_of(run.store, scored)
            yield scored, METRICS[recipe.metric](model(), items, scored.place)


def _keep(job: ScoringJob, scored: Scored, scores: Scores, device: torch.device) -> None:
    store, result = Store(job.store), scores.result()
    parents = job.recipe.made_from if job.scores_the_base else []
    for metric in scored.chosen_metrics:
        # At the first run, while its weights are still there.
        chosen_value(result, metric, scored.place)
    with new_evaluation(store, scored.recipe, result, device_name(device), parents) as folder:
        # By their place in the record, since a user's names could be anything.
        arrays = {
            str(place): np.stack(ratio) for place, ratio in enumerate(scores.metrics.values())
        }
        (folder / ITEMS_FILE).write_bytes(save(arrays))
        if scores.samples:
            write_json(folder / SAMPLES_FILE, [sample._asdict() for sample in scores.samples])
    values = (f"{name} {value}" for name, value in result["metrics"].items())
    say(f"{scored.name}: {', '.join(values)}")


def _try_function(job: ScoringJob, run: StoredRun, scratch: Path) -> None:
    """Call a user's function on a few items, to raise its errors before the run is trained."""
    (scored,) = job.evaluations
    assert scored.recipe.function
    if getattr(job.recipe, "trainer", None):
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
    for metric in scored.chosen_metrics:
        chosen_value(scores.result(), metric, scored.place)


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


def _score_part(job: ScoringJob, device: torch.device, scratch: Path) -> None:
    store, tokenizer = Store(job.store), next(iter(job.tokenizers), None)
    build = functools.partial(user_code.make_model, job)
    kind = BaseModel if job.scores_the_base or job.is_a_first_try else StoredRun
    if kind is BaseModel:
        record = Record(job.run, job.recipe.plain(), {}, unknown_origin(0))
    else:
        record = store.read(job.run)
    run = kind(store, record, device, job.place, tokenizer, build, job.base_folder)
    if job.is_a_first_try:
        _try(job, run, scratch)
        return
    with user_code.from_snapshot(job), leaving_no_trace():
        for scored, scores in _scores(job, run, scratch):
            check_unchanged(job.snapshot.in_place if job.snapshot else [])
            _keep(job, scored, scores, device)


def score(job: ScoringJob, scratch: Path) -> None:
    """Score what the store lacks of a job's evaluations, in this process."""
    device = open_device(job.device, job.threads, job.place)
    if device.type == "cpu":
        keep_freed_memory()
    for number, part in enumerate(job.parts):
        # The watch hears of this, and from then on judges by that part's files.
        (scratch / f"{PART}{number}").write_bytes(b"")
        try:
            _score_part(part, device, scratch)
        except torch.OutOfMemoryError:
            raise InputError(
                f"{part.evaluations[0].place}: a run is scored on one GPU, and this one does not "
                f"fit {device_name(device)}. Its weights are stored, so score them on a larger one."
            ) from None
        release_memory()
