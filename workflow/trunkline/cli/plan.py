"""`trunkline plan`: what a study has in the store, and what the rest will cost.

`plan/allocation.py` works out the costs, and `plan/why.py` the reasons for `--why`. This file
prints them as JSON, or as a table of sections and a table of each section's lines. Only after that
does it fail, if a run surely does not fit the card or a stored result is stale.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from trunkline.base.cards import GIB
from trunkline.base.errors import InputError, warn
from trunkline.cli.options import (
    AsJson,
    ConfigFiles,
    Overrides,
    by_stage,
    print_json,
    size,
    study_in_hand,
)
from trunkline.plan.allocation import section_cost
from trunkline.plan.kind import stage_of_part
from trunkline.plan.why import Comparison, reason_words
from trunkline.studies.kinds import kind_of
from trunkline.studies.planner import Plan, make_plan

Cost = dict[str, Any]


def plan(
    configfile: ConfigFiles = None,
    config: Overrides = None,
    runs: Annotated[bool, typer.Option("--runs", help="List each run with its identity.")] = False,
    why: Annotated[
        bool, typer.Option("--why", help="Say how each run to train differs from a stored one.")
    ] = False,
    replan: Annotated[
        bool, typer.Option("--replan", help="Choose a budget's runs anew, with what remains.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what is cached, and what the rest will cost. Trains nothing."""
    planned = make_plan(*study_in_hand(configfile, config), replan)
    if replan and not any(section.budget for section in planned.sections.values()):
        raise InputError(f'{planned.origin}: --replan needs a section with a "budget"')
    costs = {name: section_cost(planned.store, part) for name, part in planned.sections.items()}
    stored = Comparison(planned.store, planned.context.known.listings) if why else None
    for name, section in planned.sections.items():
        if section.budget:
            costs[name]["budget"] = section.budget.report(section)
        if runs:
            costs[name]["list"] = [
                {"identity": run.identity, "label": run.job.label, "cached": run.cached}
                for run in section.runs
            ]
        if stored:
            costs[name]["why"] = list(map(stored.reason, section.missing))
    for words in planned.warnings():
        warn(words)
    if as_json:
        print_json(by_stage(costs))
    else:
        _print_costs(planned, costs)
    planned.refuse_misfits()
    planned.refuse_stale()


def _hours(hours: float, is_a_guess: bool) -> str:
    return f"{'~' if is_a_guess else ''}{hours:,.2f}"


def _duration(hours: float, kind: str = "") -> str:
    amount, unit = (hours, "hours") if hours >= 1 else (60 * hours, "minutes")
    amount, unit = (amount, unit) if amount >= 1 else (60 * amount, "seconds")
    return f"{amount:,.{0 if amount >= 10 else 1}f} {kind}{unit}"


def _print_table(first: str, titles: list[str], rows: list[list[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(first, *(Column(title, justify="right") for title in titles), box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    # However narrow the terminal, no number is cut short.
    Console(width=1000).print(table)


def _section_rows(name: str, cost: Cost, unit: str) -> Iterator[list[str]]:
    """Make a section's row. While it is undecided, make one for its bound and one expected."""
    counts = ("runs", "cached", "tokens_to_train", "tokens_from_scratch")
    rows = {f"{name}, at most" if cost["upper_bound"] else name: cost}
    if "expected" in cost:
        rows[f"{name}, expected"] = cost["expected"]
    for label, figures in rows.items():
        hours = _hours(figures[f"{unit}_hours"], cost["hours_are_a_guess"] or figures is not cost)
        yield [label, *(f"{figures[key]:,}" for key in counts), hours, size(figures["disk_bytes"])]


def _line_row(line: Cost, unit: str) -> list[str]:
    hours = _hours(line[f"{unit}_hours"], line["hours_are_a_guess"])
    cells = [f"{line['runs']:,}", f"{line['tokens']:,}", hours]
    if "expected" in line:
        expected = line["expected"]
        guesses = [
            f"{expected['runs']:,.0f}",
            f"{expected['tokens']:,.0f}",
            f"{expected['hours']:,.2f}",
        ]
        cells = [f"~{guess} of {most}" for guess, most in zip(guesses, cells, strict=True)]
    row = [line["name"], f"{line['params']:,}" if line["params"] else "unknown", *cells]
    if unit == "gpu":
        memory = line["gpu_memory_bytes"]
        row += [
            f"~{memory / GIB:,.1f} GiB" if memory else "unknown",
            str(line["micro_batch"] or ""),
        ]
    return row


def _section_sentences(name: str, cost: Cost, unit: str) -> Iterator[str]:
    if not cost["rate_sources"]:
        return
    about = "about " if cost["hours_are_a_guess"] else ""
    yield f"The rate for {name} is {', or '.join(cost['rate_sources'])}."
    yield f"Its longest job, which is one run, takes {about}{_duration(cost['longest_job_hours'])}."
    validating = cost.get("expected", cost)["validation_hours"]
    if validating:
        yield f"Validating is {about}{_duration(validating, f'{unit.upper()}-')} of its time."
    if cost["prepare_cpu_hours"] * 3600 >= 1:
        preparing = _duration(cost["prepare_cpu_hours"], "CPU-")
        yield f"Preparing its data takes {preparing} more, at a guess."


def _print_costs(planned: Plan, costs: dict[str, Cost]) -> None:
    unit = "gpu" if planned.study.device == "cuda" else "cpu"
    hours = f"{unit.upper()}-hours"
    named = [(stage_of_part(part), cost) for part, cost in costs.items()]
    for name, cost in named:
        for run in cost.get("list", ()):
            state = "cached" if run["cached"] else "to run"
            print(f"{run['identity'][:12]}  {state}  {name}  {run['label']}")
        for reason in cost.get("why", ()):
            print(f"{reason['identity'][:12]}  {name}  {reason['label']}\n  {reason_words(reason)}")
    print(f"study: {planned.origin}\nstore: {planned.store.root}")
    titles = ["runs", "cached", "tokens to train", "from scratch", hours, "disk"]
    rows = [row for name, cost in named for row in _section_rows(name, cost, unit)]
    _print_table("section", titles, rows)
    titles = ["parameters", "runs", "tokens to train", hours]
    titles += ["on each card", "micro-batch"] if unit == "gpu" else []
    for (name, cost), section in zip(named, planned.sections.values(), strict=True):
        print()
        _print_table(f"{name}: line", titles, [_line_row(line, unit) for line in cost["lines"]])
        for sentence in _section_sentences(name, cost, unit):
            print(sentence)
        if section.to_score:
            print(f"{len(section.to_score):,} cached run(s) of {name} will be scored, not trained.")
        if section.budget:
            print("", *section.budget.sentences(cost["budget"]), sep="\n")
    print("\nA figure with ~ rests on a guess, or for memory on a count of the tensors.")
    if not planned.decided:
        print(
            'Results will choose the later runs. "At most" is an upper bound whatever they are, '
            'and "expected" comes from playing the search on made-up losses.'
        )
    notes = filter(None, (kind_of(name).cost_note for name in costs))
    for note in dict.fromkeys(notes):
        print(note)
