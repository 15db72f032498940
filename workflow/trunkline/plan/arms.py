"""An arm as it is planned: one recipe that trains in processes of its own.

An arm is a fine-tune, a GRPO trial or an outside command. `PlannedArm` holds its recipe with its
data and its interpreter. The functions here bound the tokens that it trains on, and fill in the
fields that all jobs with arms share.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.spec.combinations import model_sizes
from trunkline.spec.data_jobs import DataJob
from trunkline.spec.files import Outside
from trunkline.spec.recipes import (
    ArmRecipe,
    FinetuneRecipe,
    GrpoRecipe,
    OomRecipe,
    Pretrained,
    RunSource,
)


@dataclass(frozen=True)
class PlannedArm:
    """An arm's recipe, with a seed yet to be put in, and what its job needs beside that."""

    recipe: ArmRecipe
    data: DataJob | None
    python: Path | None
    # The libraries that it runs on, unless it has an environment of its own.
    libraries: list[str]
    outside: Outside | None = None
    # A bound on a fine-tune's steps. With epochs, its job finds their number.
    steps: int = 0
    # Whether a fine-tune's set-up gives the loss's chunk.
    names_chunk: bool = True

    @property
    def tokens(self) -> int:
        """The most tokens that it trains on."""
        recipe = self.recipe
        return (
            most_tokens(recipe, self.steps)
            if isinstance(recipe, FinetuneRecipe)
            else oom_tokens(recipe)
        )


def oom_tokens(recipe: OomRecipe) -> int:
    """Bound the tokens that a trial trains on. An outside command counts as zero."""
    if isinstance(recipe, GrpoRecipe):
        return recipe.steps * recipe.prompts * recipe.samples * recipe.response_length
    return 0


def last_to_set(layers: Mapping[str, Any], key: str) -> str:
    """Name the last layer that sets `key`, which is where a message should point."""
    return [name for name, layer in layers.items() if key in layer][-1]


def job_fields(context: Context, arms: Mapping[str, PlannedArm], threads: int) -> dict[str, Any]:
    """Collect the fields that every job with arms has beside its recipe."""
    named = (getattr(arm.recipe, "model", None) for arm in arms.values())
    models = [model for model in named if isinstance(model, Pretrained | RunSource)]
    folders = context.models.folders
    return {
        "store": context.store.root,
        "threads": threads,
        "hardware": context.study.hardware_label,
        "mfu": context.study.mfu,
        "tensorboard": context.study.tensorboard_path,
        "trackio": context.study.trackio,
        "pythons": {name: arm.python for name, arm in arms.items() if arm.python},
        "folders": {m.identity: folders[m.identity] for m in models if m.identity in folders},
        "sizes": {model.identity: model_sizes(context.models.config(model)) for model in models},
    }


def most_tokens(recipe: FinetuneRecipe, steps: int) -> int:
    """Bound the tokens that so many steps of a fine-tune train on. Rows can be shorter."""
    return steps * recipe.step_tokens


def refuse_first(conflicts: Iterator[str], place: str) -> None:
    """Raise the first of these reasons why an arm cannot be trained, if there is any."""
    conflict = next(conflicts, None)
    if conflict is not None:
        raise InputError(f"{place}: {conflict}")
