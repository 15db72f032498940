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
    """Without comments, docstrings and layout, and without the empty fields of a newer Python."""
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
class Source:
    path: Path
    content: bytes

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.content)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause, line = getattr(error, "msg", error), getattr(error, "lineno", 0) or 1
            raise InputError(f"{short_path(self.path)}: line {line}: {cause}") from None

    @functools.cached_property
    def meaning(self) -> str:
        return digest(_canonical(self.tree) if self.path.suffix == ".py" else self.content.hex())


def _installed(path: Path) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return "site-packages" in path.parts or any(map(path.is_relative_to, folders))


def _module_files(root: Path, parts: list[str]) -> list[Path] | None:
    """What importing it runs: its packages' `__init__.py`, and itself. None, if it is not there."""
    found = []
    for depth in range(1, len(parts) + 1):
        stem = root.joinpath(*parts[:depth])
        if (own := stem / "__init__.py").is_file() or (own := Path(f"{stem}.py")).is_file():
            found.append(own)
        elif not stem.is_dir():
            return found or None
    return found or None


def _elsewhere(top: str) -> Path | None:
    """The root of a user's package that is on the path, as after `pip install -e`."""
    try:
        spec = None if top in sys.stdlib_module_names or top in UNCOUNTED else util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if not spec or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        return None
    origin = Path(spec.origin or "").absolute()
    return None if _installed(origin) else origin.parents[bool(spec.submodule_search_locations)]


def _imports(tree: ast.Module, package: list[str]) -> Iterator[list[str]]:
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

    def __init__(self, read: dict[Path, Source], place: str) -> None:
        # Shared by the whole study, so that each file is read only once.
        self._read, self.place = read, place
        self.files: dict[str, Source] = {}
        self._others: set[str] = set()

    def add_file(self, path: Path, root: Path, script: Path | None = None) -> Source:
        """A script's own folder comes first for its imports."""
        if not path.is_relative_to(root) or ".." in path.parts:
            raise InputError(f'{self.place}: "{path}" must lie in the working directory')
        if path not in self._read:
            if path.stat().st_size > MOST_BYTES:
                raise InputError(f'{self.place}: "{short_path(path)}" is over the limit of 64 MiB')
            self._read[path] = Source(path, path.read_bytes())
        if (name := path.relative_to(root).as_posix()) not in self.files:
            self.files[name] = self._read[path]
            imported = (
                _imports(self._read[path].tree, name.split("/")[:-1])
                if path.suffix == ".py"
                else ()
            )
            for parts in imported:
                self.add_module(parts, script)
        return self._read[path]

    def add_module(self, parts: list[str], script: Path | None = None) -> Source | None:
        here = Path.cwd()
        for folder in filter(None, [script, here]):
            if files := _module_files(folder, parts):
                return [self.add_file(path, here, script) for path in files][-1]
        if (root := _elsewhere(parts[0])) and (files := _module_files(root, parts)):
            return [self.add_file(path, root, script) for path in files][-1]
        self._others.add(parts[0])
        return None

    @property
    def libraries(self) -> dict[str, str]:
        names = self._others - UNCOUNTED - sys.stdlib_module_names
        known = _distributions() if names else {}
        return versions(sorted({own for name in names for own in known.get(name, ())}))

    def identity(self, libraries: Iterable[tuple[str, str]] = ()) -> str:
        return digest([{name: own.meaning for name, own in self.files.items()}, dict(libraries)])
