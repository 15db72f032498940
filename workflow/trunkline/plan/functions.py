"""Planning with a user's function: its identity, its arguments and its snapshot.

The function's source is parsed, and not imported. Its identity covers its code, the files that it
imports and the versions of its libraries, and its signature decides which settings it is given.
Jobs import it from a snapshot, which is a copy of those files. The code runs only to count a
model, in `counts.py`.
"""

import ast
import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.inputs.code import Code, CodeFile, planned_files, write_snapshot
from trunkline.inputs.known import key_of
from trunkline.inputs.variables import shell_variables
from trunkline.plan.context import Context
from trunkline.spec.files import Snapshot
from trunkline.spec.load import short_path


@dataclass(frozen=True)
class UserFunction:
    code: Code
    # Of its code, and of the versions of the libraries that it imports.
    sha256: str
    signature: ast.arguments


@dataclass(frozen=True)
class ModelCode:
    """The code of a user's model, with the files that the study lets it read beside that."""

    codes: list[Code]
    ignored: list[str]


def _signature(source: CodeFile, name: str, place: str) -> ast.arguments:
    """Find the arguments of a function in a file, or for a class those of its `__init__`."""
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
        parent = ast.unparse(node.bases[0]) if node.bases else None
        if parent in defined and parent != name:
            return _signature(source, parent, place)
        raise InputError(
            f'{place}: {short_path(source.path)}: the class "{name}" needs an __init__ of its own, '
            "whose arguments say what it asks for."
        )
    raise InputError(
        f'{place}: {short_path(source.path)} defines no function "{name}". '
        f"It has: {', '.join(defined) or 'none'}."
    )


def _module_name(source: CodeFile) -> str:
    """Give the last part of the name by which a file is imported."""
    is_package = source.path.stem == "__init__"
    return source.path.parent.stem if is_package else source.path.stem


def read_function(
    context: Context, name: str, sources: Iterable[Path], ignored: Sequence[str] | None, place: str
) -> UserFunction:
    """Read the function `module:function`, with all that it imports and the files of `sources`."""
    module, _, function = name.partition(":")
    parts = module.split(".")
    code = Code(context.code_files)
    for path in sources:
        code.add_file(path, Path.cwd())
    source = code.add_module(parts)
    if source is None or _module_name(source) != parts[-1]:
        raise InputError(
            f'{place}: "{name}": there is no {"/".join(parts)}.py in {Path.cwd()}. '
            "For a library's function, write one of your own that calls it."
        )
    key, what = key_of("imports", code.identity()), f'the libraries that "{name}" imports'
    libraries = context.known.value(key, code.libraries, what)
    shells = shell_variables(context.known, code, (), ignored or ())
    sha256 = code.identity(sorted((libraries | shells).items()))
    versions = {f"the library {library}": version for library, version in libraries.items()}
    context.known.listings[sha256] = code.meanings() | versions | shells
    return UserFunction(code, sha256, _signature(source, function, place))


def taken_arguments(
    signature: ast.arguments, first: Sequence[str], offered: Mapping[str, Any], place: str
) -> dict[str, Any]:
    """Select the offered values that a function takes by name. It gets `first` by position."""
    count = len(first)
    positional = [argument.arg for argument in (*signature.posonlyargs, *signature.args)]
    if len(positional) < count and not signature.vararg:
        raise InputError(f"{place} must first take {' and '.join(first)}")
    keywords = dict(zip((a.arg for a in signature.kwonlyargs), signature.kw_defaults, strict=True))
    required = positional[count : len(positional) - len(signature.defaults)]
    required += [name for name, default in keywords.items() if default is None]
    for name in required:
        if name not in offered:
            raise InputError(f'{place} needs "{name}", which is no setting or option of the study')
    taken = offered if signature.kwarg else {*positional[count:], *keywords}
    return {name: value for name, value in offered.items() if name in taken}


def snapshot_of(
    codes: Sequence[Code], place: str, sources: list[str], ignored: list[str]
) -> Snapshot:
    """Copy this code for the jobs. `place` holds the keys `sources` and `ignored`."""
    files = {name: file for code in codes for name, file in code.laid_out.items()}
    return Snapshot(
        path=write_snapshot(files),
        files=planned_files(files),
        roots=list(dict.fromkeys(root for code in codes for root in code.roots)),
        place=place,
        sources=sources,
        ignored=ignored,
        libraries={name: version for code in codes for name, version in code.libraries.items()},
    )
