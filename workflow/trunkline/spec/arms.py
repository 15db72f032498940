"""The study keys that paired studies and users' commands share.

They choose a model's source, and the interpreter, environment variables and ranks that a process
runs with. The last part fills in the `{placeholders}` of an outside command from its recipe.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trunkline.spec.base import Count, Names, Spec, Text
from trunkline.spec.parts import FreshModel
from trunkline.spec.recipes import CommandRecipe
from trunkline.spec.sources import FolderName, HubName

# Some of a base's keys. `spec.load` checks them once they are laid over it.
Change = Annotated[dict[str, Any], BeforeValidator(lambda value: {} if value is None else value)]


def model_by_source(value: Any) -> Any:
    """Choose the model's form first, so that an error speaks of that form alone."""
    if isinstance(value, FreshModel | HubName | FolderName):
        return value
    keys = value if isinstance(value, dict) else ()
    if "hub" in keys:
        return HubName.model_validate(value)
    if "folder" in keys:
        return FolderName.model_validate(value)
    return FreshModel.model_validate(value)


def _variables(given: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in (value or ""):
            raise ValueError(f'"{name}" cannot be an environment variable')
    return given


def _as_typed(value: Any) -> Any:
    """Turn a number back into text. Snakemake's --config has already converted some values."""
    return str(value) if isinstance(value, int | float) else value


Typed = Annotated[str, BeforeValidator(_as_typed)]


def split_words(value: Any) -> Any:
    """Split a line into words as a shell would. No shell ever runs it."""
    try:
        return shlex.split(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}") from None


Words = Annotated[
    list[Annotated[Typed, Field(pattern=r"^[^\x00]*$")]],
    Field(min_length=1),
    BeforeValidator(split_words),
]


class Interpreter(Spec):
    python: Text | None = None
    """• The Python interpreter to run with, such as `other/bin/python`. By default it is the one
    that runs Trunkline. The versions of its libraries count, and its path does not."""
    # A null takes back a variable that an earlier layer has set.
    env: Annotated[dict[str, Typed | None], AfterValidator(_variables)] = {}
    """Environment variables to set. They are stored with the results, so keep secrets out."""
    libraries: Names | None = None
    """More packages whose versions count, so that upgrading one trains the runs again."""

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if value is not None}


class Program(Spec):
    """What a user's command needs from the Hub."""

    hub_models: Names | None = None
    """The models that the command loads from the Hub, each as NAME or NAME@REVISION. They are
    pinned to a commit, and fetched before it starts."""


class TrainerSetup(Program, Interpreter):
    command: Words
    """The command that trains one run, as a list of words or as one line. `{python}` in it stands
    for the interpreter."""


class Process(Interpreter):
    """How an arm's processes are started."""

    ranks: Count = 1
    """The number of processes that train together. Under `device: cuda`, each has a GPU of its
    own."""


# The `{names}` in an outside command's words and variables. Doubled braces are plain ones.

# Other braces, such as those of JSON or of a shell's ${name}, stay as they are.
PLACEHOLDER = re.compile(r"\{(\{[a-z_][a-z0-9_]*\})\}|(?<!\$)\{([a-z_][a-z0-9_]*)\}")
BUILT_IN = ("python", "release", "seed", "steps", "full_length", "cap_mib", "ranks")


def named_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for _, name in PLACEHOLDER.findall(text) if name}


def fill(text: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: found[1] or values.get(found[2], found[0]), text)


def values_of(recipe: CommandRecipe, python: str) -> dict[str, str]:
    """Give the text for each placeholder: the recipe's settings, and those of `BUILT_IN`."""
    fields = recipe.plain() | {"ranks": recipe.world_size}
    built_in = {name: str(fields[name]).lower() for name in BUILT_IN if name != "python"}
    return recipe.settings | built_in | {"python": python}
