"""The pairs and searches of the oom section.

Each configuration gets a pair of trials for each seed. `boundary` adds a search for the least cap
that each arm fits, and `search` one over settings. A search is a single run, whose trials have the
lowest seed and every response at full length.
"""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trunkline.base.errors import InputError
from trunkline.plan.arms import oom_tokens, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.pairs import (
    Arms,
    NamedRun,
    arms_run,
    check_size,
    chosen,
    conditions_of,
    section_of,
    seed_pairs,
)
from trunkline.plan.section import Run, Section
from trunkline.spec.base import unknown_key
from trunkline.spec.cases import GRPO_AXES, numbers
from trunkline.spec.combinations import grpo_conflicts
from trunkline.spec.load import validate
from trunkline.spec.parts import Arithmetic, GrpoSettings
from trunkline.spec.recipes import Boundary, GrpoRecipe, OomRecipe, Settings
from trunkline.store.store import Store
from trunkline.studies.oom.arms import configuration_arms
from trunkline.studies.oom.spec import BoundarySearch, OomSearch, OomStudy, SettingsSearch
from trunkline.trial import headroom

MOST_CASES = 1000
# A CPU can stand in for a larger card than the configuration's.
CPU_REACH = 4
STEPS_IN_A_CAP = 100


def plan_oom(context: Context, study: OomStudy) -> Section:
    """Plan each configuration's pairs of trials, and any searches."""
    check_size(context, "oom", len(study.configurations), len(study.seeds))
    runs: list[NamedRun] = []
    planned = {name: configuration_arms(context, study, name) for name in study.configurations}
    if study.pairs:
        for name, (arms, names) in planned.items():
            runs += seed_pairs(context, study, f"oom.configurations.{name}", name, arms, names)
    boundary, search = study.boundary, study.search
    if boundary:
        keys = "oom.boundary.configurations"
        for name in chosen(context, keys, boundary.configurations, list(planned)):
            arms, names = planned[name]
            runs.append((_boundary(context, study, boundary, name, arms), names))
    if search:
        keys = "oom.search.configurations"
        for name in chosen(context, keys, search.configurations, list(planned)):
            arms, names = planned[name]
            names = names | {"headroom_percent": search.headroom_percent}
            runs.append((_settings(context, study, search, name, arms), names))
    return section_of(
        runs, [arm for arms, _ in planned.values() for arm in arms.values()], "configuration"
    )


def _worst_case(study: OomStudy, search: OomSearch, arms: Arms) -> dict[str, Any]:
    """Make each arm's recipe for a search: several steps, with every response at its longest."""
    found = {}
    for name, arm in arms.items():
        can_end = not isinstance(getattr(arm.recipe, "task", None), Arithmetic)
        trial: dict[str, Any] = {
            "seed": min(study.seeds),
            "steps": search.steps,
            "full_length": can_end,
        }
        if isinstance(arm.recipe, GrpoRecipe):
            trial["stop_tokens"] = []
        found[name] = arm.recipe.model_copy(update=trial)
    return found


def _boundary(
    context: Context, study: OomStudy, search: BoundarySearch, name: str, arms: Arms
) -> Run:
    """Plan the search for the least memory that each arm of a configuration needs."""
    keys, recipes = "oom.boundary", _worst_case(study, search, arms)
    caps = [recipe.cap_mib or search.up_to_mib or 0 for recipe in recipes.values()]
    if not all(caps):
        raise InputError(f'{context.place(keys)}: {name} has no "cap_mib", so give "up_to_mib"')
    up_to = search.up_to_mib or max(caps) * (CPU_REACH if context.study.device == "cpu" else 1)
    step = search.step_mib or max(1, min(max(caps), up_to) // STEPS_IN_A_CAP)
    if step > up_to:
        raise InputError(f"{context.place(keys)}: step_mib {step} is more than up_to_mib {up_to}")
    conditions = conditions_of(context, study, arms)
    boundary = Boundary(
        **recipes, **conditions, step_mib=step, up_to_mib=up_to, repeats=search.repeats
    )
    tokens = boundary.most_trials * sum(map(oom_tokens, recipes.values()))
    return arms_run(context, boundary, arms, f"the memory that {name} needs", keys, tokens)


def _axis(context: Context, arm: OomRecipe, name: str, texts: list[str]) -> list[Any]:
    """Check one setting's values for a search, and order them from the least memory to the most."""
    keys = "oom.search.settings"
    place, known = context.place(f"{keys}.{name}"), [*getattr(arm, "settings", GRPO_AXES)]
    values: list[Any] = texts
    if name == "release":
        try:
            values = TypeAdapter(list[bool]).validate_python(texts)
        except ValidationError:
            raise InputError(f"{place}: expected true, false, or both") from None
    elif name not in known:
        hint = (
            "" if isinstance(arm, GrpoRecipe) else " The command must use it, as a {placeholder}."
        )
        raise InputError(f"{context.place(keys)}: {unknown_key(name, [*known, 'release'])}{hint}")
    elif isinstance(arm, GrpoRecipe):
        each = ({"cap_mib": arm.cap_mib, name: text} for text in texts)
        values = [getattr(validate(GrpoSettings, one, context.origin, keys), name) for one in each]
        for value in values:
            refuse_first(grpo_conflicts(arm.model_copy(update={name: value}), {}), place)
    sizes = numbers(values) or values
    if len(set(sizes)) < len(values):
        raise InputError(f"{place}: a value is listed twice")
    # Every switch here saves memory when it is on.
    saves = isinstance(values[0], bool)
    return [value for _, value in sorted(zip(sizes, values, strict=True), reverse=saves)]


def _settings(
    context: Context, study: OomStudy, search: SettingsSearch, name: str, arms: Arms
) -> Run:
    """Plan the search for the settings of a configuration that fit."""
    keys, recipes = "oom.search", _worst_case(study, search, arms)
    axes: dict[str, list[Any]] = {}
    for axis, texts in ({"release": ["true", "false"]} | search.settings).items():
        for recipe in recipes.values():
            axes[axis] = _axis(context, recipe, axis, texts)
    unordered = search.unordered and chosen(context, f"{keys}.unordered", search.unordered, [*axes])
    count = math.prod(map(len, axes.values()))
    if count > MOST_CASES:
        raise InputError(
            f"{context.place(keys)}.settings: they make {count:,} cases, and the limit is "
            f"{MOST_CASES:,}"
        )
    # What the cases set for themselves stays out of the identity.
    least = {axis: values[0] for axis, values in axes.items() if axis != "release"}
    for arm, recipe in recipes.items():
        change = least if isinstance(recipe, GrpoRecipe) else {"settings": recipe.settings | least}
        recipes[arm] = recipe.model_copy(update=change)
    conditions = conditions_of(context, study, arms)
    settings = Settings(**recipes, **conditions, axes=axes, unordered=sorted(unordered or ()))
    tokens = count * max(map(oom_tokens, recipes.values()))
    return arms_run(context, settings, arms, f"the settings of {name} that fit", keys, tokens)


def search_advice(store: Store, section: Section) -> Iterator[str]:
    """Name the fastest safe settings of each finished search over settings."""
    for identity, names in section.rows:
        if "headroom_percent" in names and store.has(identity):
            record = store.read(identity)
            rows = headroom.judged(record.recipe, record.result, names["headroom_percent"])
            yield f"{names['configuration']}: {headroom.advice(rows)}."
