"""What the columns of a table mean. `docs/columns.md` is written from these.

Each kind describes its tables with `Meanings` in its own `meanings.py`. This file has that class,
and the columns and tables that several kinds share.
"""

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
        """Say whether a column has a meaning here or in one of the groups."""
        names = (name for key in self.columns for name in key.split())
        patterns = (re.escape(name).replace(ANY_NAME, ".+") for name in names)
        if any(re.fullmatch(pattern, column) for pattern in patterns):
            return True
        return any(group.explains(column) for group in self.groups)


def ends(name: str, more: str = "") -> dict[str, str]:
    """Describe the two columns that hold the interval of the column `name`."""
    return {f"{name}_low {name}_high": f"The 95% interval of `{name}`. {more}".strip()}


def some(columns: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Select the meanings under these names, for a table that shares them with another."""
    return {name: columns[name] for name in names}


def audit_of(section: str, run: str) -> Meanings:
    """Describe a section's table of findings. `run` says what a finding can be about."""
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


# Columns that the tables of every sweep have.
MEASURE = {
    "measure": (
        "Only under `choose_by`: the evaluation and the metric that rank the runs, as in "
        "`prose: bits_per_byte`."
    ),
    "unit": "Only under `choose_by`: that metric's unit. For any but a loss it is empty.",
    "higher_is_better": (
        "Only under `choose_by`: whether more of that metric is better. If so, the losses and gaps "
        "in the tables that follow from `horizon_runs` are of 1 minus an accuracy, or of any other "
        "score negated."
    ),
    "score": "Only under `choose_by`: the run's value of `measure`, in that metric's unit.",
}
DECISION = {
    "decision": (
        "What was decided for the configuration, such as `kept`, `dropped`, `bought`, "
        "`gets all seeds` or `wins`."
    ),
    "reason": "Why, in words.",
}
OF_A_RUN = {
    "grid_configs": (
        "The number of configurations that the study's grid has for the run's line and method. A "
        "method is a choice of the settings that are no numbers, such as LoRA or none."
    ),
    "margin most_seeds": "Only if `winner_seeds` has them: its `margin` and its `most`.",
    "prune": "Only under `prune: model`: the word `model`.",
    "winner_seed": "Whether the seed is one of `winner_seeds`, which choose no winner.",
    "baseline": "Only if the study names a `baseline`: whether the run's line has that name.",
    "validated_on": (
        "Only with several lines of `lines`: a number that is equal for runs whose validation "
        "losses are over the same tokens. Others are compared only under `choose_by`."
    ),
}
VERDICT = {
    "verdict": (
        "[What the interval shows](comparing.md#verdicts) of b: `better`, `worse`, `equivalent` "
        "or `undecided`."
    ),
    "value_a value_b": "The mean of each side over those seeds.",
    "margin": "The least gap that matters, if the study gives one.",
    "seeds_needed": (
        "For an undecided gap, about how many seeds would decide it, if it and the noise stay as "
        "they are. 101 stands for any number over 100."
    ),
}
FRESH = {
    "fresh_seeds fresh_mean fresh_sd": (
        "Only with `winner_seeds`: their number, and the mean and the standard deviation of the "
        "winner's loss over them alone. The summary, the fits and the figures use these."
    )
}
GAP = {
    "a b": "The two lines, by their names. Where one is the baseline, that is `a`.",
    "tokens_a tokens_b": "The tokens that each winner trained on.",
    "seeds": "The number of seeds that the gap is taken on.",
    "gap": "The loss of b minus that of a, averaged over the seeds. Below zero, b is better.",
    **ends("gap", "It is paired by seed, allows for any rounds of seeds, and is empty with one."),
    **VERDICT,
}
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
