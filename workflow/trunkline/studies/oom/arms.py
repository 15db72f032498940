"""From a configuration of the oom section to the recipes of its two arms.

The release arm frees the rollout engine's memory while the model trains, and the resident arm keeps
it. Each arm is the base with the configuration's changes and its own laid over it. It becomes a
trial of our own GRPO, or of the user's command with a snapshot of that command's files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.data.survey import surveyed_job
from trunkline.inputs.code import Code, CodeFiles, planned_files, write_snapshot
from trunkline.inputs.command_files import add_named_files
from trunkline.inputs.files import expand
from trunkline.inputs.interpreters import CommandEnvironment, arm_environment, command_environment
from trunkline.inputs.variables import shell_variables
from trunkline.plan.arms import PlannedArm, last_to_set, refuse_first
from trunkline.plan.context import Context
from trunkline.plan.pairs import Arms, layered
from trunkline.spec.arms import BUILT_IN, fill, named_in
from trunkline.spec.base import unknown_key
from trunkline.spec.combinations import grpo_conflicts
from trunkline.spec.files import Outside, Snapshot
from trunkline.spec.load import overlay, short_path
from trunkline.spec.parts import BYTE_VOCABULARY, Arithmetic, FreshModel, Shape
from trunkline.spec.recipes import CommandRecipe, GrpoRecipe, Pretrained
from trunkline.spec.sources import HubName, Tokenizer
from trunkline.studies.oom.spec import CommandSetup, GrpoSetup, OomStudy, TrialSetup
from trunkline.watch.places import Places

ARMS = {"a": "release", "b": "resident"}
# A command runs in the working directory, so its data need not be copied.
MOST_COPIED_BYTES = 2**20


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
        data = surveyed_job(context, last_to_set(layers, "task"), setup.task, tokenizer, "problems")
        fields["task"] = data.recipe
        if not setup.full_length:
            fields["stop_tokens"] = context.models.stop_tokens(fields["model"])
    libraries = ["torch"]
    # Sizes alone are our own Llama.
    if type(setup.model) is not Shape:
        libraries.append("transformers")
    if setup.lora:
        libraries.append("peft")
    environment, python = arm_environment(context.known, setup, libraries, context.place(keys))
    fields |= {"seed": 0, "device": context.study.device, "world_size": setup.ranks}
    recipe = GrpoRecipe(**fields, release=release, environment=environment)
    refuse_first(grpo_conflicts(recipe, context.models.config(recipe.model)), context.place(keys))
    return PlannedArm(recipe, data, python, [] if environment else libraries)


def _code(context: Context, setup: CommandSetup, runs_on: CommandEnvironment, place: str) -> Code:
    """Collect a command's files: its `sources`, those that its words name, and their imports."""
    reader = context.once(
        "oom.code", lambda: CodeFiles(context.digests, context.known, MOST_COPIED_BYTES)
    )
    code = Code(reader, runs_on.path, runs_on.editable)
    for path in expand(_filled(setup, setup.sources), f"{place}.sources", empty=True):
        code.add_file(path, Path.cwd())
    places = Places(Path.cwd(), _filled(setup, setup.ignored), runs_on.editable, setup.variables)
    add_named_files(code, _filled(setup, setup.command), places)
    return code


def _filled(setup: CommandSetup, texts: list[str] | None) -> list[str]:
    return [fill(text, setup.settings) for text in texts or ()]


def _outside(setup: CommandSetup, code: Code, runs_on: CommandEnvironment, place: str) -> Outside:
    snapshot = Snapshot(
        path=write_snapshot(code.files),
        files=planned_files(code.files),
        roots=code.roots,
        place=place,
        sources=_filled(setup, setup.sources),
        ignored=_filled(setup, setup.ignored),
        libraries=runs_on.environment.libraries,
        editable=runs_on.editable,
        python=runs_on.python,
    )
    return Outside(
        snapshot=snapshot, timeout_seconds=setup.timeout_seconds, hang_seconds=setup.hang_seconds
    )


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
    runs_on = command_environment(context.known, setup, place)
    code = _code(context, setup, runs_on, place)
    settled = [*setup.variables, *_filled(setup, setup.ignored)]
    shells = shell_variables(context.known, code, setup.command, settled)
    hub_models = context.pins.pin_models(_filled(setup, setup.hub_models), f"{place}.hub_models")
    fields: dict[str, Any] = setup.values(CommandRecipe) | {
        "settings": {name: value for name, value in setup.settings.items() if name in used},
        "sources": {short_path(file.path): file.sha256 for file in code.files.values()} | shells,
        "hub_models": hub_models,
        "environment": runs_on.environment,
    }
    recipe = CommandRecipe(**fields, seed=0, device=device, world_size=setup.ranks, release=release)
    return PlannedArm(recipe, None, runs_on.python, [], _outside(setup, code, runs_on, place))


def _labels(setup: TrialSetup) -> dict[str, str]:
    """Label a set-up for the table: as the study does, or else by its model and task."""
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
    """Plan the two arms of a configuration, and return them with the labels of its rows."""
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
