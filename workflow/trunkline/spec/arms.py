"""What the set-ups of all paired studies are made of."""

import re
import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from trunkline.spec.base import Count, Names, Spec, Text
from trunkline.spec.parts import FreshModel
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


class Process(Interpreter):
    """How an arm's processes are started."""

    ranks: Count = 1
    """The number of processes that train together. Under `device: cuda`, each has a GPU of its
    own."""
