"""A user's source files: found through their imports, known by their code, and never run here.

`Code` follows a file's imports through its syntax tree, and collects the modules that are not
installed libraries. Their digest ignores comments and layout, so such edits train nothing again.
`write_snapshot` copies the files for jobs to run. Reading code cannot find all that it will load,
so the job's file watcher (`watch/`) refuses whatever is missed here.
"""

import ast
import functools
import hashlib
import importlib.machinery
import itertools
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata, util
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.base.folders import WORK
from trunkline.inputs.files import Digests, is_withheld
from trunkline.inputs.known import Known
from trunkline.spec.base import ALIASES, digest
from trunkline.spec.files import PlannedFile
from trunkline.spec.load import short_path
from trunkline.store.entries import DamagedEntryError, check_entry, new_entry, remove_entry, stamp
from trunkline.store.installed import UNCOUNTED
from trunkline.store.provenance import versions
from trunkline.watch.places import PACKAGES

# A larger file is not copied, and is known by its bytes.
MOST_BYTES = 64 * 2**20
# In a snapshot, this holds the files that belong under none of its roots.
OUTSIDE = ".outside"
HAS_DOCSTRING = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
# Code that names one of these reads docstrings, as for a prompt or for its options' defaults.
READS_DOCSTRINGS = {"__doc__", "getdoc", "getsource", "get_json_schema", "docopt", "dspy"}


def _canonical(node: Any) -> Any:
    """Turn a syntax tree into JSON, without docstrings or a newer Python's empty fields."""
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
    stamp: list[int]
    sha256: str
    # None for a large file.
    content: bytes | None

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.content or b"")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", error)
            line = getattr(error, "lineno", 0) or 1
            raise InputError(f"{short_path(self.path)}: line {line}: {cause}") from None

    @functools.cached_property
    def meaning(self) -> str:
        """A digest that no comment, docstring or layout of Python code changes."""
        if self.content is None:
            return self.sha256
        return digest(_canonical(self.tree) if self.path.suffix == ".py" else self.content.hex())

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        with suppress(InputError):
            return list(ast.walk(self.tree)) if self.path.suffix == ".py" else []
        return []

    @property
    def docstrings(self) -> list[str | None]:
        nodes = (node for node in self._nodes if isinstance(node, HAS_DOCSTRING))
        return [ast.get_docstring(node, clean=False) for node in nodes]

    @functools.cached_property
    def reads_docstrings(self) -> bool:
        """Whether the code reads docstrings, other than for help as in `description=__doc__`."""
        keywords = (node for node in self._nodes if isinstance(node, ast.keyword))
        helps = (node for node in keywords if node.arg in ("description", "epilog", "help"))
        shown = {inner for node in helps for inner in ast.walk(node)}
        fields = ("id", "attr", "name", "module", "value")
        words = (getattr(n, field, None) for n in self._nodes if n not in shown for field in fields)
        return any(isinstance(word, str) and word in READS_DOCSTRINGS for word in words)


class CodeFiles:
    """Reads each file only once, so that an edit cannot split a study."""

    def __init__(self, digests: Digests, known: Known, most_bytes: int = MOST_BYTES) -> None:
        self._digests, self._known, self._most_bytes = digests, known, most_bytes
        self._read: dict[Path, CodeFile] = {}

    def read(self, path: Path) -> CodeFile:
        if path not in self._read:
            before = stamp(path)
            if path.stat().st_size > self._most_bytes:
                self._read[path] = CodeFile(path, before, self._digests.of(path), None)
            else:
                content = path.read_bytes()
                sha256 = hashlib.sha256(content).hexdigest()
                self._read[path] = CodeFile(path, before, ALIASES.get(sha256, sha256), content)
                if is_withheld(path):
                    cause = f'"{short_path(path)}" was left out of the bundle'
                    self._known.lacking[str(path)] = cause
        return self._read[path]


@functools.cache
def _installed(path: Path) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    in_packages = not PACKAGES.isdisjoint(path.parts)
    # Another interpreter's standard library.
    is_standard = (path / "os.py").is_file() or path.name == "lib-dynload"
    return in_packages or is_standard or any(map(path.is_relative_to, folders))


def _module_files(root: Path, parts: list[str]) -> list[Path] | None:
    """List the files that importing a module from `root` runs, or None if it is not there."""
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


def _elsewhere(top: str) -> list[Path]:
    """Find the roots of a user's package that is on our path, as after `pip install -e`."""
    try:
        spec = util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if not spec:
        return []
    if spec.submodule_search_locations:
        places = [Path(folder) for folder in spec.submodule_search_locations]
    elif isinstance(spec.loader, importlib.machinery.SourceFileLoader):
        places = [Path(spec.origin or "")]
    else:
        return []
    return [place.absolute().parent for place in places if not _installed(place.absolute())]


def _imports(tree: ast.Module, package: list[str]) -> Iterator[list[str]]:
    """Yield the parts of each dotted name that a file in this package may import."""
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

    def __init__(
        self, reader: CodeFiles, path: Sequence[Path] = (), editable: Sequence[Path] = ()
    ) -> None:
        """Start with no files.

        For a command, `path` is its interpreter's module path, and `editable` has the folders of
        its editable libraries.
        """
        self._reader, self._editable = reader, editable
        self.path = list(path)
        self.files: dict[str, CodeFile] = {}
        self.roots = [Path.cwd()]
        self._others: set[str] = set()

    def add_file(self, path: Path, root: Path, script: Path | None = None) -> CodeFile:
        """Add a file and all that it imports. The folder `script` is searched first."""
        file = self._reader.read(path)
        if ".." in path.parts:
            path = path.resolve()
        if path.is_relative_to(root):
            name = path.relative_to(root).as_posix()
        else:
            name, script = f"{OUTSIDE}{path}", script or path.parent
        if name in self.files:
            return file
        self.files[name] = file
        if root not in self.roots:
            self.roots.append(root)
        if path.suffix == ".py":
            self._add_imports(file, name.split("/")[:-1], script)
        return file

    def _add_imports(self, file: CodeFile, package: list[str], script: Path | None) -> None:
        imports: Iterable[list[str]] = ()
        # It may be written for another Python. Where its code has to be read, `meaning` fails.
        with suppress(InputError):
            imports = _imports(file.tree, package)
        for parts in imports:
            self.add_module(parts, script)

    def _places_to_look(self, top: str, script: Path | None) -> Iterator[tuple[Path, Path]]:
        """Yield each folder that could hold a user's module, with its root in a snapshot."""
        here = Path.cwd()
        if script:
            yield script, here
        yield here, here
        if top in sys.stdlib_module_names or top in UNCOUNTED or not top.isidentifier():
            return
        ours = _elsewhere(top)
        for folder in [*self.path, *ours]:
            is_library = _installed(folder) or folder / top in self._editable
            if is_library and _module_files(folder, [top]):
                return
            if not is_library:
                is_inside = folder.is_relative_to(here) and folder not in ours
                yield folder, here if is_inside else folder

    def add_module(self, parts: list[str], script: Path | None = None) -> CodeFile | None:
        """Add a module if it is the user's, and return its file. Any other counts as a library."""
        for folder, root in self._places_to_look(parts[0], script):
            paths = _module_files(folder, parts)
            if paths:
                files = [self.add_file(path, root, script) for path in paths]
                return files[-1]
        self._others.add(parts[0])
        return None

    @property
    def laid_out(self) -> dict[str, CodeFile]:
        """The files by name, each also under its name from any other root that holds it."""
        files = dict(self.files)
        for root, file in itertools.product(self.roots[1:], self.files.values()):
            if file.path.is_relative_to(root):
                files.setdefault(file.path.relative_to(root).as_posix(), file)
        return files

    @property
    def libraries(self) -> dict[str, str]:
        """The versions of the installed packages that the files import."""
        modules = self._others - UNCOUNTED - sys.stdlib_module_names
        known = _distributions() if modules else {}
        return versions(sorted({name for module in modules for name in known.get(module, ())}))

    def meanings(self, our_python: bool = True) -> dict[str, str]:
        """Compute each file's digest, with its docstrings only if some file reads docstrings.

        Code for another Python may have syntax that ours lacks, and then counts by its bytes.
        """
        meanings = {}
        with_docstrings = any(file.reads_docstrings for file in self.files.values())
        for name, file in self.files.items():
            try:
                meanings[name] = file.meaning
                if with_docstrings and any(file.docstrings):
                    meanings[name] = digest([file.meaning, file.docstrings])
            except InputError:
                if our_python:
                    raise
                meanings[name] = file.sha256
        return meanings

    def identity(self, libraries: Iterable[tuple[str, str]] = (), our_python: bool = True) -> str:
        return digest([self.meanings(our_python), dict(libraries)])


# Snapshots: the copies of users' files that jobs run.


def write_snapshot(files: Mapping[str, CodeFile]) -> Path:
    """Keep these files in a folder that is named for their content, and return it."""
    path = WORK.absolute() / "code" / digest({name: file.sha256 for name, file in files.items()})
    try:
        check_entry(path)
    except DamagedEntryError:
        remove_entry(path)
        with new_entry(path) as folder:
            for name, file in files.items():
                if file.content is not None:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(file.content)
    return path


def planned_files(files: Mapping[str, CodeFile]) -> list[PlannedFile]:
    return [
        PlannedFile(
            path=file.path.resolve(),
            sha256=file.sha256,
            stamp=file.stamp,
            name=name,
            copied=file.content is not None,
        )
        for name, file in files.items()
    ]
