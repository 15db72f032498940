"""`trunkline compare`: gaps and token speed-ups over a baseline, for anyone's table of runs.

The table is reshaped into a sweep's table of runs, and then gets the same winners, comparison and
check of fairness as a study.
"""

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
    ignore: columns.Ignore = None,
    margin: columns.Margin = None,
    most: Annotated[
        int | None,
        typer.Option(
            min=2, max=100, help="If you add seeds until a verdict is in: up to how many."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give each line's gap, verdict and token speed-up over a baseline, and say if it is fair."""
    from trunkline.analysis import comparison
    from trunkline.analysis.table_comparison import as_runs
    from trunkline.analysis.winners import winners
    from trunkline.importing.recorded import Choice, recorded_runs
    from trunkline.report.fairness import FAIR
    from trunkline.report.prose import bullets
    from trunkline.studies.horizon.words import PretrainingReport

    choice = Choice(tokens, loss, params, seed, group or (), tuned or ())
    recorded = recorded_runs(columns.chosen_rows(table, where, ignore), choice, by_size=False)
    rule = {name: value for name, value in (("margin", margin), ("most_seeds", most)) if value}
    runs = as_runs(recorded, baseline).assign(**rule)
    best = winners(runs)
    rows = comparison.against_the_baseline(runs, comparison.comparison_table(runs, best))
    pooled = comparison.against_the_baseline(runs, comparison.pooled_table(runs, best))
    tables = {"runs": runs, "best": best, "comparison": rows, "speedup": pooled}
    report = PretrainingReport(lambda name: tables[name.removeprefix("horizon_")])
    faults = [f"{fault.complaint} {fault.remedy}" for fault in report.faults if fault.tilts]
    lacking = list(report.lacking())
    if as_json:
        found = {"comparisons": rows.to_dict("records"), "pooled": pooled.to_dict("records")}
        read = recorded.used | {"group": recorded.groups}
        print_json(found | {"unfair": faults, "lacking": lacking, "columns": read})
        return
    blocks = [*map(report.contest_words, report.contests), *lacking]
    if faults:
        blocks += ["**The comparison was not fair:**", bullets(faults)]
    elif len(report.asked):
        blocks.append(
            FAIR if recorded.tuned else "The table does not show how each side was tuned."
        )
    elif not lacking:
        blocks.append(f"No line differs from {baseline} in just one name.")
    print(recorded.reading(), *blocks, *report.comparison_blocks(), sep="\n\n")
