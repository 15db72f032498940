"""`trunkline replay`."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json

if TYPE_CHECKING:
    from trunkline.studies.horizon.search.replay import ReplayReport


def replay(
    table: columns.TableFile,
    prune: Annotated[Literal["none", "lr_ceiling", "race"], typer.Option(help="The policy.")],
    first_seed: Annotated[
        str | None, typer.Option(metavar="SEED", help="The seed that every configuration gets.")
    ] = None,
    decay_percent: Annotated[
        int, typer.Option(min=0, max=100, help="The share of a run that no longer one reuses.")
    ] = 10,
    tokens: columns.Tokens = None,
    loss: columns.Loss = None,
    seed: columns.Seed = None,
    group: columns.Group = None,
    tuned: columns.Tuned = None,
    where: columns.Where = None,
    as_json: AsJson = False,
) -> None:
    """Show what a pruning policy would have cost and chosen, on recorded runs."""
    from trunkline.studies.horizon.search.replay import replays, report
    from trunkline.tables.recorded import Choice, recorded_runs

    choice = Choice(tokens, loss, None, seed, group or (), tuned or ())
    recorded = recorded_runs(columns.chosen_rows(table, where), choice, by_size=False)
    found = report(recorded, replays(recorded, prune, first_seed, decay_percent))
    if as_json:
        print_json(found)
    else:
        _print_report(prune, found, "in score" if recorded.used["loss"] == "score" else "nats")


def _print_report(policy: str, found: "ReplayReport", unit: str) -> None:
    for stage in found["horizons"]:
        pick = "no winner"
        if stage["winner"]:
            settings = " ".join(f"{name}={value}" for name, value in stage["winner"].items())
            pick = f"picks {settings}, regret {stage['regret']:.4f}"
        print(f"{stage['group']}, horizon {stage['horizon']:g}: {stage['runs']} runs, {pick}")
    ratio = found["tokens_recorded"] / found["tokens"]
    print(
        f"\n{policy} trains {found['runs']:,} runs and {found['tokens']:,} tokens. The table took "
        f"{found['tokens_recorded']:,}, or {ratio:.2f} times that."
    )
    if found["unrecorded"]:
        print(f"The table lacks {found['unrecorded']:,} of them, which are charged and dropped.")
    if not math.isnan(found["max_regret"]):
        print(f"The largest regret is {found['max_regret']:.4f} {unit}.")
