"""Finding a sweep in anyone's table: what was compared, what was tuned, and what came of it.

`recorded_runs` finds the columns of tokens, loss, size, seed, groups and settings by their usual
names (`column_names.py`), unless the user names them. If the table has compute and only one of size
and tokens, the other follows from C = 6 N D.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from trunkline.base.errors import InputError
from trunkline.importing.column_names import FLOPS, GIGAFLOPS, PATTERNS, setting_in
from trunkline.importing.foreign import Foreign, first_row, plain_name
from trunkline.spec.functions import OPTION
from trunkline.spec.settings import SETTING_COLUMNS

# A derived size is uneven by the rounding of the compute. Those within this ratio are one.
ONE_SIZE = 1.02
GROUP_OF_ALL = "all"


@dataclass(frozen=True)
class Choice:
    """The columns that the user has named. The rest are looked for."""

    tokens: str | None = None
    loss: str | None = None
    params: str | None = None
    seed: str | None = None
    group: Sequence[str] = ()
    tuned: Sequence[str] = ()
    # The column of compute, if that is the budget in place of tokens.
    flops: str | None = None


@dataclass(frozen=True)
class Recorded:
    """A sweep as it was found in a table."""

    table: Foreign
    # With group, params, tokens, horizon, seed, loss and the tuned settings. NaN is a failed run.
    runs: pd.DataFrame
    tuned: list[str]
    # The table's own columns that `runs` was made from, by our name.
    used: dict[str, str]
    groups: list[str]

    def reading(self, budget: str = "tokens") -> str:
        """Say in words which column was taken for what."""
        named = {name: column for name, column in self.used.items() if name not in self.tuned}
        parts = [f'{budget if n == "tokens" else n} from "{column}"' for n, column in named.items()]
        parts += [f'groups from "{column}"' for column in self.groups]
        tuned = ", ".join(self.used.get(name, name) for name in self.tuned)
        return f"Read {', '.join(parts)}." + (f" Took the best of {tuned}." if tuned else "")

    @property
    def shares_its_measure(self) -> bool:
        """Whether the groups' losses are comparable, as they are not on other data or tokens."""
        table, loss = self.table, plain_name(self.used["loss"])
        columns = _our_columns(table, "mix", "validated_on") + table.like(
            ["tokenizer", "vocab_size"]
        )
        differ = any(table.cells[column].nunique() > 1 for column in columns)
        is_chosen = bool(table.like(["measure"])) and loss != "loss"
        return is_chosen or bool(re.search("bpb|bits_per_byte", loss)) or not differ


def _losses(table: Foreign, column: str) -> "pd.Series[float]":
    losses = table.numbers(column).replace(math.inf, math.nan)
    for turned in table.like(["higher_is_better"]) if column == "score" else ():
        if table.cells[turned].iloc[0].casefold() == "true":
            raise InputError(
                f'{table.origin}: more is better of its "score", and this takes a loss. The '
                'study\'s own tables compare the scores. To go by a loss, name it with "--loss".'
            )
    row = first_row(losses <= 0)
    if row is not None:
        raise InputError(f'{table.place(row)}: "{column}" must be above zero, not {losses[row]:g}')
    if losses.isna().all():
        raise InputError(f'{table.origin}: no row has a number in "{column}"')
    return losses


def _groups(table: Foreign, choice: Choice, params: str | None) -> list[str]:
    if choice.group:
        return [table.named(name, "--group") for name in choice.group]
    # With their sizes known, models are points of one fit, and not groups.
    named = table.like(["method", "group", "optimizer", *([] if params else ["model"])])
    named += _our_columns(table, "line", "mix", "tokenizer", "architecture")
    # Where the entries of `lines` have methods of their own, that column is empty.
    return [column for column in named if (table.cells[column] != "").any()]


def _our_columns(table: Foreign, *names: str) -> list[str]:
    """Find these columns in a table, but only if Trunkline wrote that table."""
    return table.like(names) if len(table.like(["method", "horizon"])) == 2 else []


def _is_scored(table: Foreign) -> bool:
    """Say whether this is one of our own tables of runs under `choose_by`."""
    return len(table.like(["identity", "measure", "score"])) == 3


def _refuse_gaps(table: Foreign, column: str, groups: "pd.Series[str]") -> None:
    """Refuse an empty setting, which would split a configuration, unless its group has none."""
    empty = table.cells[column] == ""
    row = first_row(empty & ~empty.groupby(groups).transform("all"))
    if row is not None:
        raise InputError(f'{table.place(row)}: "{column}" is empty')


def _main_columns(table: Foreign, choice: Choice) -> dict[str, str]:
    """Find the columns of tokens and loss, and of params and seed if the table has them."""
    used = {}
    for name, patterns in PATTERNS.items():
        find = table.require if name in ("tokens", "loss") else table.find
        column = find(getattr(choice, name), f"--{name}", patterns)
        if column:
            used[name] = column
    if len(set(used.values())) < len(used):
        raise InputError(f"{table.origin}: one column cannot be two of {', '.join(used)}")
    return used


def _tuned_columns(table: Foreign, choice: Choice) -> dict[str, str]:
    """Find the columns of settings, by our name: the usual ones, options, and those named."""
    columns = [(setting_in(column), column) for column in table.cells.columns]
    tuned: dict[str, str] = {}
    for name in SETTING_COLUMNS.values():
        for column in (column for setting, column in columns if setting == name):
            tuned[f"tuned {column}" if name in tuned else name] = column
    options = [column for column in table.cells.columns if column.startswith(OPTION)]
    named = [table.named(name, "--tuned") for name in choice.tuned]
    for column in options + named:
        if column not in tuned.values():
            tuned[f"tuned {column}"] = column
    return tuned


def flops_column(table: Foreign) -> str | None:
    return table.find(None, "--flops", FLOPS)


def _with_the_third(table: Foreign, choice: Choice) -> tuple[Foreign, Choice]:
    """Add a column of size or of tokens by C = 6 N D, given compute and the other one."""
    tokens = table.find(choice.tokens, "--tokens", PATTERNS["tokens"])
    params = table.find(choice.params, "--params", PATTERNS["params"])
    known = tokens or params
    if not known or (tokens and params) or table.like(["horizon"]):
        return table, choice
    flops = flops_column(table)
    compute = flops or table.find(None, "", [GIGAFLOPS])
    if not compute:
        return table, choice
    third = table.positive(compute) * (1 if flops else 1e9) / 6 / table.positive(known)
    rising = third.sort_values()
    third = rising.groupby((rising > ONE_SIZE * rising.shift()).cumsum()).transform("median")
    name = f"{compute} / (6 x {known})"
    derived = replace(table, cells=table.cells.assign(**{name: third.map("{:.0f}".format)}))
    return derived, replace(choice, tokens=tokens or name, params=params or name)


def recorded_runs(table: Foreign, choice: Choice, by_size: bool = True) -> Recorded:
    """Find a table's columns, and read its rows as runs. With `by_size`, models are no groups."""
    if not choice.loss and _is_scored(table):
        choice = replace(choice, loss="score")
    if choice.flops:
        choice = replace(choice, tokens=table.named(choice.flops, "--flops"))
    else:
        table, choice = _with_the_third(table, choice)
    used = _main_columns(table, choice)
    groups = _groups(table, choice, used.get("params") if by_size else None)
    runs = pd.DataFrame({"group": GROUP_OF_ALL, "params": 1.0, "seed": 0}, table.cells.index)
    for column in groups:
        table.refuse_two_spellings(column)
    if groups:
        runs["group"] = table.cells[groups].agg(", ".join, axis=1)
    for name, read in (
        ("tokens", table.positive),
        ("params", table.positive),
        ("seed", table.labels),
    ):
        if name in used:
            runs[name] = read(used[name])
    # Batches of different sizes round one horizon to different numbers of tokens.
    horizon = None if choice.flops else table.find(None, "", ["horizon"])
    runs["horizon"] = table.positive(horizon) if horizon else runs["tokens"]
    runs["loss"] = _losses(table, used["loss"])
    taken = {*groups, *used.values()}
    settings = _tuned_columns(table, choice)
    tuned = {name: column for name, column in settings.items() if column not in taken}
    for name, column in tuned.items():
        _refuse_gaps(table, column, runs["group"])
        runs[name] = table.labels(column)
    for column in table.like(["winner_seed"]):
        runs["winner_seed"] = table.cells[column].str.casefold() == "true"
    return Recorded(table, runs, list(tuned), used | tuned, groups)
