"""`trunkline fit`."""

import itertools
import math
import textwrap
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from trunkline.base.errors import InputError, warn
from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json, writing_figure


def _amount(text: str) -> float:
    from trunkline.base.numerals import parse_number

    value = parse_number(text) or 0
    if not 1 <= value < math.inf:
        raise typer.BadParameter(f'expected an amount such as 4e10 or 40B, not "{text}"')
    return value


def _amount_option(text: str) -> Any:
    return typer.Option(parser=_amount, metavar="AMOUNT", help=text, show_default=False)


def fit(
    table: columns.TableFile,
    tokens: columns.Tokens = None,
    loss: columns.Loss = None,
    params: columns.Params = None,
    seed: columns.Seed = None,
    group: columns.Group = None,
    tuned: columns.Tuned = None,
    where: columns.Where = None,
    shared_exponent: Annotated[
        bool, typer.Option("--shared-exponent", help="Over sizes: make beta equal alpha.")
    ] = False,
    objective: Annotated[
        Literal["huber", "squares"], typer.Option(help="Over sizes: on log loss, or on the loss.")
    ] = "huber",
    at_tokens: Annotated[float | None, _amount_option("Predict the loss at this budget.")] = None,
    at_params: Annotated[float | None, _amount_option("Over sizes: and at this size.")] = None,
    at_flops: Annotated[float | None, _amount_option("Over sizes: split this compute.")] = None,
    figure: Annotated[
        Path | None, typer.Option("--figure", "-o", help="Draw it, as PDF and as PNG.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit loss against tokens, and against model size where the table has several."""
    from trunkline.studies.horizon.analysis.sizes import Sizes
    from trunkline.studies.horizon.analysis.table_fits import fit_row, matches, table_fits
    from trunkline.tables.recorded import Choice, recorded_runs

    choice = Choice(tokens, loss, params, seed, group or (), tuned or ())
    recorded = recorded_runs(columns.chosen_rows(table, where), choice)
    group_fits = list(table_fits(recorded, shared_exponent, objective))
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
        _draw(lines, over_sizes, at_tokens, figure)
    matched = list(matches([line for line in lines if not isinstance(line, Sizes)]))
    if not recorded.shares_its_measure:
        warn(f"{table}: its lines read different data or tokens, so their losses are not compared")
        matched = []
    if as_json:
        read = recorded.used | {"group": recorded.groups}
        print_json({"fits": fits, "matches": matched, "columns": read})
    else:
        _print_fits(fits, recorded.used, recorded.tuned)
        _print_matches(matched)


def _draw(lines: list[Any], over_sizes: list[Any], budget: float | None, path: Path) -> None:
    from trunkline.studies.horizon.figures import draw_fits
    from trunkline.studies.horizon.figures_sizes import draw_sizes

    with writing_figure("--figure", path):
        if over_sizes:
            draw_sizes(over_sizes, path)
        else:
            draw_fits(lines, budget, path)


def _print_matches(matched: list[dict[str, Any]]) -> None:
    known = (row for row in matched if not math.isnan(row["tokens_to_match"]))
    for (a, b), rows in itertools.groupby(known, lambda row: (row["a"], row["b"])):
        print(f"\nFor the loss that {a} has at a budget, {b} needs:")
        for row in rows:
            ratio = row["tokens_to_match"] / row["tokens"]
            note = f" ({row['note']})" if row["note"] else ""
            print(f"  at {row['tokens']:.3g} tokens, {ratio:.2f} times as many{note}")


def _print_fits(fits: list[dict[str, Any]], used: dict[str, str], tuned: list[str]) -> None:
    from trunkline.studies.horizon.fit_words import fit_sentences, interval

    read = ", ".join(
        f'{name} from "{column}"' for name, column in used.items() if name not in tuned
    )
    took = f" Took the best of {', '.join(used[name] for name in tuned)}." if tuned else ""
    print(f"Read {read}.{took}")
    for row in fits:
        sentences = list(fit_sentences(row["group"], row))
        at = row.get("prediction")
        if at:
            size = f" and {at['params']:.3g} parameters" if "params" in at else ""
            value = f"{at['loss']:.4f}{interval(at, 'loss', '.4f')}"
            sentences.append(f"At {at['tokens']:.3g} tokens{size} it predicts {value}.")
        print("", sentences[0], textwrap.indent("\n".join(sentences[1:]), "  "), sep="\n")
