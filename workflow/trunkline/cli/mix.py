"""`trunkline mix`: the best mix of corpora, from anyone's table of runs on different mixes.

Each column of losses gets a law over the shares (`sweep/mixing_law.py`), and the best mix is the
one with the lowest mean of those. The laws can also rank the mixes of another table.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trunkline.base.errors import InputError, warn
from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json, print_safely, writing_figure

if TYPE_CHECKING:
    from trunkline.importing.foreign import Foreign
    from trunkline.sweep.ladder import Array

# Rounded shares add up to one total within this ratio.
ROUNDING = 1.05


def _patterns(text: str) -> Any:
    return typer.Option(metavar="COLUMNS", help=f"{text} A * stands for any text. Can be repeated.")


def _shares(table: "Foreign", names: list[str]) -> "Array":
    """Read each row's weights as shares that add up to one."""
    import pandas as pd

    from trunkline.importing.foreign import first_row

    weights = pd.DataFrame({name: table.numbers(table.named(name, "--weights")) for name in names})
    for name, cells in weights.items():
        row = first_row(~((cells >= 0) & (cells < math.inf)))
        if row is not None:
            raise InputError(f'{table.place(row)}: "{name}" must be a weight of zero or more')
    totals = weights.sum(axis=1)
    row = first_row(totals == 0)
    if row is not None:
        raise InputError(f"{table.place(row)}: no corpus has a weight above zero")
    if totals.max() > ROUNDING * totals.min():
        warn(
            f"{table.origin}: a row's weights add up to anything from {totals.min():g} to "
            f"{totals.max():g}. They are read as ratios, so see that --weights has every corpus."
        )
    return weights.div(totals, axis=0).to_numpy(float)


def _refuse_mixed_scales(table: "Foreign", used: list[str]) -> None:
    """Refuse runs of several sizes or budgets, whose losses differ for more than their mixes."""
    from trunkline.importing.column_names import PATTERNS

    scales = [table.find(None, "", PATTERNS[name]) for name in ("params", "tokens")]
    for column in (*scales, *table.like(["size", "model", "horizon"])):
        values = [*table.cells[column].unique()] if column and column not in used else []
        if 1 < len(values) <= len(table.cells) / 2:
            raise InputError(
                f'{table.origin}: its runs differ in "{column}", and not only in their mix. Take '
                f"one value, as with --where '{column}={values[0]}'."
            )


def mix(
    table: columns.TableFile,
    weights: Annotated[list[str], _patterns("Each corpus's weight.")],
    loss: Annotated[list[str], _patterns("The losses whose mean should be lowest.")],
    predict: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Predict that mean for these mixes too.")
    ] = None,
    where: columns.Where = None,
    ignore: columns.Ignore = None,
    figure: Annotated[
        Path | None,
        typer.Option("--figure", "-o", help="Draw what each corpus does."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fit losses over the shares of a mix, and find the mix with the lowest mean loss."""
    import numpy as np

    from trunkline.analysis.mixes import effects_table, held_out_correlation
    from trunkline.importing.foreign import read_foreign
    from trunkline.report.prose import aligned
    from trunkline.studies.horizon.spec import SPARE_RUNS
    from trunkline.sweep.mixing_law import best_shares, fit_law, mean_loss

    rows = columns.chosen_rows(table, where, ignore)
    corpora, scored = rows.matching(weights, "--weights"), rows.matching(loss, "--loss")
    for column in set(corpora) & set(scored):
        raise InputError(f'{table}: "{column}" is among both --weights and --loss')
    if len(corpora) < 2:
        raise InputError(f"{table}: --weights: a mix needs two columns or more")
    _refuse_mixed_scales(rows, [*corpora, *scored])
    shares = _shares(rows, corpora)
    losses = np.column_stack([rows.numbers(column) for column in scored])
    is_whole = np.isfinite(losses).all(1)
    if not is_whole.all():
        warn(f"{table}: {(~is_whole).sum()} of {len(losses)} rows lack a loss, and are left out")
    shares, losses = shares[is_whole], losses[is_whole]
    mixes = len(np.unique(shares, axis=0))
    if mixes < len(corpora) + SPARE_RUNS:
        raise InputError(
            f"{table}: {len(corpora)} corpora need {len(corpora) + SPARE_RUNS} different mixes "
            f"with a loss, and it has {mixes}"
        )
    laws = [fit_law(shares, column) for column in losses.T]
    # The runs say nothing of more of a corpus than any of them had.
    best, effects = best_shares(laws, shares.max(0)), effects_table(laws, scored, corpora)
    equal = np.full(len(corpora), 1 / len(corpora))
    found: dict[str, Any] = {
        "weights": dict(zip(corpora, best.round(6).tolist(), strict=True)),
        "loss": float(mean_loss(laws, best)),
        "loss_of_equal_shares": float(mean_loss(laws, equal)),
        "runs": len(shares),
        "held_out_correlation": held_out_correlation(shares, losses),
        "effects": effects.to_dict("records"),
    }
    if predict:
        other = read_foreign(predict)
        for column in set(other.matching(weights, "--weights")) - set(corpora):
            raise InputError(f'{predict}: it has "{column}", of which {table} says nothing')
        found["predictions"] = mean_loss(laws, _shares(other, corpora)).tolist()
    if figure:
        from trunkline.studies.horizon.figures_mixes import draw_effects

        with writing_figure("--figure", figure):
            draw_effects(effects, figure)
    if as_json:
        print_json(found)
        return
    shown = sorted(found["weights"].items(), key=lambda item: -item[1])
    print_safely(
        f"Fitted {', '.join(scored)} on {len(shares):,} runs. The best mix is:\n\n"
        + aligned(("corpus", "share"), ((name, f"{share:.3f}") for name, share in shown))
        + f"\n\nIts mean loss should be {found['loss']:.4f}, against "
        f"{found['loss_of_equal_shares']:.4f} for equal shares.\nRuns that were left out of the "
        f"fit are ranked with a correlation of {found['held_out_correlation']:.2f}.\n"
        "Train this mix beside equal shares before you trust it."
    )
    if predict:
        cells = zip(other.cells.index, map("{:.4f}".format, found["predictions"]), strict=True)
        print_safely(f"\nIn {predict}:\n\n{aligned((other.unit, 'predicted'), cells)}")
