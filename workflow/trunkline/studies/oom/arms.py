"""From a configuration of the oom section to the recipes of its two arms."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.files import described, expand
from trunkline.inputs.interpreters import arm_environment, command_environment
from trunkline.plan.arms import PlannedArm, last_to_set, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.data import rows_job
from trunkline.plan.pairs import Arms, layered
from trunkline.spec.base import unknown_key
from trunkline.spec.combinations import grpo_conflicts
from trunkline.spec.jobs import Outside, SourceFile
from trunkline.spec.load import overlay, short_path
from trunkline.spec.parts import BYTE_VOCABULARY, Arithmetic, FreshModel, Shape
from trunkline.spec.placeholders import BUILT_IN, fill, named_in
from trunkline.spec.recipes import CommandRecipe, GrpoRecipe, Pretrained
from trunkline.spec.sources import HubName, Tokenizer
from trunkline.studies.oom.spec import CommandSetup, GrpoSetup, OomStudy, TrialSetup

ARMS = {"a": "release", "b": "resident"}
SCRIPTS = (".py", ".sh")


def _grpo_arm(
    context: Context, setup: GrpoSetup, layers: Mapping[str, Any], keys: str, release: bool
) -> PlannedArm:
    fields, data = setup.values(GrpoRecipe), None
    tokenizer: Tokenizer | Pretrained = Tokenizer(vocab_size=BYTE_VOCABULARY)
    if not isinstance(setup.model, Shape):
        place = context.place(f"{last_to_set(layers, 'model')}.model")
        fields["model"], tokenizer = context.models.resolve(setup.model, place)
    if isinstance(setup.task, Arithmetic):
        # Its prompts have one length, and nothing ends a response.
        del fields["prompt_length"], fields["full_length"]
    else:
        data = rows_job(context, last_to_set(layers, "task"), setup.task, tokenizer, "problems")
        fields["task"] = data.recipe
    libraries = ["torch"]
    # Sizes alone are our own Llama.
    if type(setup.model) is not Shape:
        libraries.append("transformers")
    if setup.lora:
        libraries.append("peft")
    environment, python = arm_environment(setup, libraries, context.place(keys))
    fields |= {"seed": 0, "device": context.study.device, "world_size": setup.ranks}
    recipe = GrpoRecipe(**fields, release=release, environment=environment)
    refuse_first(grpo_conflicts(recipe, context.models.config(recipe.model)), context.place(keys))
    return PlannedArm(recipe, data, python, [] if environment else libraries)


def _sources(context: Context, setup: CommandSetup, place: str) -> dict[str, SourceFile]:
    """A command's files: those under `sources`, and any script among its words."""
    words = (fill(word, setup.settings) for word in setup.command or ())
    names = [fill(name, setup.settings) for name in setup.sources or ()]
    paths = expand(names, f"{place}.sources", empty=True)
    paths += [Path(w).absolute() for w in words if w.endswith(SCRIPTS) and os.path.isfile(w)]  # noqa: PTH113
    return {short_path(path): described(path, "text", context.digests) for path in sorted(paths)}


def _command_arm(context: Context, setup: CommandSetup, keys: str, release: bool) -> PlannedArm:
    place, device = context.place(keys), context.study.device
    if not setup.command:
        raise InputError(f'{place}: the key "command" is missing')
    if device == "cpu" and not setup.cap_mib:
        raise InputError(f'{place}: on a CPU, a command needs "cap_mib"')
    taken = set(setup.settings) & set(BUILT_IN)
    if taken:
        raise InputError(f"{place}.settings: Trunkline itself fills in {{{min(taken)}}}")
    used = named_in([*setup.command, *setup.variables.values()])
    unknown = used - {*BUILT_IN, *setup.settings}
    if unknown:
        cause = unknown_key(min(unknown), [*setup.settings, *BUILT_IN])
        raise InputError(f'{place}.command: {cause} Add it to "settings", or double its braces.')
    if "cap_mib" in used and not setup.cap_mib:
        raise InputError(f'{place}.command: it has {{cap_mib}}, so give "cap_mib"')
    environment, python = command_environment(setup, place)
    sources = _sources(context, setup, place)
    fields: dict[str, Any] = setup.values(CommandRecipe) | {
        "settings": {name: value for name, value in setup.settings.items() if name in used},
        "sources": {name: file.sha256 for name, file in sources.items()},
    }
    fields |= {"seed": 0, "device": device, "world_size": setup.ranks, "environment": environment}
    outside = Outside(
        directory=Path.cwd(),
        sources=list(sources.values()),
        timeout_seconds=setup.timeout_seconds,
        hang_seconds=setup.hang_seconds,
    )
    return PlannedArm(CommandRecipe(**fields, release=release), None, python, [], outside)


def _labels(setup: TrialSetup) -> dict[str, str]:
    """The table's labels for a set-up: those that the study gives, or else its model and task."""
    labels = {"model_family": "", "dataset": "", "risk_tier": ""}
    if isinstance(setup, GrpoSetup):
        model, task = setup.model, setup.task
        if isinstance(model, Shape):
            family = model.architecture if isinstance(model, FreshModel) else "llama"
            labels["model_family"] = f"{family}_{model.layers}x{model.width}"
        else:
            labels["model_family"] = model.hub if isinstance(model, HubName) else model.folder
        if isinstance(task, Arithmetic):
            labels["dataset"] = "arithmetic"
        else:
            labels["dataset"] = task.hub or ", ".join(task.files or ())
    return {name: getattr(setup, name) or label for name, label in labels.items()}


def _runs_a_command(content: Mapping[str, Any]) -> bool:
    arms = content["arms"].values() if isinstance(content.get("arms"), dict) else ()
    return any(isinstance(layer, dict) and "command" in layer for layer in (content, *arms))


def _check_arms_differ(a: CommandRecipe, b: CommandRecipe, place: str) -> None:
    told = "release" in named_in([*a.command, *a.environment.variables.values()])
    if not told and a == b.model_copy(update={"release": True}):
        raise InputError(
            f"{place}: both arms would run the same command. Put {{release}} into it, "
            'or give "arms".'
        )


def configuration_arms(context: Context, study: OomStudy, name: str) -> tuple[Arms, dict[str, Any]]:
    """The two arms of a configuration, and the labels of its rows."""
    keys, change = f"oom.configurations.{name}", study.configurations[name]
    layers = {"oom.base": study.base, keys: change}
    kind: Any = CommandSetup if _runs_a_command(overlay(study.base, change)) else GrpoSetup
    shared, arms = layered(context, kind, layers), {}
    for arm, word in ARMS.items():
        arm_layers, place = layers, keys
        difference = getattr(shared.arms, word)
        if difference:
            place = f"{keys}.arms.{word}"
            arm_layers = layers | {place: difference}
        setup, release = layered(context, kind, arm_layers), word == "release"
        if isinstance(setup, CommandSetup):
            arms[arm] = _command_arm(context, setup, place, release)
        else:
            arms[arm] = _grpo_arm(context, setup, arm_layers, place, release)
    a, b = (arm.recipe for arm in arms.values())
    if isinstance(a, CommandRecipe) and isinstance(b, CommandRecipe):
        _check_arms_differ(a, b, context.place(keys))
    return arms, _labels(shared) | {"configuration": name}
