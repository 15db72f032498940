"""The pairs and searches of the variants section.

An arm is the base fine-tune with a set-up's changes and the arm's own laid over it, and each set-up
gets a pair of arms for each seed. `longest` adds one run for each chosen set-up, which searches for
the longest rows that each arm fits.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.arms import most_tokens
from trunkline.plan.context import Context
from trunkline.plan.pairs import (
    Arms,
    NamedRun,
    arms_run,
    check_size,
    chosen,
    conditions_of,
    layered,
    section_of,
    seed_pairs,
)
from trunkline.plan.section import Run, Section
from trunkline.spec.base import leaves
from trunkline.spec.combinations import model_sizes
from trunkline.spec.parts import FinetuneSchedule
from trunkline.spec.recipes import FinetuneRecipe, Longest
from trunkline.studies.finetune.arm import plan_arm
from trunkline.studies.finetune.spec import FinetuneSetup
from trunkline.studies.variants.spec import LongestSearch, VariantsStudy

# The optimizer's moments are there from the second step on.
STEPS_TO_FIT = 2


def plan_variants(context: Context, study: VariantsStudy) -> Section:
    check_size(context, "variants", len(study.changes), len(study.seeds))
    runs: list[NamedRun] = []
    changes = {name: _variant_arms(context, study, name) for name in study.changes}
    described = {arm: _describe(difference) for arm, difference in study.arms}
    for name, arms in changes.items():
        names = {"variant": name, **described}
        runs += seed_pairs(context, study, f"variants.changes.{name}", name, arms, names)
    search = study.longest
    if search:
        for name in chosen(context, "variants.longest.changes", search.changes, list(changes)):
            run = _longest(context, study, search, name, changes[name])
            runs.append((run, {"variant": name, **described}))
    return section_of(runs, [arm for arms in changes.values() for arm in arms.values()], "variant")


def _variant_arms(context: Context, study: VariantsStudy, name: str) -> Arms:
    keys, change, arms = f"variants.changes.{name}", study.changes[name], {}
    for arm, difference in study.arms:
        shadowed = set(leaves(change)) & set(leaves(difference))
        if shadowed:
            raise InputError(
                f'{context.place(keys)}: "{min(shadowed)}" is also set by variants.arms.{arm}'
            )
        layers = {"variants.base": study.base, keys: change, f"variants.arms.{arm}": difference}
        setup = layered(context, FinetuneSetup, layers)
        arms[arm] = plan_arm(context, setup, layers, f"{keys}, arm {arm}")
    return arms


def _describe(difference: Mapping[str, Any]) -> str:
    """Say what sets an arm apart, as in `loss=nll, lora.rank=4`."""

    def words(key: str, value: Any) -> Iterator[str]:
        if not isinstance(value, Mapping):
            yield f"{key}={'null' if value is None else value}"
        elif not value:
            yield key
        else:
            for inner, item in value.items():
                yield from words(f"{key}.{inner}", item)

    return ", ".join(word for item in difference.items() for word in words(*item)) or "the base"


def _longest(
    context: Context, study: VariantsStudy, search: LongestSearch, name: str, arms: Arms
) -> Run:
    """Plan the search for the longest rows that each arm of one set-up fits."""
    keys, up_to = "variants.longest", search.up_to
    recipes, tokens = [], 0
    for arm in arms.values():
        recipe = arm.recipe
        assert isinstance(recipe, FinetuneRecipe)
        cap = search.cap_mib or recipe.cap_mib
        if recipe.device == "cpu" and not cap:
            raise InputError(f'{context.place(keys)}: on a CPU, the search needs "cap_mib"')
        if search.step % recipe.ulysses:
            raise InputError(
                f"{context.place(keys)}.step: ulysses {recipe.ulysses} of {name} must divide it"
            )
        # What a trial sets for itself, or has no use for, stays out of the identity.
        trial = {"steps": STEPS_TO_FIT, "max_length": search.step, "packing": False, "cap_mib": cap}
        unused = {"epochs": None, "schedule": FinetuneSchedule()}
        recipes.append(recipe.model_copy(update=trial | unused))
        limit = model_sizes(context.models.config(recipe.model)).get("positions", up_to)
        if limit < search.step:
            raise InputError(f"{context.place(keys)}.step: it is over the model's length, {limit}")
        # Doubling and then halving try at most this many rows of the greatest length.
        steps = min(limit, up_to) // search.step
        tokens += most_tokens(recipes[-1], STEPS_TO_FIT) * steps * (steps.bit_length() + 2)
    a, b = recipes
    longest = Longest(
        a=a, b=b, step=search.step, up_to=up_to, **conditions_of(context, study, arms)
    )
    return arms_run(context, longest, arms, f"the longest rows of {name}", keys, tokens)
