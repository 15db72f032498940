"""A fine-tune that stops on the way is the beginning of any longer one, and need not be trained."""

from typing import Any

from trunkline.spec.recipes import FinetuneRecipe
from trunkline.store.steplog import SERIES
from trunkline.store.store import Record, Store


def longer_run(store: Store, recipe: FinetuneRecipe) -> Record | None:
    """A stored run that has gone past this one's stop, if there is any."""
    if not (recipe.stop_after and recipe.validations):
        return None
    for stop in (*range(recipe.stop_after + 1, recipe.validations), None):
        identity = recipe.model_copy(update={"stop_after": stop}).identity
        if store.has(identity):
            return store.read(identity)
    return None


def cut_short(result: dict[str, Any], recipe: FinetuneRecipe) -> dict[str, Any]:
    """A longer run's result, as it stood at this one's stop."""
    last = recipe.last_step(result["planned_steps"])
    if len(result["losses"]) <= last:
        return result
    count = sum(step <= last for step in result["validation"]["steps"])
    validation = {key: values[:count] for key, values in result["validation"].items()}
    series = {key: result[key][:last] for key in SERIES.values()}
    return result | series | {"status": "completed", "validation": validation}
