"""A setting: one value of a pretraining run that a sweep can fix, tune or compare."""

from dataclasses import dataclass
from typing import Any, Literal

# The mapping of the horizon section that holds a setting. Those of "run" stand in the section.
Group = Literal["model", "optimizer", "schedule", "run"]


@dataclass(frozen=True)
class Setting:
    """All that the study file, the grid, the tables and the reference know of one setting.

    Only None means that a setting has no value. Zero and false are values like any other.
    """

    # Its name in a grid, where it must be unique.
    name: str
    # The annotation that checks one value.
    type: Any
    # For a setting that is added later, the value that keeps the old behaviour.
    default: Any
    group: Group
    # Its line in the reference.
    description: str
    # Its name within its group and in a table, where those differ from `name`.
    key_name: str | None = None
    column_name: str | None = None
    # Whether our Llama cannot be built without it.
    is_size: bool = False
    # Runs that differ only in settings that leave the speed alone share their measured speed.
    changes_speed: bool = True
    # Runs that differ only in settings that act after the fork share their trunk.
    after_fork: bool = False
    # The built-in optimizers that have it, where not all do.
    only_for: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return self.key_name or self.name

    @property
    def column(self) -> str:
        return self.column_name or self.name

    @property
    def place(self) -> str:
        """Where it stands in the horizon section, as in `optimizer.lr`."""
        return self.key if self.group == "run" else f"{self.group}.{self.key}"
