"""The configurations of a fine-tune's grid, and the lines within which they can be ranked."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from trunkline.base.errors import InputError
from trunkline.plan.arms import PlannedArm
from trunkline.plan.context import Context
from trunkline.spec.base import Spec, leaves
from trunkline.spec.load import validate
from trunkline.spec.parts import BYTE_VOCABULARY, FreshModel
from trunkline.spec.recipes import FinetuneRecipe, RunSource
from trunkline.spec.sources import FolderName, HubName, WinnerName
from trunkline.studies.finetune.arm import Start, plan_arm
from trunkline.studies.finetune.grid import axes_of, column_of, combinations, with_values
from trunkline.studies.finetune.spec import FinetuneRun, FinetuneStudy
from trunkline.studies.horizon.winning_run import WinningRun, winning_run

MOST_RUNS = 10_000
# The tables show these even where they are not tuned.
ALWAYS_SHOWN = ("optimizer.lr", "lora.rank")


@dataclass(frozen=True)
class Configuration:
    # Its value of each setting that the tables show, by column.
    settings: dict[str, Any]
    # The study's name for its model.
    base: str
    arm: PlannedArm
    # Whether its model is the winner of a sweep that has not found one yet.
    waits: bool

    @property
    def recipe(self) -> FinetuneRecipe:
        assert isinstance(self.arm.recipe, FinetuneRecipe)
        return self.arm.recipe

    @property
    def line(self) -> str:
        """What the plan counts it under: its model, and its method if that is LoRA."""
        return f"{self.base} lora" if self.recipe.lora else self.base


def _cell(value: Any) -> Any:
    """A setting's value in a table: a number, a few words, or None."""
    if isinstance(value, HubName):
        return "@".join(filter(None, [value.hub, value.revision]))
    if isinstance(value, FolderName):
        return value.folder
    if isinstance(value, WinnerName):
        at = f" at {value.horizon:g}" if value.horizon else ""
        return f"the winner of {', '.join(value.winner)}{at}"
    if isinstance(value, Spec | dict):
        given = value if isinstance(value, dict) else value.model_dump(exclude_unset=True)
        words = [f"{key}={_cell(item)}" for key, item in leaves(given).items()]
        return " ".join(words).removeprefix("kind=") or "default"
    if isinstance(value, list):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else value


def _value(setup: FinetuneRun, key: str) -> Any:
    def inner(value: Any, name: str) -> Any:
        return value.get(name) if isinstance(value, dict) else getattr(value, name, None)

    return _cell(functools.reduce(inner, key.split("."), setup))


def _from_a_winner(context: Context, found: WinningRun) -> Start:
    source, model = RunSource(run=found.recipe.identity), found.recipe.model.plain()
    sizes = {"hidden_size": "width", "num_hidden_layers": "layers", "n_head": "heads"}
    sizes |= {"intermediate_size": "ffn_width", "max_position_embeddings": "context"}
    config = {theirs: model[ours] for theirs, ours in sizes.items()}
    context.models.add_run(source, config | {"vocab_size": found.recipe.vocab_size})
    return source, found.data


def _configuration(
    context: Context, setup: FinetuneRun, keys: Sequence[str], winners: dict[str, WinningRun]
) -> Configuration:
    model, start, waits = setup.model, None, False
    base = f"{model.architecture} with random weights" if isinstance(model, FreshModel) else None
    base = base or _cell(model)
    if isinstance(model, WinnerName):
        if base not in winners:
            winners[base] = winning_run(context, model, context.place("finetune.model"))
        start, waits = _from_a_winner(context, winners[base]), not winners[base].is_known
    arm = plan_arm(context, setup, {"finetune": ("model", "data")}, "finetune", start)
    return Configuration({column_of(key): _value(setup, key) for key in keys}, base, arm, waits)


def configurations(context: Context, study: FinetuneStudy) -> list[Configuration]:
    """Those that have a recipe of their own."""
    axes = list(map(axes_of, study.grids))
    count = sum(math.prod(map(len, each.values())) for each in axes) * len(study.all_seeds)
    if count > MOST_RUNS:
        place = context.place("finetune")
        raise InputError(f"{place}: the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}")
    keys = list(dict.fromkeys([*ALWAYS_SHOWN, *(key for each in axes for key in each)]))
    found: dict[Hashable, Configuration] = {}
    base, winners = study.base, dict[str, WinningRun]()
    for values in combinations(study.grids):
        setup = validate(FinetuneRun, with_values(base, values), context.origin, "finetune.grid")
        config = _configuration(context, setup, keys, winners)
        found.setdefault(config.recipe.identity, config)
    return list(found.values())


def tuned(configs: Sequence[Configuration]) -> list[str]:
    """The columns in which they differ."""
    columns = configs[0].settings
    return [name for name in columns if len({config.settings[name] for config in configs}) > 1]


def _validated_on(recipe: FinetuneRecipe) -> Hashable:
    """Equal for runs whose validation losses are over the same tokens."""
    data = recipe.data
    is_bytes = getattr(data.tokenizer, "vocab_size", None) == BYTE_VOCABULARY
    changes = {"corpus": data.validation or data.corpus, "validation": None}
    changes |= {"tokenizer": None} if is_bytes else {}
    return data.model_copy(update=changes).identity, recipe.max_length


def lines_of(configs: list[Configuration], study: FinetuneStudy) -> dict[str, list[Configuration]]:
    """Groups that share a measure, each under what sets it apart. A lone one has no name."""
    groups: dict[Hashable, list[Configuration]] = {}
    for config in configs:
        is_own = config.recipe.validations and not study.choose_by
        groups.setdefault(_validated_on(config.recipe) if is_own else None, []).append(config)
    within = {name for group in groups.values() for name in tuned(group)}
    apart = [name for name in tuned(configs) if name not in within]
    named = {label(group[0].settings, apart): group for group in groups.values()}
    if len(named) == len(groups):
        return named
    return {f"group {number}": group for number, group in enumerate(groups.values(), 1)}


def label(settings: dict[str, Any], names: Sequence[str]) -> str:
    def word(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else "none" if value is None else str(value)

    return " ".join(f"{name}={word(settings[name])}" for name in names)
