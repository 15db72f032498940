"""`trunkline plan`."""

from typing import Annotated

import typer

from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json
from trunkline.plan.planner import Plan, make_plan


def plan(
    configfile: ConfigFiles = None,
    config: Overrides = None,
    runs: Annotated[bool, typer.Option("--runs", help="List each run with its identity.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what is cached, and what the rest will cost. Trains nothing."""
    planned = make_plan(*chosen_study(configfile, config))
    listed = planned.sections if runs else {}
    if as_json:
        costs = {name: section.cost() for name, section in planned.sections.items()}
        for name, section in listed.items():
            costs[name]["list"] = [
                {"identity": run.identity, "label": run.job.label, "cached": run.cached}
                for run in section.runs
            ]
        print_json(costs)
        return
    for name, section in listed.items():
        for run in section.runs:
            state = "cached" if run.cached else "to run"
            print(f"{run.identity[:12]}  {state}  {name}  {run.job.label}")
    _print_costs(planned)


def _print_costs(planned: Plan) -> None:
    import rich
    from rich.table import Column, Table

    titles = ("runs", "cached", "tokens to train", "all, from scratch")
    table = Table("section", *(Column(title, justify="right") for title in titles), box=None)
    for name, section in planned.sections.items():
        table.add_row(name, *(f"{value:,}" for value in section.cost().values()))
    print(f"study: {planned.origin}\nstore: {planned.store.root}")
    rich.print(table)
    if "variants" in planned.sections:
        print("Variants count every row at max_length, so their tokens are an upper bound.")
