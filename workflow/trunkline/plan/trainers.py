"""Planning with a user's training command: its files, its identity and its snapshot."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.inputs.code import Code
from trunkline.inputs.command_files import add_named_files
from trunkline.inputs.files import expand
from trunkline.inputs.interpreters import CommandEnvironment, command_environment
from trunkline.inputs.variables import shell_variables
from trunkline.plan.context import Context
from trunkline.plan.functions import snapshot_of
from trunkline.spec.arms import TrainerSetup
from trunkline.spec.files import Snapshot
from trunkline.spec.recipes import HubSource, TrainerCommand
from trunkline.watch.places import Places


@dataclass(frozen=True)
class UserTrainer:
    code: Code
    # With its options yet to be put in.
    command: TrainerCommand
    runs_on: CommandEnvironment
    # How a message names the keys that hold `sources` and `ignored`, and what those list.
    place: str
    sources: list[str]
    ignored: list[str]

    def snapshot(self) -> Snapshot:
        runs_on = self.runs_on
        own = {"editable": runs_on.editable, "python": runs_on.python}
        snapshot = snapshot_of([self.code], self.place, self.sources, self.ignored)
        return snapshot.model_copy(update=own | {"libraries": runs_on.environment.libraries})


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


def read_trainer(
    context: Context,
    setup: TrainerSetup,
    sources: list[str],
    ignored: list[str],
    hub_models: list[HubSource],
    place: str,
) -> UserTrainer:
    """Read all the code of a command. `place` names the keys that hold its `trainer`."""
    runs_on = command_environment(context.known, setup, f"{place}.trainer")
    code = Code(context.code_files, runs_on.path, runs_on.editable)
    for path in expand(sources, f"{place}.sources", empty=True):
        code.add_file(path, Path.cwd())
    places = Places(Path.cwd(), ignored, runs_on.editable, setup.variables)
    _add_command_files(code, setup.command, places, f"{place}.trainer")
    shells = shell_variables(context.known, code, setup.command, [*setup.variables, *ignored])
    command = TrainerCommand(
        command=setup.command,
        sha256=code.identity(shells.items(), our_python=runs_on.python is None),
        options={},
        environment=runs_on.environment,
        hub_models=hub_models,
    )
    context.known.listings[command.sha256] = code.meanings(not runs_on.python) | shells
    return UserTrainer(code, command, runs_on, place, sources, ignored)
