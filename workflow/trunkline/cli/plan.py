"""`trunkline plan`."""

from typing import Annotated, Any

import typer

from trunkline.base.errors import InputError, warn
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, print_json, size, study_in_hand
from trunkline.plan.cost import section_cost
from trunkline.studies.kinds import KINDS
from trunkline.studies.planner import Plan, make_plan


def plan(
    configfile: ConfigFiles = None,
    config: Overrides = None,
    runs: Annotated[bool, typer.Option("--runs", help="List each run with its identity.")] = False,
    replan: Annotated[
        bool, typer.Option("--replan", help="Choose a budget's runs anew, with what remains.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what is cached, and what the rest will cost. Trains nothing."""
    planned = make_plan(*study_in_hand(configfile, config), replan)
    costs = {name: section_cost(planned.store, part) for name, part in planned.sections.items()}
    if replan and not any(section.budget for section in planned.sections.values()):
        raise InputError(f'{planned.origin}: --replan needs a "budget" in the "horizon" section')
    for name, section in planned.sections.items():
        if section.budget:
            costs[name]["budget"] = section.budget.report(section, costs[name])
        if runs:
            costs[name]["list"] = [
                {"identity": run.identity, "label": run.job.label, "cached": run.cached}
                for run in section.runs
            ]
    for words in planned.warnings():
        warn(words)
    if as_json:
        print_json(costs)
    else:
        _print_costs(planned, costs)


def _print_costs(planned: Plan, costs: dict[str, dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    unit = "gpu" if planned.study.device == "cuda" else "cpu"
    titles = ("runs", "cached", "tokens to train", "from scratch", f"{unit.upper()}-hours", "disk")
    table = Table("section", *(Column(title, justify="right") for title in titles), box=None)
    for name, cost in costs.items():
        for run in cost.get("list", ()):
            state = "cached" if run["cached"] else "to run"
            print(f"{run['identity'][:12]}  {state}  {name}  {run['label']}")
        counts = (f"{cost[key]:,}" for key in planned.sections[name].cost())
        table.add_row(name, *counts, f"{cost[f'{unit}_hours']:,.2f}", size(cost["disk_bytes"]))
    print(f"study: {planned.origin}\nstore: {planned.store.root}")
    # However narrow the terminal, no number is cut short.
    Console(width=200).print(table)
    for name, cost in costs.items():
        if cost["rate_sources"]:
            print(f"The rate for {name} is {', or '.join(cost['rate_sources'])}.")
    for name, section in planned.sections.items():
        if section.to_score:
            print(f"{len(section.to_score):,} cached run(s) of {name} will be scored, not trained.")
        if section.budget:
            print("", *section.budget.sentences(costs[name]["budget"]), sep="\n")
    if not planned.decided:
        print("Results will choose the sweep's later runs, so its figures are an upper bound.")
    notes = filter(None, (KINDS[name].cost_note for name in costs))
    for note in dict.fromkeys(notes):
        print(note)
