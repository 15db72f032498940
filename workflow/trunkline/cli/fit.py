"""`trunkline fit`: scaling fits for anyone's table of runs.

The flags and the table's columns choose the fit: over tokens or compute, over model sizes too, or
IsoFLOP (`fit_isoflop.py`). `analysis/table_fits.py` makes it, and this file checks the flags,
prints the fits with their predictions, and draws them.
"""

import itertools
import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from trunkline.base.errors import InputError, warn
from trunkline.cli import columns
from trunkline.cli.fit_isoflop import fit_isoflop
from trunkline.cli.options import AsJson, print_json, writing_figure

if TYPE_CHECKING:
    from trunkline.analysis.power_law import Hold


def _hold(text: str | None) -> "Hold | None":
    from trunkline.analysis.power_law import Hold
    from trunkline.base.numerals import parse_number

    if text is None:
        return None
    name, _, number = (part.strip() for part in text.partition("="))
    value = parse_number(number)
    if name == "E" and value is not None and 0 <= value < math.inf:
        return Hold("E", value)
    if name == "alpha" and value is not None and 0 < value < math.inf:
        return Hold("alpha", value)
    raise InputError(f'--hold: expected a value for E or alpha, such as E=1.75, not "{text}"')


def fit(
    table: columns.TableFile,
    tokens: columns.Tokens = None,
    loss: columns.Loss = None,
    params: columns.Params = None,
    seed: columns.Seed = None,
    group: columns.Group = None,
    tuned: columns.Tuned = None,
    where: columns.Where = None,
    ignore: columns.Ignore = None,
    flops: Annotated[
        str | None, columns.column("Compute, as the budget in place of tokens.")
    ] = None,
    isoflop: Annotated[
        bool, typer.Option("--isoflop", help="Fit the best size against compute.")
    ] = False,
    hold: Annotated[
        str | None, typer.Option(metavar="NAME=VALUE", help="Hold E or alpha at a value.")
    ] = None,
    shared_exponent: Annotated[
        bool, typer.Option("--shared-exponent", help="Over sizes: make beta equal alpha.")
    ] = False,
    objective: Annotated[
        Literal["huber", "squares"], typer.Option(help="Over sizes: on log loss, or on the loss.")
    ] = "huber",
    at_tokens: Annotated[float | None, columns.amount("Predict the loss at this budget.")] = None,
    at_params: Annotated[float | None, columns.amount("Over sizes: and at this size.")] = None,
    at_flops: Annotated[float | None, columns.amount("Over sizes: split this compute.")] = None,
    figure: Annotated[
        Path | None, typer.Option("--figure", "-o", help="Draw it, as PDF and as PNG.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit loss against tokens, and against model size where the table has several."""
    from trunkline.analysis.sizes import Sizes
    from trunkline.analysis.table_fits import (
        fit_row,
        matches,
        over_compute,
        table_fits,
    )
    from trunkline.importing.column_names import PATTERNS
    from trunkline.importing.recorded import Choice, flops_column, recorded_runs

    rows = columns.chosen_rows(table, where, ignore)
    if flops and tokens:
        raise InputError(f"{table}: give --tokens or --flops, not both")
    has_tokens = bool(rows.find(tokens, "--tokens", PATTERNS["tokens"]))
    has_sizes = bool(rows.find(params, "--params", PATTERNS["params"]))
    is_over_compute = isoflop if has_sizes else not has_tokens
    if not flops and is_over_compute:
        flops = flops_column(rows)
    recorded = recorded_runs(
        rows, Choice(tokens, loss, params, seed, group or (), tuned or (), flops)
    )
    if isoflop:
        if hold or shared_exponent or at_tokens or at_params:
            raise InputError(
                f"{table}: of the options of other fits, --isoflop takes only --at-flops"
            )
        fit_isoflop(recorded, bool(flops), at_flops, figure, as_json)
        return
    if flops:
        recorded, at_tokens, at_flops = over_compute(recorded), at_flops or at_tokens, None
    group_fits = list(table_fits(recorded, shared_exponent, objective, _hold(hold)))
    lines = [found.line for found in group_fits]
    over_sizes = [line for line in lines if isinstance(line, Sizes)]
    if over_sizes and bool(at_tokens) != bool(at_params):
        raise InputError(f"{table}: it has several sizes, so give both --at-tokens and --at-params")
    flags_over_sizes = {
        "--at-params": at_params,
        "--at-flops": at_flops,
        "--shared-exponent": shared_exponent,
    }
    for flag, given in flags_over_sizes.items():
        if given and not over_sizes:
            raise InputError(
                f"{table}: {flag} needs runs of several sizes, in the column of --params"
            )
    fits = [fit_row(found, at_tokens, at_params, at_flops) for found in group_fits]
    if figure:
        _draw(lines, over_sizes, at_tokens, figure, bool(flops))
    matched = list(matches([line for line in lines if not isinstance(line, Sizes)]))
    if not recorded.shares_its_measure:
        warn(f"{table}: its lines read different data or tokens, so their losses are not compared")
        matched = []
    if as_json:
        read = recorded.used | {"group": recorded.groups}
        print_json({"fits": fits, "matches": matched, "columns": read})
    else:
        print(recorded.reading("FLOPs" if flops else "tokens"))
        _print_fits(fits, "FLOPs" if flops else "tokens")
        _print_matches(matched, "FLOPs" if flops else "tokens")


def _draw(
    lines: list[Any], over_sizes: list[Any], budget: float | None, path: Path, in_flops: bool
) -> None:
    from trunkline.studies.horizon.figures import draw_fits
    from trunkline.studies.horizon.figures_sizes import draw_sizes

    with writing_figure("--figure", path):
        if over_sizes:
            draw_sizes(over_sizes, path)
        else:
            draw_fits(lines, budget, path, in_flops)


def _print_matches(matched: list[dict[str, Any]], unit: str) -> None:
    known = (row for row in matched if not math.isnan(row["tokens_to_match"]))
    for (a, b), rows in itertools.groupby(known, lambda row: (row["a"], row["b"])):
        print(f"\nFor the loss that {a} has at a budget, {b} needs:")
        for row in rows:
            ratio = row["tokens_to_match"] / row["tokens"]
            note = f" ({row['note']})" if row["note"] else ""
            print(f"  at {row['tokens']:.3g} {unit}, {ratio:.2f} times as many{note}")


def _print_fits(fits: list[dict[str, Any]], unit: str) -> None:
    from trunkline.report.fits import fit_sentences, interval

    for row in fits:
        sentences = list(fit_sentences(row["group"], row, symbol="C" if unit == "FLOPs" else "D"))
        at = row.get("prediction")
        if at:
            size = f" and {at['params']:.3g} parameters" if "params" in at else ""
            value = f"{at['loss']:.4f}{interval(at, 'loss', '.4f')}"
            sentences.append(f"At {at['tokens']:.3g} {unit}{size} it predicts {value}.")
            if math.isnan(at["loss_low"]):
                sentences.append("That has no interval: a constant is held, or runs are too few.")
        print("", sentences[0], textwrap.indent("\n".join(sentences[1:]), "  "), sep="\n")
