"""The cases of a search over settings, and which of them must fail once another has.

A case is one combination of the settings that an OOM study varies. If one runs out of memory, so
will any that takes at least as much on every axis, and that one need not be tried. `must_fail` says
so only where more of a setting is known to take more memory.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from trunkline.spec.recipes import CommandRecipe, GrpoRecipe, OomRecipe, Settings

Case = dict[str, Any]
# Each micro-batch, with the phase that uses it.
MICRO_BATCHES = {
    "actor_micro_batch": "actor_update",
    "reference_micro_batch": "reference_logprob",
    "old_micro_batch": "reference_logprob",
}
# What a search can vary in our own trial. None of these changes the work of a step.
GRPO_AXES = (
    *(*MICRO_BATCHES, "engine_fraction", "max_sequences"),
    *("release", "param_offload", "optimizer_offload", "gradient_checkpointing"),
)
POOL_TOO_SMALL = "rollout_init_memory"


def numbers(values: Iterable[Any]) -> list[float] | None:
    """Convert the values to finite numbers, or return None if any is not one."""
    try:
        found = [float(value) for value in values]
    except ValueError:
        return None
    return found if all(map(math.isfinite, found)) else None


def cases(search: Settings) -> list[Case]:
    """List every case of a search, each after all that need less memory."""
    names = sorted(search.axes)
    grid = itertools.product(*(search.axes[name] for name in names))
    return [dict(zip(names, values, strict=True)) for values in grid]


def arm_of(case: Case) -> str:
    return "a" if case["release"] else "b"


def recipe_of(search: Settings, case: Case) -> OomRecipe:
    arm = search.a if case["release"] else search.b
    if isinstance(arm, GrpoRecipe):
        return arm.model_copy(update=case)
    values = {name: value for name, value in case.items() if name != "release"}
    return arm.model_copy(update={"settings": arm.settings | values})


def _at_least(search: Settings, name: str, value: Any, other: Any) -> bool:
    """Say whether a setting's `value` is sure to take at least the memory of `other`."""
    arm, values = search.a, search.axes[name]
    if value == other or name in search.unordered:
        return bool(value == other)
    if isinstance(arm, CommandRecipe):
        # Another engine may need more to wake up than it saves by sleeping.
        return name != "release" and bool(numbers(values)) and float(value) > float(other)
    if name == "release" and search.b != arm.model_copy(update={"release": False}):
        return False
    # A step of one micro-batch never holds a finished gradient beside its activations.
    if name == "actor_micro_batch" and other < arm.rank_rows <= value:
        return False
    return values.index(value) > values.index(other)


def _pool_must_fail(search: Settings, case: Case, failed: Case) -> bool:
    """Say whether a case leaves its engine no more room than one whose pool was too small."""
    recipe, other = recipe_of(search, case), recipe_of(search, failed)
    # Ours depends on the engine's share alone. Another's may mean too much as well as too little.
    if not (isinstance(recipe, GrpoRecipe) and isinstance(other, GrpoRecipe)):
        return False
    shared = ("model", "task", "precision", "cap_mib", "prompt_length", "response_length")
    alike = all(getattr(recipe, name) == getattr(other, name) for name in shared)
    return alike and recipe.engine_fraction <= other.engine_fraction


def must_fail(search: Settings, case: Case, failed: Case, status: str) -> bool:
    """Say whether a case need not be tried, since the case `failed` ended with `status`."""
    if status == POOL_TOO_SMALL:
        return _pool_must_fail(search, case, failed)
    if isinstance(search.a, GrpoRecipe):
        # In any other phase, what a smaller micro-batch leaves in the heap can take the more.
        for name, phase in MICRO_BATCHES.items():
            elsewhere = status not in (f"{phase}_oom", "initializing_oom")
            if elsewhere and case.get(name) != failed.get(name):
                return False
    return all(_at_least(search, name, case[name], failed[name]) for name in case)
