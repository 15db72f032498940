"""`trunkline plan`."""

from typing import Annotated, Any

import typer

from trunkline.base.errors import InputError
from trunkline.cli.options import AsJson, ConfigFiles, Overrides, chosen_study, print_json, size
from trunkline.plan.cost import section_cost
from trunkline.spec.options import Budget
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
    planned = make_plan(*chosen_study(configfile, config), replan)
    costs = {name: section_cost(planned.store, part) for name, part in planned.sections.items()}
    if (sweep := planned.sections.get("horizon")) and sweep.budgeting:
        cost = costs["horizon"]
        hours = cost["gpu_hours"] + cost["cpu_hours"]
        to_pay = cost["tokens_to_train"] if sweep.budgeting.budget.tokens else hours
        cost["budget"] = sweep.budgeting.report(sweep, to_pay)
    elif replan:
        raise InputError(f'{planned.origin}: --replan needs a "budget" in the "horizon" section')
    for name, section in planned.sections.items() if runs else ():
        costs[name]["list"] = [
            {"identity": run.identity, "label": run.job.label, "cached": run.cached}
            for run in section.runs
        ]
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
    if planned.study.horizon and planned.study.horizon.budget:
        _print_budget(planned.study.horizon.budget, costs["horizon"]["budget"])
    if not planned.decided:
        print("Results will choose the sweep's later runs, so its figures are an upper bound.")
    if {"variants", "finetune"} & set(costs):
        print("Fine-tunes count every row at max_length, so their tokens are an upper bound.")


def _print_budget(budget: Budget, found: dict[str, Any]) -> None:
    words = budget.words
    lost = (
        f"{words(found['spent_failed'])} on failed attempts and {words(found['spent_superseded'])}"
    )
    print(f"\nThe budget is {words(found['amount'])}.")
    print(
        f"Spent: {words(found['spent'])}"
        + f", with {lost} on superseded runs" * bool(found["spent"])
    )
    print(f"Remaining: {words(found['remaining'])}. The chosen runs need {words(found['planned'])}")
    if found["planned"] > found["remaining"]:
        print("That is too much. Raise the budget, or choose again with --replan.")
    for line in (line for line in found["left_out"] if line["runs"]):
        name = ", ".join(line[kind] for kind in ("method", "model", "optimizer") if kind in line)
        parts = [f"{line['configurations']:,} configuration(s)"] * bool(line["configurations"])
        parts += [
            f"{key} {', '.join(f'{v:g}' for v in line[key])}"
            for key in ("seeds", "horizons")
            if line[key]
        ]
        whole = f", with every run of {' and '.join(parts)}" * bool(parts)
        print(f"Left out of {name}: {line['runs']:,} runs{whole}")
    if more := found["more"]:
        print(
            f"Another {words(more['amount'])} would open about {more['runs']:,} more runs, up to "
            f"horizon {more['longest_horizon']:g}."
        )
