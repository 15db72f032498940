"""From a sweep's settings to its user's functions or trainer, and to the snapshot that jobs run."""

import ast
import copy
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.code import Code, CodeFile, CodeFiles
from trunkline.inputs.command_files import add_named_files
from trunkline.inputs.files import expand
from trunkline.inputs.interpreters import CommandEnvironment, command_environment
from trunkline.inputs.snapshots import planned_files, write_snapshot
from trunkline.plan.context import Context
from trunkline.spec.base import unknown_key
from trunkline.spec.files import Snapshot
from trunkline.spec.functions import BUILT_IN, OPTION
from trunkline.spec.load import short_path
from trunkline.spec.recipes import Function, TrainerCommand
from trunkline.spec.settings import MODEL_OPTIONS, MODEL_SIZES
from trunkline.studies.horizon.lines import Values
from trunkline.studies.horizon.spec import HorizonStudy
from trunkline.watch.places import Places

# How many arguments each kind of function gets by position.
POSITIONAL = {"model": 0, "optimizer": 1, "loss": 2}
# The settings that each can ask for by name. More here would change the identity of a function
# that takes **kwargs.
OFFERED = {
    "model": ("vocab_size", *MODEL_SIZES),
    "optimizer": ("lr", "beta1", "beta2", "eps", "weight_decay"),
    "loss": (),
}


@dataclass(frozen=True)
class UserFunction:
    code: Code
    # Of its code, and of the versions of the libraries that it imports.
    sha256: str
    signature: ast.arguments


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
    return {
        option.key: settings[option.name]
        for option in MODEL_OPTIONS
        if settings[option.name] != option.default
    }


def _signature(source: CodeFile, name: str, place: str) -> ast.arguments:
    """The arguments of a function in a file, or for a class those of its `__init__`."""
    kinds = (ast.FunctionDef, ast.ClassDef)
    defined = {node.name: node for node in source.tree.body if isinstance(node, kinds)}
    node = defined.get(name)
    if isinstance(node, ast.FunctionDef):
        return node.args
    if isinstance(node, ast.ClassDef):
        for item in node.body:
            if isinstance(item, ast.FunctionDef) and item.name == "__init__":
                without_self = copy.copy(item.args)
                without_self.args = without_self.args[1:]
                return without_self
    raise InputError(
        f'{place}: {short_path(source.path)} defines no function "{name}". '
        f"It has: {', '.join(defined) or 'none'}."
    )


def _arguments(part: str, signature: ast.arguments, settings: Values, place: str) -> dict[str, Any]:
    """The settings and options that a function takes, with their values."""
    offered = {name: settings[name] for name in OFFERED[part] if settings[name] is not None}
    if part == "model":
        offered |= model_options(settings)
    offered |= options_of(settings)
    count = POSITIONAL[part]
    positional = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
    if len(positional) < count and not signature.vararg:
        first = "the model" if part == "optimizer" else "the logits and the targets"
        raise InputError(f"{place} must first take {first}")
    keywords = dict(zip((a.arg for a in signature.kwonlyargs), signature.kw_defaults, strict=True))
    required = positional[count : len(positional) - len(signature.defaults)]
    required += [name for name, default in keywords.items() if default is None]
    for name in required:
        if name not in offered:
            raise InputError(f'{place} needs "{name}", which is no setting or option of the study')
    taken = offered if signature.kwarg else {*positional[count:], *keywords}
    return {name: value for name, value in offered.items() if name in taken}


def _module_name(source: CodeFile) -> str:
    """The last part of the name by which a file is imported."""
    is_package = source.path.stem == "__init__"
    return source.path.parent.stem if is_package else source.path.stem


def _add_command_files(code: Code, command: list[str], places: Places, place: str) -> None:
    """Add the files that a trainer's command names. It starts in a copy of just those."""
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
        self._reader = CodeFiles(context.digests)
        self._sources = expand(study.sources or [], f"{self.place}.sources", empty=True)
        self._functions: dict[str, UserFunction] = {}
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}

    def _with_sources(self, code: Code) -> Code:
        for path in self._sources:
            code.add_file(path, Path.cwd())
        return code

    def _read_function(self, name: str, place: str) -> UserFunction:
        module, _, function = name.partition(":")
        parts = module.split(".")
        code = self._with_sources(Code(self._reader))
        source = code.add_module(parts)
        if source is None or _module_name(source) != parts[-1]:
            raise InputError(
                f'{place}: "{name}": there is no {"/".join(parts)}.py in {Path.cwd()}. '
                "For a library's function, write one of your own that calls it."
            )
        sha256 = code.identity(code.libraries.items())
        return UserFunction(code, sha256, _signature(source, function, place))

    def functions(self, settings: Values, place: str) -> dict[str, Function]:
        """The user's functions that these settings name, by the part that each replaces."""
        found = {}
        for part, (setting, built_in) in BUILT_IN.items():
            name = settings[setting]
            if name in built_in:
                continue
            if name not in self._functions:
                self._functions[name] = self._read_function(name, place)
            function = self._functions[name]
            given = settings | {"vocab_size": self.study.vocab_size}
            arguments = _arguments(part, function.signature, given, f'{place}: "{name}"')
            found[part] = Function(name=name, sha256=function.sha256, arguments=arguments)
        return found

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
        runs_on = command_environment(setup, place)
        code = self._with_sources(Code(self._reader, runs_on.path, runs_on.editable))
        places = Places(Path.cwd(), self.study.ignored or (), runs_on.editable, setup.variables)
        _add_command_files(code, setup.command, places, place)
        command = TrainerCommand(
            command=setup.command,
            sha256=code.identity(our_python=runs_on.python is None),
            options={},
            environment=runs_on.environment,
            hub_models=self.context.pins.pin_models(setup.hub_models or (), f"{place}.hub_models"),
        )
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
        files = {name: file for code in codes for name, file in code.laid_out.items()}
        if trainer:
            libraries = trainer.runs_on.environment.libraries
        else:
            libraries = {name: v for code in codes for name, v in code.libraries.items()}
        return Snapshot(
            path=write_snapshot(files),
            files=planned_files(files),
            roots=list(dict.fromkeys(root for code in codes for root in code.roots)),
            place=self.place,
            sources=self.study.sources or [],
            ignored=self.study.ignored or [],
            libraries=libraries,
            editable=trainer.runs_on.editable if trainer else [],
            python=trainer.runs_on.python if trainer else None,
        )
