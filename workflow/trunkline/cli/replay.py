"""`trunkline replay`: what a pruning policy would have cost and chosen, on a table of runs.

`analysis/replay.py` runs the policy. This file prints each horizon's pick with its regret, and the
policy's tokens beside those that the table's runs took.
"""

import math
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from trunkline.base.errors import InputError
from trunkline.base.numerals import parse_number
from trunkline.cli import columns
from trunkline.cli.options import AsJson, print_json

if TYPE_CHECKING:
    from trunkline.analysis.replay import ReplayReport


def replay(
    table: columns.TableFile,
    prune: Annotated[
        Literal["none", "lr_ceiling", "race", "model"], typer.Option(help="The policy.")
    ],
    budget: Annotated[
        str | None, typer.Option(metavar="TOKENS", help="What `model` may spend, such as 57B.")
    ] = None,
    search_seed: Annotated[int, typer.Option(help="The seed of the draws of `model`.")] = 0,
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
    ignore: columns.Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Show what a pruning policy would have cost and chosen, on recorded runs."""
    from trunkline.analysis.replay import replays, report
    from trunkline.importing.recorded import Choice, recorded_runs

    choice = Choice(tokens, loss, None, seed, group or (), tuned or ())
    recorded = recorded_runs(columns.chosen_rows(table, where, ignore), choice, by_size=False)
    most = None if budget is None else _tokens(budget)
    played = replays(recorded, prune, first_seed, decay_percent, most, search_seed)
    found = report(recorded, played)
    if as_json:
        print_json({**found, "columns": recorded.used | {"group": recorded.groups}})
    else:
        print(recorded.reading())
        _print_report(prune, found, "in score" if recorded.used["loss"] == "score" else "nats")


def _tokens(text: str) -> float:
    tokens = parse_number(text)
    if tokens is None or not 0 < tokens < math.inf:
        raise InputError(f'--budget: expected a number of tokens, not "{text}"')
    return tokens


def _print_report(policy: str, found: "ReplayReport", unit: str) -> None:
    for written, taken in found["merged_rates"]:
        print(f"The rate {written:g} is taken for {taken:g}, with fewer digits.")
    for outcome in found["horizons"]:
        pick = "no winner"
        if outcome["winner"]:
            settings = " ".join(f"{name}={value}" for name, value in outcome["winner"].items())
            pick = f"picks {settings}, regret {outcome['regret']:.4f}"
        print(f"{outcome['group']}, horizon {outcome['horizon']:g}: {outcome['runs']} runs, {pick}")
    print(
        f"\n{policy} trains {found['runs']:,} runs and {found['tokens']:,} tokens in "
        f"{found['rounds']} round(s)."
    )
    if found["unrecorded"]:
        print(f"The table lacks {found['unrecorded']:,} of them, which are charged and dropped.")
    if found["unpicked"]:
        print(f"It leaves {found['unpicked']} horizon(s) without a pick, so it has saved nothing.")
        return
    ratio = found["tokens_recorded"] / found["tokens"]
    print(f"The table took {found['tokens_recorded']:,}, or {ratio:.2f} times that.")
    print(
        f"The largest regret is {found['max_regret']:.4f} {unit}, and the mean "
        f"{found['mean_regret']:.4f}."
    )
