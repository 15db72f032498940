"""Planning a fine-tune whose objective is TRL's: its part of the recipe, and all that it refuses.

The fields of TRL's config are checked by TRL itself, in one child process for all the set-ups that
have not passed before.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from trunkline.base import assets
from trunkline.base.errors import InputError, TrunklineError
from trunkline.base.folders import WORK
from trunkline.inputs.files import expand
from trunkline.plan.arms import PlannedArm, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.functions import read_function, snapshot_of
from trunkline.plan.optimizers import known_version
from trunkline.spec.base import digest
from trunkline.spec.files import Snapshot
from trunkline.spec.recipes import FinetuneRecipe, Function, Trl
from trunkline.spec.trl import REWARDS, TRAINERS, config_of
from trunkline.store.entries import write_json
from trunkline.studies.finetune.spec import FinetuneRun

# The keys of our own loop, with the values at which they ask for nothing.
OUR_LOOPS = {"packing": False, "untie_head": False, "loss": "nll", "mean_over": "tokens"}
OUR_LOOPS |= {"parallel": "ddp", "ulysses": 1}
USERS_CODE = ("sources", "ignored", "hub_models")


def refuse_unusable(setup: FinetuneRun, place: str) -> None:
    """Refuse the keys that a set-up's objective has no use for, or cannot honour."""

    def causes() -> Iterator[str]:
        objective, data = f'"objective: {setup.objective}"', setup.data
        if setup.objective == "grpo" and not setup.reward:
            yield f'{objective} needs a "reward", such as {REWARDS[0]}'
        if setup.reward and setup.objective != "grpo":
            yield '"reward" is for "objective: grpo"'
        for key in USERS_CODE if set(setup.reward or ()) <= set(REWARDS) else ():
            if getattr(setup, key):
                yield f'"{key}" is for a "trainer" or a "reward" of your own'
        if setup.objective == "sft":
            yield from (
                '"options" are for a "trainer" or an "objective" of TRL' for _ in setup.options
            )
            return
        assert data
        for key, usual in OUR_LOOPS.items():
            if getattr(setup, key) != usual:
                yield f'{objective} is trained by TRL, which cannot take this "{key}"'
        if setup.optimizer.function != "adamw" or setup.attention in ("flash", "math"):
            key = "attention" if setup.optimizer.function == "adamw" else "optimizer.function"
            yield f'{objective} is trained by TRL, which cannot take this "{key}"'
        unread = [
            "text_field",
            "last_turn_only",
            *["completion_field"] * (setup.objective == "dpo"),
        ]
        yield from (
            f'"data.{key}" has no meaning with {objective}' for key in unread if getattr(data, key)
        )
        if setup.objective == "grpo" and any(v for key, v in data if key.startswith("validation_")):
            yield (
                f"{objective} has no loss to validate on. Make the held-out rows an evaluation "
                'with "metric: generate", and name that under "choose_by".'
            )
        if setup.objective == setup.options.get("loss_type", "kto") and setup.batch_size < 2:
            yield f'{objective} needs a "batch_size" of 2 or more'

    refuse_first(causes(), place)


def planned_objective(
    context: Context, setup: FinetuneRun, place: str
) -> tuple[Trl | None, Snapshot | None]:
    """Make TRL's part of a recipe, and the snapshot of any rewards that are the user's."""
    if setup.objective == "sft":
        return None, None
    libraries = {"trl": "", **({"vllm": ""} if setup.options.get("use_vllm") else {})}
    # Those of another interpreter are in the recipe's environment.
    for name in () if setup.python else libraries:
        libraries[name] = known_version(context, name, name, f"{place}.objective")
    rewards: list[str | Function] = []
    sources, codes = expand(setup.sources or [], f"{place}.sources", empty=True), []
    models = context.pins.pin_models(setup.hub_models or (), f"{place}.hub_models")
    for name in setup.reward or ():
        if name in REWARDS:
            rewards.append(name)
            continue
        read = partial(read_function, context, name, sources, setup.ignored, f"{place}.reward")
        found = context.once((name, *sources, repr(setup.ignored)), read)
        if not found.signature.kwarg:
            raise InputError(
                f'{place}.reward: "{name}" must also take **kwargs, as TRL passes more'
            )
        rewards.append(Function(name=name, sha256=found.sha256, arguments={}, hub_models=models))
        codes.append(found.code)
    trl = Trl(
        objective=setup.objective, libraries=libraries, options=setup.options, rewards=rewards
    )
    if not codes:
        return trl, None
    listed = setup.sources or [], setup.ignored or []
    return trl, context.once((place, *map(id, codes)), lambda: snapshot_of(codes, place, *listed))


def check_configs(context: Context, arms: Iterable[PlannedArm], place: str) -> None:
    """Have TRL check the config of each of these set-ups that it has not passed before."""
    unchecked: dict[Path | None, dict[Path, object]] = {}
    for arm in arms if not context.known.lacking else ():
        recipe = arm.recipe
        if not (isinstance(recipe, FinetuneRecipe) and recipe.trl):
            continue
        config = config_of(recipe)
        # The check is one process, and stands for all ranks.
        config["per_device_train_batch_size"] *= recipe.world_size
        del config["learning_rate"]
        asked = [TRAINERS[recipe.trl.objective], config]
        environment = recipe.environment and recipe.environment.plain()
        mark = WORK / "trl" / f"{digest([asked, recipe.trl.libraries, environment])}.json"
        if not mark.exists():
            unchecked.setdefault(arm.python, {})[mark] = asked
    for python, configs in unchecked.items():
        command = [python or sys.executable, "-P", assets.PACKAGE / "train" / "trl_check.py"]
        given, variables = json.dumps(list(configs.values())), os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, input=given, capture_output=True, text=True, env=variables)
        if done.returncode:
            raise InputError(
                f"{place}.options: {(done.stderr.strip() or 'failed').splitlines()[-1]}"
            )
        for mark in configs:
            with suppress(TrunklineError):
                write_json(mark, True)
