"""An arm's or a command's own interpreter, and the versions of the libraries that it has.

Those versions are part of an identity. They are found by running `store/installed.py` in that
interpreter, under the study's environment variables. The job asks again, and refuses to run if the
answer has changed since planning.
"""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from trunkline.base.errors import AbsentError, InputError
from trunkline.base.folders import OWN, typed_path
from trunkline.inputs.known import Known, key_of
from trunkline.spec.arms import Interpreter, Process
from trunkline.spec.base import digest
from trunkline.spec.recipes import Environment
from trunkline.store import installed
from trunkline.store.installed import NOT_INSTALLED
from trunkline.store.provenance import check_versions

# What Trunkline's own code imports in an arm's process. Trunkline itself is lent to it.
NEEDED = ("pydantic", "filelock", "PyYAML", "safetensors", "numpy")
TRAINING_LIBRARIES = (
    *("torch", "transformers", "accelerate", "peft", "trl", "deepspeed", "flash-attn"),
    *("verl", "vllm", "sglang", "ray"),
)
# Among an arm's libraries, this stands for the files on its own PYTHONPATH.
ON_THE_PATH = "PYTHONPATH"
TIMEOUT_SECONDS = 60
T = TypeVar("T")


class Installed(NamedTuple):
    """What `store.installed` has found in an interpreter."""

    versions: dict[str, str]
    editable: list[str]
    path: list[str]


class CommandEnvironment(NamedTuple):
    """What an outside command runs on."""

    environment: Environment
    python: Path | None
    # The folders of its editable libraries, whose code counts through their versions.
    editable: list[Path]
    # Where its interpreter looks for modules.
    path: list[Path]


def find_python(name: str, place: str) -> Path:
    """Find an interpreter. A link is not followed, since its place names its environment."""
    found = shutil.which(typed_path(name) if name.startswith("~") else name)
    if not found:
        raise AbsentError(f'{place}: python "{name}" is no program (looked from {Path.cwd()})')
    return Path(found).absolute()


def _ask(
    python: str, variables: tuple[tuple[str, str], ...], names: tuple[str, ...], folder: Path
) -> str:
    """Run `store.installed` in an interpreter, and return its last line or why it failed."""
    command = [python, "-c", Path(installed.__file__).read_text(encoding="utf-8"), *names]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=dict(variables),
            input=b"",
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    text = (done.stderr if done.returncode else done.stdout).decode(errors="replace").strip()
    return text.rpartition("\n")[2]


# Planning asks the same for many arms.
_ask_once = functools.cache(_ask)


def _files_on_path(entry: Path) -> Iterator[Path]:
    """Yield all files of a folder on PYTHONPATH, or only the code if it holds the project."""
    holds_the_project = Path.cwd().is_relative_to(entry)
    for folder, inner, names in os.walk(entry, followlinks=not holds_the_project):
        is_results = OWN in inner or "store.json" in names or "pyvenv.cfg" in names
        if is_results and Path(folder) != entry:
            inner.clear()
            continue
        inner[:] = [name for name in inner if name != "__pycache__" and not name.startswith(".")]
        is_all = not holds_the_project or ("__init__.py" in names and Path(folder) != entry)
        yield from (Path(folder, name) for name in names if is_all or name.endswith((".py", ".so")))


def _version_of_path(value: str) -> str:
    """Hash all that an arm can import from its PYTHONPATH, in the form of a version.

    All of it counts because the files that an arm opens are not watched, which would slow it.
    """
    found = hashlib.sha256()
    for name in filter(None, value.split(os.pathsep)):
        entry = Path(name).resolve()
        files = [entry] if entry.is_file() else _files_on_path(entry)
        installed.add_files(found, entry, files)
    return f"0+source.{found.hexdigest()[:12]}"


def _installed_in(
    python: Path | None,
    variables: Mapping[str, str],
    names: Collection[str],
    place: str,
    ask: Callable[..., str] = _ask_once,
) -> Installed:
    """Ask an interpreter about these libraries.

    It runs under the variables, since PYTHONPATH can put other libraries first.
    """
    program = str(python or sys.executable)
    wanted = tuple(sorted(set(names) - {"python", ON_THE_PATH}))
    answer = ask(program, tuple(sorted({**os.environ, **variables}.items())), wanted, Path.cwd())
    try:
        found = Installed(**json.loads(answer))
    except (ValueError, TypeError):
        cause = answer or "it printed nothing"
        raise InputError(f"{place}: {program} does not run as Python: {cause}") from None
    if ON_THE_PATH in names:
        found.versions[ON_THE_PATH] = _version_of_path(variables["PYTHONPATH"])
    return found


def check_environment(planned: Environment, python: Path | None, place: str) -> None:
    """Refuse a job whose interpreter no longer has the libraries that were planned."""
    now = _installed_in(python, planned.variables, planned.libraries, place, _ask)
    check_versions(planned.libraries, now.versions, place)


def require(found: Mapping[str, str], python: Path | None, place: str) -> None:
    """Refuse an interpreter that lacks any of these libraries, and say how to install them."""
    missing = [name for name, version in found.items() if version == NOT_INSTALLED]
    if missing:
        program = python or sys.executable
        raise AbsentError(
            f"{place}: this needs {missing[0]}. Run: {program} -m pip install {' '.join(missing)}"
        )


def _known_libraries(
    known: Known,
    process: Interpreter,
    counted: Iterable[str],
    find: Callable[[], tuple[dict[str, str], T]],
) -> tuple[Environment, T | None]:
    key = key_of("python", process.python, digest([process.variables, sorted(counted)]))
    what = f"the libraries of {process.python or 'its Python'}"
    libraries, location = known.of_machine(key, find, what)
    return Environment(variables=process.variables, libraries=libraries), location


def command_environment(known: Known, process: Interpreter, place: str) -> CommandEnvironment:
    """Find an outside command's interpreter and the versions of its libraries.

    The libraries that the study names count, and any of `TRAINING_LIBRARIES` that are installed.
    """
    named = set(process.libraries or ())
    counted = {*TRAINING_LIBRARIES, *named}

    def find() -> tuple[dict[str, str], tuple[Path | None, list[Path], list[Path]]]:
        python = find_python(process.python, place) if process.python else None
        found, editable, path = _installed_in(python, process.variables, counted, place)
        require({name: found[name] for name in sorted(named)}, python, place)
        kept = {name: version for name, version in found.items() if version != NOT_INSTALLED}
        return kept, (python, [*map(Path, editable)], [*map(Path, path)])

    environment, location = _known_libraries(known, process, counted, find)
    return CommandEnvironment(environment, *(location or (None, [], [])))


def arm_environment(
    known: Known, process: Process, libraries: list[str], place: str
) -> tuple[Environment | None, Path | None]:
    """Find an arm's environment and interpreter, or None for both if it sets nothing."""
    if not (process.python or process.variables or process.libraries):
        return None, None
    counted = {"python", *libraries, *(process.libraries or ())}
    if process.variables.get("PYTHONPATH"):
        counted.add(ON_THE_PATH)

    def find() -> tuple[dict[str, str], Path | None]:
        python = find_python(process.python, place) if process.python else None
        found = _installed_in(python, process.variables, {*counted, *NEEDED}, place).versions
        require(found, python, place)
        return {name: version for name, version in found.items() if name in counted}, python

    return _known_libraries(known, process, counted, find)
