"""`trunkline forecast`: a larger run's loss, settings and gaps, from anyone's table of runs.

Each group of the table is a ladder. `sweep/ladder.py` makes its forecast, as it does in a study.
"""

import textwrap
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from trunkline.base.errors import InputError
from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json, print_safely
from trunkline.spec.base import unknown_name


def forecast(
    table: columns.TableFile,
    tokens: Annotated[float, columns.amount("The tokens of the run to forecast.")],
    params: Annotated[
        float | None, columns.amount("Its parameters, if the table has several sizes.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="NAME", help="Also forecast each group's gap to this one.")
    ] = None,
    margin: columns.Margin = None,
    loss: columns.Loss = None,
    tokens_column: columns.Tokens = None,
    params_column: columns.Params = None,
    seed: columns.Seed = None,
    group: columns.Group = None,
    tuned: columns.Tuned = None,
    where: columns.Where = None,
    ignore: columns.Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Predict the loss and the best settings of a larger run, with an interval from back-tests."""
    from trunkline.analysis.table_fits import table_ladders
    from trunkline.importing.recorded import Choice, recorded_runs
    from trunkline.report.forecasts import ABOUT_BACK_TESTS
    from trunkline.sweep.ladder import forecast_of

    choice = Choice(tokens_column, loss, params_column, seed, group or (), tuned or ())
    try:
        recorded = recorded_runs(columns.chosen_rows(table, where, ignore), choice)
        ladders = dict(table_ladders(recorded))
    except InputError as error:
        # Here those two flags give the run to forecast.
        words = str(error).replace("--params", "--params-column")
        raise InputError(words.replace("--tokens", "--tokens-column")) from None
    sizes, has_sizes = recorded.runs["params"].unique(), "params" in recorded.used
    if params and not has_sizes:
        raise InputError(f"{table}: --params needs sizes. Name them with --params-column.")
    if not params and len(sizes) > 1:
        raise InputError(f"{table}: it has several sizes, so give --params too")
    if baseline is not None and baseline not in ladders:
        raise InputError(f"{table}: --baseline: {unknown_name('group', baseline, ladders)}")
    if baseline is not None and not recorded.shares_its_measure:
        raise InputError(f"{table}: its lines read different data or tokens, so they have no gap")
    names, rows = [name.removeprefix("tuned ") for name in recorded.tuned], []
    for name, ladder in ladders.items():
        if not ladder:
            raise InputError(f'{table}: no run of "{name}" has a loss. Leave it out with --where.')
        rival = ladders[baseline] if baseline not in (None, name) else None
        found = forecast_of(ladder, names, params or float(sizes[0]), tokens, rival, margin)
        found["settings"] = {key: value for key, value in found["settings"].items() if value != ""}
        for place in () if has_sizes else (found, found["rung_to_add"] or {}, *found["back_tests"]):
            place["params"] = float("nan")
        rows.append({"group": name} | found)
    if as_json:
        print_json({"forecasts": rows, "columns": recorded.used | {"group": recorded.groups}})
        return
    print_safely(recorded.reading())
    for row in rows:
        head, *rest = _sentences(row | {"margin": margin}, baseline or "", has_sizes)
        print_safely("\n".join(["", head, textwrap.indent("\n".join(rest), "  ")]))
    if any(row["back_tests"] for row in rows):
        print("", textwrap.fill(ABOUT_BACK_TESTS, 100), sep="\n")


def _sentences(row: dict[str, Any], baseline: str, has_sizes: bool) -> Iterator[str]:
    from trunkline.report import forecasts
    from trunkline.report.prose import aligned

    def run(place: dict[str, float]) -> str:
        size = f"{place['params']:.3g} parameters and " if has_sizes else ""
        return f"{size}{place['tokens']:.3g} tokens"

    if row["loss"] is None:
        yield f"{row['group']}: the runs vary too little in size or tokens to forecast {run(row)}."
    else:
        yield f"{row['group']}: at {run(row)}, the loss should be {forecasts.loss_words(row)}."
    yield forecasts.reach_words(row)
    if row["loss"] is not None and row["loss_low"] is None:
        yield "It has no interval, since the ladder has too few rungs for a back-test."
    if row["settings"]:
        yield f"The best settings should be {forecasts.settings_words(row['settings'])}."
    if row.get("gap") is not None:
        yield forecasts.gap_words(row, baseline, row["group"], len(row["gap_back_tests"]))
    elif "gap" in row:
        yield f"It has no size and budget in common with {baseline}, and so no gap."
    if row["rung_to_add"]:
        yield f"To decide more, add a rung at about {run(row['rung_to_add'])}."
    if row["back_tests"]:
        first = 0 if has_sizes else 1
        cells = (each[first:] for each in forecasts.back_test_cells(row["back_tests"]))
        yield "Back-tests:"
        yield textwrap.indent(aligned(forecasts.BACK_TEST_HEADER[first:], cells), "  ")
