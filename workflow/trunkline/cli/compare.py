"""`trunkline compare`."""

from typing import Annotated

import typer

from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json


def compare(
    table: columns.TableFile,
    baseline: Annotated[
        str, typer.Option(metavar="NAME", help="The line against which the others are set.")
    ],
    tokens: columns.Tokens = None,
    loss: columns.Loss = None,
    params: columns.Params = None,
    seed: columns.Seed = None,
    group: columns.Group = None,
    tuned: columns.Tuned = None,
    where: columns.Where = None,
    as_json: AsJson = False,
) -> None:
    """Give each line's gap and token speed-up over a baseline, and say if the contest was fair."""
    from trunkline.studies.horizon.analysis import comparison
    from trunkline.studies.horizon.analysis.fairness import unfairness
    from trunkline.studies.horizon.analysis.table_comparison import as_runs
    from trunkline.studies.horizon.analysis.winners import winners
    from trunkline.studies.horizon.words import comparison_blocks, fairness_blocks
    from trunkline.tables.recorded import Choice, recorded_runs

    choice = Choice(tokens, loss, params, seed, group or (), tuned or ())
    recorded = recorded_runs(columns.chosen_rows(table, where), choice, by_size=False)
    runs = as_runs(recorded, baseline)
    best = winners(runs)
    rows = comparison.against_the_baseline(runs, comparison.comparison_table(runs, best))
    pooled = comparison.against_the_baseline(runs, comparison.pooled_table(runs, best))
    faults = unfairness(runs, best, rows)
    if as_json:
        found = {"comparisons": rows.to_dict("records"), "pooled": pooled.to_dict("records")}
        print_json(
            found | {"unfair": faults, "columns": recorded.used | {"group": recorded.groups}}
        )
    elif rows.empty:
        print(f"No line differs from {baseline} in just one name.")
    else:
        print(recorded.reading(), end="\n\n")
        print(*fairness_blocks(runs, faults), *comparison_blocks(runs, rows, pooled), sep="\n\n")
