"""A trunk that has diverged once gives the runs that fork later their result without training."""

import shutil

from trunkline.base.progress import say
from trunkline.spec.jobs import PretrainJob
from trunkline.store.entries import check_entry
from trunkline.store.query import trunk_divergence
from trunkline.store.store import HISTORY_FILE, Store


def diverged_on_trunk(job: PretrainJob) -> bool:
    return not job.pilot and trunk_divergence(Store(job.store), job.shorter) is not None


def inherit_divergence(job: PretrainJob) -> None:
    """Store what training would give: the same steps as the shorter run, to the same end."""
    from trunkline.data.run_data import RunData

    assert job.shorter
    store, recipe = Store(job.store), job.recipe
    shorter = store.read(job.shorter)
    step = shorter.result["diverged_at"]
    # The shorter run may have read other corpora in its decay.
    outcome = {key: value for key, value in shorter.result.items() if key != "corpus_passes"}
    result = outcome | RunData(job).counts(step) | {"train_seconds": 0.0, "evaluation_seconds": 0.0}
    check_entry(store.run_path(job.shorter))
    last = shorter.provenance.copy()
    earlier = last.pop("earlier", [])
    last["step"] = step
    origins = last["device_name"], [*earlier, last]
    with store.new_run(job.identity, recipe.plain(), result, *origins) as folder:
        shutil.copyfile(store.run_path(job.shorter) / HISTORY_FILE, folder / HISTORY_FILE)
    say(f"its trunk diverged at step {step}")
