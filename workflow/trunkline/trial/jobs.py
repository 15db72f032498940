"""The jobs that run arms. What a job finds is stored whole, or not at all."""

import platform
import time
from pathlib import Path
from typing import Any, TypedDict

from trunkline.base.progress import say
from trunkline.base.startup import release_memory
from trunkline.spec.jobs import FinetuneJob, PairJob
from trunkline.spec.recipes import Boundary, Longest, Pair, Settings
from trunkline.store.rates import card_key, save_rate
from trunkline.store.roots import Wanted
from trunkline.store.states import RunStates
from trunkline.store.stopped import cut_short, longer_run
from trunkline.store.store import Store
from trunkline.trial.launcher import Launcher, check_libraries, launching
from trunkline.trial.oom_searches import find_boundary, find_settings
from trunkline.trial.search import last_true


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
    trials: list[dict[str, Any]] = []

    def fits(steps: int) -> bool:
        length = steps * search.step
        recipe = launcher.job.arms[arm].model_copy(update={"max_length": length})
        trials.append(launcher.run(arm, recipe) | {"length": length})
        say(f"arm {arm}: {length:,} tokens: {trials[-1]['status']}")
        return bool(trials[-1]["status"] == "completed")

    def limit() -> int:
        """The longest row to try. The first trial tells how many positions the model has."""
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


def run_finetune(job: FinetuneJob, folder: Path, nodes: int) -> None:
    recipe, store = job.recipe, Store(job.store)
    if Wanted.by_others(store, job.root).weights_of(job.identity):
        job = job.model_copy(update={"keep": job.keep.model_copy(update={"weights": "all"})})
    longer = longer_run(store, recipe) if job.keep.weights == "none" else None
    if longer:
        result = cut_short(longer.result, recipe)
        with store.new_run(job.identity, recipe.plain(), result, result["device_name"]):
            say(f"taken from {longer.identity[:12]}, which went further")
        return
    check_libraries(job, {})
    with launching(job, folder, nodes) as launcher:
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
    bound = len(result["losses"]) * recipe.step_rows * recipe.max_length
    rate = sum(result["step_seconds"]) / bound
    save_rate(store, job.rate_key, {"seconds_per_token": rate, "source": _source("a run", name)})
