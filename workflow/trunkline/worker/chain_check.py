"""Checking that a user's trainer really chains, with short runs in temporary stores.

A run of 12 steps has to save a state at its fork. A run of 24 steps is then trained once from that
state and twice from scratch. The chained run has to end at the same loss as one from scratch, or
within a few times the difference between those two.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from trunkline.base.errors import TrunklineError
from trunkline.base.folders import WORK
from trunkline.spec.data_jobs import DataJob, samples_to_prepare
from trunkline.spec.jobs import Job, write_job
from trunkline.spec.options import Keep
from trunkline.spec.parts import Wsd
from trunkline.spec.training_jobs import PretrainJob
from trunkline.store.states import saved_states
from trunkline.store.store import Store
from trunkline.worker.runner import run_job

SHORT, LONG, SCHEDULE = 12, 24, Wsd(warmup_steps=4, decay_percent=25)
EVALUATION_BATCHES = 4
# Where runs do not repeat, a chained one may be this many times as far off as they are apart.
NOISE_FACTOR = 4


class Check(NamedTuple):
    check: str
    passed: bool
    message: str


def _shortened(job: PretrainJob, steps: int, store: Path) -> PretrainJob:
    recipe = job.recipe
    short: dict[str, Any] = {
        "horizon": steps * recipe.batch_tokens / recipe.parameters,
        "schedule": SCHEDULE,
    }
    short["evaluation_tokens"] = EVALUATION_BATCHES * recipe.batch_tokens
    changes: dict[str, Any] = {
        "store": store,
        "keep": Keep(weights="none"),
        "label": f"{steps} steps",
    }
    changes |= {"shorter": None, "trials": []}
    return job.unseen().model_copy(update=changes | {"recipe": recipe.model_copy(update=short)})


def _run(job: Job, folder: Path) -> Any:
    path = folder / "job.json"
    write_job(path, job)
    run_job(path)
    return Store(job.store).read(job.identity).result if isinstance(job, PretrainJob) else None


def _checks(job: PretrainJob, folder: Path) -> Iterator[Check]:
    stores = [folder / name for name in ("chained", "scratch", "again")]
    for store in stores:
        store.mkdir()
        for name in ("data", "tokenizers"):
            (store / name).symlink_to(job.store / name)
    short = _shortened(job, SHORT, stores[0])
    _run(short, folder)
    fork = short.recipe.rates.fork
    saved = fork in [state.step for state in saved_states(Store(stores[0]), short.recipe.trunk)]
    yield Check("fork", saved, f"it saves {'a' if saved else 'no'} state at the fork, step {fork}")
    results = [_run(_shortened(job, LONG, store), folder) for store in stores]
    chained, scratch, again = (result["loss"] for result in results)
    if results[0].get("started_over"):
        yield Check("runs", False, "it logged steps before the fork again. Does it resume?")
    if None in (chained, scratch, again):
        yield Check("chain", False, "a run diverged, so nothing can be compared. Lower the lr")
    elif saved:
        gap, noise = abs(chained - scratch), abs(again - scratch)
        words = f"a chained run ends at {chained!r}, and one from scratch at {scratch!r}"
        if noise:
            words += f". Two from scratch differ by {noise:.2g}, so only a larger fault would show"
        elif gap:
            words += (
                ". Its state lacks something (the optimizer, random numbers, the place in the "
                "data), or its steps up to the fork depend on the horizon"
            )
        yield Check("chain", gap <= NOISE_FACTOR * noise, words)


def chain_checks(job: PretrainJob, corpora: list[DataJob]) -> Iterator[Check]:
    """Check the job's trainer. Only the data that these runs need goes into the study's store."""
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK, prefix="check-") as name:
        folder, recipe = Path(name).absolute(), job.recipe
        needed = samples_to_prepare(LONG * recipe.batch_size) * recipe.model.context + 1
        for data in corpora:
            assert data.demand
            demand = data.demand.model_copy(update={"prepare": needed, "repeats": True})
            _run(data.model_copy(update={"demand": demand}), folder)
        try:
            yield from _checks(job, folder)
        except TrunklineError as error:
            yield Check("runs", False, str(error))
