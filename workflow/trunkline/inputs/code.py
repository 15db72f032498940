"""A user's source files: found through their imports, known by their code, and never run here."""

import ast
import functools
import importlib.machinery
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.spec.base import digest
from trunkline.spec.load import short_path
from trunkline.store.provenance import versions

# As for every sweep, the versions of these are recorded and stay out of the identity.
UNCOUNTED = {"torch", "numpy", "trunkline"}
MOST_BYTES = 64 * 2**20
HAS_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def _canonical(node: Any) -> Any:
    """A syntax tree as JSON, without docstrings or the empty fields that a newer Python adds."""
    if isinstance(node, list):
        return list(map(_canonical, node))
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = dict(ast.iter_fields(node))
    if isinstance(node, HAS_DOCSTRING) and ast.get_docstring(node) is not None:
        fields["body"] = node.body[1:]
    kept = {k: v for k, v in fields.items() if v is not None and v != [] and k != "kind"}
    return [type(node).__name__, {key: _canonical(value) for key, value in kept.items()}]


@dataclass(frozen=True)
class CodeFile:
    """One file of a user's, as it was when the study was planned."""

    path: Path
    content: bytes

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.content)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", error)
            line = getattr(error, "lineno", 0) or 1
            raise InputError(f"{short_path(self.path)}: line {line}: {cause}") from None

    @functools.cached_property
    def meaning(self) -> str:
        """A digest that no comment, docstring or layout of Python code changes."""
        return digest(_canonical(self.tree) if self.path.suffix == ".py" else self.content.hex())


def _installed(path: Path) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return "site-packages" in path.parts or any(map(path.is_relative_to, folders))


def _module_files(root: Path, parts: list[str]) -> list[Path] | None:
    """The files that importing a module runs, with its packages' `__init__.py`, if it is there."""
    found = []
    for depth in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:depth])
        package, module = stem / "__init__.py", Path(f"{stem}.py")
        if package.is_file():
            found.append(package)
        elif module.is_file():
            found.append(module)
        elif not stem.is_dir():
            break
    return found or None


def _elsewhere(top: str) -> Path | None:
    """The root of a user's package that is on the path, as after `pip install -e`."""
    if top in sys.stdlib_module_names or top in UNCOUNTED:
        return None
    try:
        spec = util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if not spec or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        return None
    origin = Path(spec.origin or "").absolute()
    if _installed(origin):
        return None
    is_package = bool(spec.submodule_search_locations)
    return origin.parent.parent if is_package else origin.parent


def _places_to_look(top: str, script: Path | None) -> Iterator[tuple[Path, Path]]:
    """Each folder that could hold a user's module, with the root of its files in a snapshot."""
    if script:
        yield script, Path.cwd()
    yield Path.cwd(), Path.cwd()
    root = _elsewhere(top)
    if root:
        yield root, root


def _imports(tree: ast.Module, package: list[str]) -> Iterator[list[str]]:
    """The parts of each dotted name that a file in this package may import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: max(0, len(package) - node.level + 1)] if node.level else []
            module = [*base, *(node.module.split(".") if node.module else [])]
            # What is imported from a package may be a module of it.
            yield from ([*module, alias.name] for alias in node.names)


@functools.cache
def _distributions() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())


class Code:
    """Some files with all of the user's own that they import, by their place in a snapshot."""

    def __init__(self, read: dict[Path, CodeFile], place: str) -> None:
        # Shared by the whole study, so that each file is read only once.
        self._read, self.place = read, place
        self.files: dict[str, CodeFile] = {}
        self._others: set[str] = set()

    def add_file(self, path: Path, root: Path, script: Path | None = None) -> CodeFile:
        """Add a file and all that it imports. The folder `script` is searched first."""
        if not path.is_relative_to(root) or ".." in path.parts:
            raise InputError(f'{self.place}: "{path}" must lie in the working directory')
        if path not in self._read:
            if path.stat().st_size > MOST_BYTES:
                raise InputError(f'{self.place}: "{short_path(path)}" is over the limit of 64 MiB')
            self._read[path] = CodeFile(path, path.read_bytes())
        file = self._read[path]
        name = path.relative_to(root).as_posix()
        if name in self.files:
            return file
        self.files[name] = file
        if path.suffix == ".py":
            for parts in _imports(file.tree, name.split("/")[:-1]):
                self.add_module(parts, script)
        return file

    def add_module(self, parts: list[str], script: Path | None = None) -> CodeFile | None:
        """Add a module if it is the user's, and return its file. Any other counts as a library."""
        for folder, root in _places_to_look(parts[0], script):
            paths = _module_files(folder, parts)
            if paths:
                files = [self.add_file(path, root, script) for path in paths]
                return files[-1]
        self._others.add(parts[0])
        return None

    @property
    def libraries(self) -> dict[str, str]:
        """The versions of the installed packages that the files import."""
        modules = self._others - UNCOUNTED - sys.stdlib_module_names
        known = _distributions() if modules else {}
        return versions(sorted({name for module in modules for name in known.get(module, ())}))

    def identity(self, libraries: Iterable[tuple[str, str]] = ()) -> str:
        meanings = {name: file.meaning for name, file in self.files.items()}
        return digest([meanings, dict(libraries)])
