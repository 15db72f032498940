"""The options with which commands read anyone's table."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trunkline.base.errors import InputError

if TYPE_CHECKING:
    from trunkline.importing.foreign import Foreign


def column(text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=text, show_default=False)


def _amount(text: str) -> float:
    from trunkline.base.numerals import parse_number

    value = parse_number(text) or 0
    if not 1 <= value < math.inf:
        raise typer.BadParameter(f'expected an amount such as 4e10 or 40B, not "{text}"')
    return value


def amount(text: str) -> Any:
    return typer.Option(parser=_amount, metavar="AMOUNT", help=text, show_default=False)


def _margin(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise InputError(f"--margin: expected a number above zero, not {value:g}")
    return value


Margin = Annotated[
    float | None,
    typer.Option(
        callback=_margin, help="The least gap that matters. Lines that are closer are equivalent."
    ),
]
TableFile = Annotated[
    Path, typer.Argument(help="CSV, TSV, JSON, parquet or xlsx, with a row for each run.")
]
Tokens = Annotated[str | None, column("Tokens trained on.")]
Loss = Annotated[str | None, column("The final loss.")]
Params = Annotated[str | None, column("The model's parameters.")]
Seed = Annotated[str | None, column("What tells repeats of a run apart.")]
Group = Annotated[list[str] | None, column("What is compared: each value is treated alone.")]
Tuned = Annotated[list[str] | None, column("A setting to take the best of, beside the usual ones.")]
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=VALUE", help="Only these rows. Also !=, <, <=, > and >=."),
]


Ignore = Annotated[list[str] | None, column("A column to leave out. A * stands for any text.")]


def chosen_rows(path: Path, conditions: list[str] | None, ignore: list[str] | None) -> "Foreign":
    """Read a table: the rows that meet `--where`, without the columns of `--ignore`."""
    from trunkline.importing.foreign import read_foreign

    table = read_foreign(path)
    for condition in conditions or ():
        table = table.where(condition)
    return table.without(ignore or [])
