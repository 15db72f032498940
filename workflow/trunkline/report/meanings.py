"""What the columns of a table mean. `docs/columns.md` is written from these."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# In a column's name, this stands for a name that the study chose.
ANY_NAME = "NAME"


@dataclass(frozen=True)
class Meanings:
    """A table, or a group of columns that several tables have."""

    name: str
    about: str
    # Each meaning with its unit, under a column's name or several with spaces between them.
    columns: Mapping[str, str]
    # The groups whose columns it can have too.
    groups: tuple["Meanings", ...] = ()

    def explains(self, column: str) -> bool:
        names = (name for key in self.columns for name in key.split())
        patterns = (re.escape(name).replace(ANY_NAME, ".+") for name in names)
        if any(re.fullmatch(pattern, column) for pattern in patterns):
            return True
        return any(group.explains(column) for group in self.groups)


def ends(name: str, more: str = "") -> dict[str, str]:
    """The meaning of the two columns that hold the interval of a third."""
    return {f"{name}_low {name}_high": f"The 95% interval of `{name}`. {more}".strip()}


def some(columns: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """The meanings under these names, for a table that shares them with another."""
    return {name: columns[name] for name in names}


def audit_of(section: str, run: str) -> Meanings:
    """A section's table of findings. `run` says what a finding can be about."""
    return Meanings(
        f"{section}_audit",
        "A row for each finding of [the audit](logs.md#the-audit), with the most serious first.",
        {
            "run": run,
            "check": "The name of the check that made the finding.",
            "severity": "`error`, `warning` or `note`.",
            "message": "What was found, in words.",
        },
    )


EVERY_TABLE = Meanings(
    "Partial results",
    "`trunkline partial` writes tables of the runs that have finished so far to "
    "`results/partial/`. Each of those has one more column.",
    {"partial": "How many of the section's runs are in, as in `12 of 48 runs`."},
)
PROVENANCE = Meanings(
    "provenance",
    "Where and with what the runs were trained. It has a row for each section, device, commit and "
    "set of libraries. A run that continued another job's state counts in the row of each job that "
    "trained a part of it.",
    {
        "section": "The section of the study, such as `horizon`.",
        "runs": "The number of runs.",
        "device_name": "The model of the processor or GPU.",
        "commit": "Trunkline's git commit, if known, with `-dirty` if files had been changed.",
        "libraries": "The versions of Python and of the libraries.",
        "first_finished last_finished": "The times at which the first and the last run finished.",
    },
)
