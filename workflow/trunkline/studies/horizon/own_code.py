"""From a sweep's settings to its user's functions or trainer, and to the snapshot that jobs run."""

import ast
import copy
import os
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.code import Code, Source
from trunkline.inputs.files import expand
from trunkline.inputs.interpreters import command_environment
from trunkline.spec.base import digest, unknown_key
from trunkline.spec.functions import ARGUMENTS, BUILT_IN, OPTION
from trunkline.spec.jobs import Snapshot
from trunkline.spec.load import short_path
from trunkline.spec.recipes import Function, TrainerCommand
from trunkline.store.entries import DamagedEntryError, check_entry, new_entry, remove_entry
from trunkline.studies.horizon.spec import HorizonStudy


def options_of(settings: dict[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(OPTION): v for k, v in settings.items() if k.startswith(OPTION)}


def _signature(source: Source, name: str, place: str) -> ast.arguments:
    """A class is called with the arguments of its `__init__`."""
    kinds = (ast.FunctionDef, ast.ClassDef)
    defined = {node.name: node for node in source.tree.body if isinstance(node, kinds)}
    if isinstance(node := defined.get(name), ast.FunctionDef):
        return node.args
    for item in node.body if node else ():
        if isinstance(item, ast.FunctionDef) and item.name == "__init__":
            own = copy.copy(item.args)
            own.args = own.args[1:]
            return own
    raise InputError(
        f'{place}: {short_path(source.path)} defines no function "{name}". '
        f"It has: {', '.join(defined) or 'none'}."
    )


def _arguments(
    part: str, signature: ast.arguments, settings: dict[str, Any], place: str
) -> dict[str, Any]:
    count, names = ARGUMENTS[part]
    offered = {name: settings[name] for name in names if settings[name] is not None}
    offered |= options_of(settings)
    positional = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
    if len(positional) < count and not signature.vararg:
        first = "the model" if part == "optimizer" else "the logits and the targets"
        raise InputError(f"{place} must first take {first}")
    keywords = dict(zip((a.arg for a in signature.kwonlyargs), signature.kw_defaults, strict=True))
    required = positional[count : len(positional) - len(signature.defaults)]
    for name in required + [name for name, default in keywords.items() if default is None]:
        if name not in offered:
            raise InputError(f'{place} needs "{name}", which is no setting or option of the study')
    taken = offered if signature.kwarg else {*positional[count:], *keywords}
    return {name: value for name, value in offered.items() if name in taken}


class OwnCode:
    """Made once for a launch, so that an edit between two stages cannot split a sweep."""

    def __init__(self, study: HorizonStudy, place: str, folder: Path) -> None:
        self.study, self.place, self.folder = study, place, folder.absolute()
        self._read: dict[Path, Source] = {}
        self._sources = expand(study.sources or [], f"{place}.sources", empty=True)
        self._functions: dict[str, tuple[Code, str, ast.arguments]] = {}
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}
        self._trainer: tuple[Code, TrainerCommand, Path | None] | None = None

    def _code(self, place: str) -> Code:
        code = Code(self._read, place)
        for path in self._sources:
            code.add_file(path, Path.cwd())
        return code

    def _function(self, name: str, place: str) -> tuple[Code, str, ast.arguments]:
        if name not in self._functions:
            (module, _, own), code = name.partition(":"), self._code(place)
            source, parts = code.add_module(module.split(".")), module.split(".")
            stem = source and (
                source.path.parent if source.path.stem == "__init__" else source.path
            )
            if not (source and stem and stem.stem == parts[-1]):
                raise InputError(
                    f'{place}: "{name}": there is no {"/".join(parts)}.py in {Path.cwd()}. '
                    "For a library's function, write one of your own that calls it."
                )
            sha256 = code.identity(code.libraries.items())
            self._functions[name] = code, sha256, _signature(source, own, place)
        return self._functions[name]

    def functions(self, settings: dict[str, Any], place: str) -> dict[str, Function]:
        found = {}
        for part, (key, built_in) in BUILT_IN.items():
            if (name := settings[key]) not in built_in:
                _, sha256, signature = self._function(name, place)
                given = settings | {"vocab_size": self.study.vocab_size}
                arguments = _arguments(part, signature, given, f'{place}: "{name}"')
                found[part] = Function(name=name, sha256=sha256, arguments=arguments)
        return found

    def check_options(self, named: set[str], taken: set[str]) -> None:
        """An option that nothing takes is a slip, and would train the same run over and over."""
        for name in sorted(named - taken) if not self.study.trainer else ():
            own = (a.arg for _, _, s in self._functions.values() for a in (*s.args, *s.kwonlyargs))
            hint = unknown_key(name, own) if self._functions else "The study names none."
            raise InputError(f'{self.place}: no function takes the option "{name}": {hint}')

    def trainer(self, settings: dict[str, Any]) -> TrainerCommand | None:
        if not (given := self.study.trainer):
            return None
        if not self._trainer:
            code = self._code(place := f"{self.place}.trainer")
            for before, word in zip(["", *given.command], given.command, strict=False):
                if before == "-m":
                    code.add_module([*word.split("."), "__main__"])
                elif os.path.isfile(word) and (before or "/" in word) and not _is_program(word):  # noqa: PTH113
                    if (path := Path(word)).is_absolute():
                        raise InputError(f'{place}: name "{word}" from the working directory')
                    code.add_file(path.absolute(), Path.cwd(), path.absolute().parent)
                elif word.endswith(".py"):
                    raise InputError(f'{place}: "{word}" does not exist (looked from {Path.cwd()})')
            environment, python = command_environment(given, place)
            own = {"command": given.command, "sha256": code.identity(), "environment": environment}
            self._trainer = code, TrainerCommand(**own, options={}), python  # type: ignore[arg-type]
        return self._trainer[1].model_copy(update={"options": options_of(settings)})

    def snapshot(self, names: tuple[str, ...]) -> Snapshot | None:
        """Of these functions, or of the trainer."""
        if not (names or self._trainer):
            return None
        if names not in self._snapshots:
            codes = [self._trainer[0]] if self._trainer else [self._functions[n][0] for n in names]
            files = {name: source for code in codes for name, source in code.files.items()}
            path = self.folder / digest({name: own.content.hex() for name, own in files.items()})
            _write(path, files)
            libraries = {k: v for code in codes for k, v in code.libraries.items() if names}
            python = self._trainer[2] if self._trainer else None
            self._snapshots[names] = Snapshot(path=path, libraries=libraries, python=python)
        return self._snapshots[names]


def _is_program(word: str) -> bool:
    """An interpreter or a compiled tool that is named by its whole path."""
    return (
        Path(word).is_absolute() and os.access(word, os.X_OK) and not word.endswith((".py", ".sh"))
    )


def _write(path: Path, files: dict[str, Source]) -> None:
    try:
        check_entry(path)
    except DamagedEntryError:
        remove_entry(path)
        with new_entry(path) as folder:
            for name, source in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source.content)
