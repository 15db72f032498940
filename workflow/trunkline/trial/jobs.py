"""The jobs that run arms: a pair, a search for each arm's limits, or a single fine-tune.

Each runs its trials in child processes through a `Launcher`, and then stores what it found whole,
or not at all. It also saves the time that it took, for later estimates. The search for the longest
rows is here, and those of an OOM study are in `searches.py`.
"""

import platform
import time
from pathlib import Path
from typing import Any, TypedDict

from trunkline.base.progress import say
from trunkline.base.startup import release_memory
from trunkline.spec.parts import PretrainModel
from trunkline.spec.recipes import Boundary, Longest, Pair, Settings, run_recipe
from trunkline.spec.training_jobs import FinetuneJob, PairJob
from trunkline.store.prepared import require_prepared, shard_path
from trunkline.store.rates import card_key, save_rate
from trunkline.store.roots import Wanted
from trunkline.store.states import RunStates
from trunkline.store.steplog import cut_short, longer_run
from trunkline.store.store import Store
from trunkline.trial.launcher import Launcher, check_libraries, launching
from trunkline.trial.searches import find_boundary, find_settings, last_true
from trunkline.trial.starts import start_folder


def _run_arm(launcher: Launcher, arm: str) -> dict[str, Any]:
    say(f"arm {arm}: starting")
    result = launcher.run(arm)
    say(f"arm {arm}: {result['status']}")
    return result


class LongestFound(TypedDict):
    """An arm's longest rows, what stopped the search there, and each trial's result."""

    longest: int
    limited_by: str
    trials: list[dict[str, Any]]
    device_name: str


def _longest(launcher: Launcher, search: Longest, arm: str) -> LongestFound:
    """Search for the longest rows that an arm fits, in multiples of `search.step`."""
    trials: list[dict[str, Any]] = []

    def fits(steps: int) -> bool:
        length = steps * search.step
        recipe = launcher.job.arms[arm].model_copy(update={"max_length": length})
        trials.append(launcher.run(arm, recipe) | {"length": length})
        say(f"arm {arm}: {length:,} tokens: {trials[-1]['status']}")
        return bool(trials[-1]["status"] == "completed")

    def limit() -> int:
        """Give the longest row to try. The first trial tells the model's most positions."""
        return min(search.up_to, (trials[0].get("positions") if trials else 0) or search.up_to)

    longest = search.step * last_true(fits, lambda: limit() // search.step)
    failed = any(trial["status"] != "completed" for trial in trials)
    limited_by = "up_to" if limit() == search.up_to else "model"
    return {
        "longest": longest,
        "limited_by": "memory" if failed else limited_by,
        "trials": trials,
        "device_name": trials[0]["device_name"],
    }


def _source(what: str, device_name: str) -> str:
    return f"measured by {what} on {platform.node()} ({device_name})"


def run_pair(job: PairJob, folder: Path, nodes: int) -> None:
    """Run both arms in turn, and store the result. The caller holds the job's lock."""
    recipe, store, began = job.recipe, Store(job.store), time.monotonic()
    check_libraries(job, recipe.libraries)
    result: dict[str, Any]
    with launching(job, folder, nodes) as launcher:
        if isinstance(recipe, Pair):
            result = {arm: _run_arm(launcher, arm) for arm in recipe.order}
        elif isinstance(recipe, Settings):
            result = find_settings(launcher, recipe)
        elif isinstance(recipe, Boundary):
            result = {arm: find_boundary(launcher, recipe, arm) for arm in job.arms}
        else:
            result = {arm: _longest(launcher, recipe, arm) for arm in job.arms}
    name = result.get("a", result)["device_name"]
    with store.new_run(recipe.identity, recipe.plain(), result, name):
        say("storing the result")
    measured = {"seconds": time.monotonic() - began, "source": _source("a pair", name)}
    save_rate(store, job.rate_key, measured)


def _with_its_start(job: FinetuneJob, scratch: Path) -> FinetuneJob:
    """Lay out what a run needs of the one that it starts from. Our own Llama is read in place."""
    recipe, store = job.recipe, Store(job.store)
    parents = (run_recipe(store.read(parent).recipe) for parent in recipe.made_from)
    if not recipe.trl and all(isinstance(parent.model, PretrainModel) for parent in parents):
        return job
    folders = {"start_folder": start_folder(job, scratch)}
    if folders["start_folder"] and not recipe.tokenizer:
        from trunkline.data.chat import tokenize_late

        shard = shard_path(require_prepared(store, recipe.data.identity)[0], 0)
        folders["rows_folder"] = tokenize_late(shard, folders["start_folder"], scratch, job.place)
    return job.model_copy(update=folders)


def run_finetune(job: FinetuneJob, folder: Path, nodes: int) -> None:
    """Train one fine-tune and store it, with smaller micro-batches if it runs out of memory.

    A run that pruning stops early is cut from a longer stored one, if no weights are wanted.
    """
    recipe, store = job.recipe, Store(job.store)
    if Wanted.by_others(store, job.root).weights_of(job.identity):
        job = job.model_copy(update={"keep": job.keep.model_copy(update={"weights": "all"})})
    longer = longer_run(store, recipe) if job.keep.weights == "none" else None
    if longer:
        result = cut_short(longer.result, recipe)
        with store.new_run(job.identity, recipe.plain(), result, result["device_name"]):
            say(f"taken from {longer.identity[:12]}, which went further")
        return
    check_libraries(job, recipe.trl.libraries if recipe.trl and not job.pythons else {})
    with launching(job, folder, nodes) as launcher:
        launcher.job = job = _with_its_start(job, launcher.folder)
        while "most_rows" in (result := launcher.run(job.ARM) | {"base": job.base}):
            launcher.job = job.model_copy(update={"most_rows": result["most_rows"]})
            say(f"out of memory, so trying again with at most {result['most_rows']} rows in a pass")
            release_memory()
    name, earlier = result["device_name"], result.pop("earlier", [])
    with store.new_run(job.identity, recipe.plain(), result, name, earlier):
        say(f"{result['status']} at step {len(result['losses']):,}")
    if not recipe.stop_after or result["status"] != "completed":
        RunStates(store, recipe).finish("none", ends_chain=True)
    if job.device == "cuda":
        save_rate(store, card_key(job.hardware), {"name": name})
    # For each token of the planner's bound, which counts every row as full.
    bound = len(result["losses"]) * recipe.step_tokens
    rate = sum(result["step_seconds"]) / bound
    save_rate(store, job.rate_key, {"seconds_per_token": rate, "source": _source("a run", name)})
