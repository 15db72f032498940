"""What `trunkline plan` says of a budget."""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

from trunkline.spec.options import Budget
from trunkline.studies.horizon.lines import ENTRIES


class LeftOut(TypedDict):
    """How many runs a line lost, and what none of its chosen runs has."""

    method: str
    model: NotRequired[str]
    optimizer: NotRequired[str]
    mix: NotRequired[str]
    tokenizer: NotRequired[str]
    architecture: NotRequired[str]
    runs: int
    configurations: int
    seeds: list[int]
    horizons: list[float]


class More(TypedDict):
    """What a larger budget would buy."""

    amount: float
    runs: int
    longest_horizon: float


class Outcome(TypedDict):
    # What the chosen runs have yet to cost.
    planned: float
    chosen_runs: int
    left_out: list[LeftOut]
    more: More | None


class BudgetReport(Outcome):
    unit: str
    amount: float
    spent: float
    spent_kept: float
    spent_failed: float
    spent_superseded: float
    remaining: float


def _left_out_sentence(line: LeftOut) -> str:
    names = (str(name) for part, name in line.items() if part in ENTRIES)
    sentence = f"Left out of {', '.join(names)}: {line['runs']:,} runs"
    wholly = []
    if line["configurations"]:
        wholly.append(f"{line['configurations']:,} configuration(s)")
    for key, values in (("seeds", line["seeds"]), ("horizons", line["horizons"])):
        if values:
            wholly.append(f"{key} {', '.join(f'{value:g}' for value in values)}")
    if wholly:
        sentence += f", with every run of {' and '.join(wholly)}"
    return sentence


def budget_sentences(budget: Budget, report: BudgetReport) -> Iterator[str]:
    words = budget.words
    yield f"The budget is {words(report['amount'])}."
    spent = f"Spent: {words(report['spent'])}"
    if report["spent"]:
        spent += (
            f", with {words(report['spent_failed'])} on failed attempts and "
            f"{words(report['spent_superseded'])} on superseded runs"
        )
    yield spent
    remaining, planned = report["remaining"], report["planned"]
    yield f"Remaining: {words(remaining)}. The chosen runs need {words(planned)}"
    if planned > remaining:
        yield "That is too much. Raise the budget, or choose again with --replan."
    for line in report["left_out"]:
        if line["runs"]:
            yield _left_out_sentence(line)
    more = report["more"]
    if more:
        yield (
            f"Another {words(more['amount'])} would open about {more['runs']:,} more runs, up to "
            f"horizon {more['longest_horizon']:g}."
        )
