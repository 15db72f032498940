"""From a sweep's settings to its user's functions or trainer, and to the snapshot that jobs run."""

import ast
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.code import Code
from trunkline.inputs.command_files import add_named_files
from trunkline.inputs.files import expand
from trunkline.inputs.interpreters import CommandEnvironment, command_environment
from trunkline.inputs.known import key_of
from trunkline.inputs.variables import shell_variables
from trunkline.plan.context import Context
from trunkline.plan.counting import counted_parameters
from trunkline.plan.functions import (
    ModelCode,
    UserFunction,
    read_function,
    snapshot_of,
    taken_arguments,
)
from trunkline.spec.base import digest, unknown_key
from trunkline.spec.files import Snapshot
from trunkline.spec.functions import BUILT_IN, OPTION
from trunkline.spec.recipes import Function, HubSource, PretrainRecipe, TrainerCommand
from trunkline.spec.settings import MODEL_OPTIONS, MODEL_SIZES
from trunkline.studies.horizon.lines import Values
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.studies.horizon.used_settings import ignored_by
from trunkline.watch.places import Places

# What each kind of function gets by position.
POSITIONAL = {"model": (), "optimizer": ("the model",), "loss": ("the logits", "the targets")}
# The settings that each can ask for by name. More here would change the identity of a function
# that takes **kwargs.
OFFERED = {
    "model": ("vocab_size", *MODEL_SIZES),
    "optimizer": ("lr", "beta1", "beta2", "eps", "weight_decay"),
    "loss": (),
}


@dataclass(frozen=True)
class UserTrainer:
    code: Code
    # With its options yet to be put in.
    command: TrainerCommand
    runs_on: CommandEnvironment


def options_of(settings: Values) -> dict[str, Any]:
    """The user's options among a line's settings, under the user's names."""
    return {k.removeprefix(OPTION): v for k, v in settings.items() if k.startswith(OPTION)}


def model_options(settings: Values) -> dict[str, Any]:
    """The options of our Llama that are not at their defaults. The others stay out of recipes."""
    ignored = ignored_by(settings)
    options = {
        option.key: settings[option.name]
        for option in MODEL_OPTIONS
        if settings[option.name] != option.default and option.name not in ignored
    }
    if options.get("kv_heads") == settings["heads"]:
        options.pop("kv_heads", None)
    return options


def _averages(tree: ast.Module) -> bool:
    """Whether code names a schedule-free optimizer, or defines one with `step` and `eval`."""
    for node in ast.walk(tree):
        words = [getattr(node, field, None) for field in ("id", "attr", "module", "name")]
        is_named = not isinstance(node, ast.FunctionDef)
        if is_named and any("schedulefree" in str(word).lower() for word in words):
            return True
        if isinstance(node, ast.ClassDef):
            methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
            if {"step", "train", "eval"} <= methods:
                return True
    return False


def _arguments(part: str, signature: ast.arguments, settings: Values, place: str) -> dict[str, Any]:
    """The settings and options that a function takes, with their values."""
    offered = {name: settings[name] for name in OFFERED[part] if settings[name] is not None}
    if part == "model":
        offered |= model_options(settings)
    offered |= options_of(settings)
    arguments = taken_arguments(signature, POSITIONAL[part], offered, place)
    unused = model_options(settings).keys() - arguments.keys()
    if part == "model" and unused:
        raise InputError(f'{place} takes no "{min(unused)}", which would then change nothing')
    return arguments


def _add_command_files(code: Code, command: list[str], places: Places, place: str) -> None:
    """Add the files that a trainer's command names."""
    for number, word in enumerate(command):
        path = Path(word)
        # The first word is a file here only if it is written as a path.
        names_a_file = os.path.isfile(word) and (number or "/" in word)  # noqa: PTH113
        if names_a_file and ".." in path.parts and not path.is_absolute():
            raise InputError(
                f'{place}: "{word}" lies outside the working directory. Give its whole path.'
            )
        if names_a_file and not path.is_absolute() and not places.is_ignored(path.resolve()):
            code.add_file(path.absolute(), Path.cwd(), path.absolute().parent)
        elif not names_a_file and re.fullmatch(r"[^\s=]+\.py", word):
            raise InputError(f'{place}: "{word}" does not exist (looked from {Path.cwd()})')
    add_named_files(code, command, places)


class UserCode:
    """A sweep's functions and trainer. Each file is read once, however many stages there are."""

    def __init__(self, context: Context, study: HorizonStudy) -> None:
        self.context, self.study, self.place = context, study, context.place("horizon")
        self._reader = context.code_files
        self._sources = expand(study.sources or [], f"{self.place}.sources", empty=True)
        self._functions: dict[str, UserFunction] = {}
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}

    @functools.cached_property
    def _hub_models(self) -> list[HubSource]:
        own = self.study.trainer.hub_models if self.study.trainer else None
        place = f"{self.place}{'.trainer' if own else ''}.hub_models"
        return self.context.pins.pin_models({*(self.study.hub_models or ()), *(own or ())}, place)

    def _with_sources(self, code: Code) -> Code:
        for path in self._sources:
            code.add_file(path, Path.cwd())
        return code

    def functions(self, settings: Values, place: str) -> dict[str, Function]:
        """The user's functions that these settings name, by the part that each replaces."""
        found = {}
        for part, (setting, built_in) in BUILT_IN.items():
            name = settings[setting]
            if name in built_in:
                continue
            if name not in self._functions:
                found_in = self._sources, self.study.ignored, place
                self._functions[name] = read_function(self.context, name, *found_in)
            function = self._functions[name]
            arguments = _arguments(part, function.signature, settings, f'{place}: "{name}"')
            found[part] = Function(
                name=name, sha256=function.sha256, arguments=arguments, hub_models=self._hub_models
            )
        return found

    def parameters(self, settings: Values, place: str) -> int:
        """The number of parameters of the model function that these settings name."""
        function = self.functions(settings, place)["model"]
        snapshot = self.snapshot((function.name,))
        assert snapshot
        key = key_of("parameters", digest(function.plain()))
        return self.context.known.lasting(
            key, lambda: counted_parameters(function, snapshot, place)
        )

    def is_schedule_free(self, functions: Mapping[str, Function]) -> bool:
        """Whether a user's optimizer seems to be one that gives an average of its weights."""
        if "optimizer" not in functions:
            return False
        name = functions["optimizer"].name
        files = self._functions[name].code.files.values()
        trees = (file.tree for file in files if file.path.suffix == ".py")
        return self.context.once(("averages", name), lambda: any(map(_averages, trees)))

    def check_options(self, named: set[str], taken: set[str]) -> None:
        """Refuse an option that nothing takes, which would train the same run over and over."""
        unused = named - taken
        if self.study.trainer or not unused:
            return
        name = min(unused)
        signatures = [function.signature for function in self._functions.values()]
        known = [argument.arg for s in signatures for argument in (*s.args, *s.kwonlyargs)]
        hint = unknown_key(name, known) if signatures else "The study names none."
        raise InputError(f'{self.place}: no function takes the option "{name}": {hint}')

    @functools.cached_property
    def _trainer(self) -> UserTrainer | None:
        setup, place = self.study.trainer, f"{self.place}.trainer"
        if setup is None:
            return None
        runs_on = command_environment(self.context.known, setup, place)
        code = self._with_sources(Code(self._reader, runs_on.path, runs_on.editable))
        places = Places(Path.cwd(), self.study.ignored or (), runs_on.editable, setup.variables)
        _add_command_files(code, setup.command, places, place)
        settled = [*setup.variables, *(self.study.ignored or ())]
        shells = shell_variables(self.context.known, code, setup.command, settled)
        command = TrainerCommand(
            command=setup.command,
            sha256=code.identity(shells.items(), our_python=runs_on.python is None),
            options={},
            environment=runs_on.environment,
            hub_models=self._hub_models,
        )
        self.context.known.listings[command.sha256] = code.meanings(not runs_on.python) | shells
        return UserTrainer(code, command, runs_on)

    def trainer(self, settings: Values) -> TrainerCommand | None:
        """The user's trainer with the options of these settings, if the study has one."""
        if self._trainer is None:
            return None
        return self._trainer.command.model_copy(update={"options": options_of(settings)})

    def snapshot(self, names: tuple[str, ...]) -> Snapshot | None:
        """The copy of the code that jobs run: that of the trainer, or else of these functions."""
        if not (names or self._trainer):
            return None
        if names not in self._snapshots:
            self._snapshots[names] = self._take_snapshot(names)
        return self._snapshots[names]

    def _take_snapshot(self, names: tuple[str, ...]) -> Snapshot:
        trainer = self._trainer
        codes = [trainer.code] if trainer else [self._functions[name].code for name in names]
        study = self.study
        snapshot = snapshot_of(codes, self.place, study.sources or [], study.ignored or [])
        if not trainer:
            return snapshot
        runs_on = trainer.runs_on
        interpreter = {"editable": runs_on.editable, "python": runs_on.python}
        return snapshot.model_copy(
            update=interpreter | {"libraries": runs_on.environment.libraries}
        )

    def model_code(self, recipe: PretrainRecipe) -> ModelCode | None:
        """The code that builds a run's model again, if that is the user's."""
        function = recipe.functions.get("model")
        if function is None:
            return None
        return ModelCode(self._functions[function.name].code, self.study.ignored or [])
