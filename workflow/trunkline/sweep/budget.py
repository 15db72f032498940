"""A sweep's budget: what it has spent, what it chooses, and what `trunkline plan` says of that.

Jobs charge what they train to a ledger in the store. From what remains, the budget chooses once,
and saves its choice in `FILE` under a fingerprint of the sweep, so that a second start trains
nothing more. `ChosenRuns` picks the runs themselves, with `pricing.py` and `knapsack.py`. Under
`prune: model`, `SharedTokens` only gives each line's search its tokens.
"""

import abc
import functools
import json
import math
import operator
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.cost import Source, estimate, totals
from trunkline.plan.section import Section
from trunkline.spec.jobs import Allowance
from trunkline.spec.options import Budget
from trunkline.store.entries import write_json
from trunkline.store.ledger import entries
from trunkline.sweep.knapsack import Program, program_for
from trunkline.sweep.lines import ENTRIES, Candidate, Line
from trunkline.sweep.pricing import Pricing, question_of
from trunkline.sweep.search import Search
from trunkline.sweep.spending import allowances, increments, least_tokens
from trunkline.sweep.sweep import Sweep


class LeftOut(TypedDict):
    """How many runs a line lost, and what none of its chosen runs has."""

    method: NotRequired[str]
    line: NotRequired[str]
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
    names = (str(name) for part, name in line.items() if part in ENTRIES and name)
    sentence = f"Left out of {', '.join(names) or 'the grid'}: {line['runs']:,} runs"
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
    """Say what a budget has spent, what remains, and what it has left out."""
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


FILE = Path("trunkline.budget.json")
# Hours are estimates, and pilots take some, so only this share of them is planned.
PLANNED_HOURS = 0.9


class Allocation(TypedDict):
    """What `FILE` holds for one study."""

    ledger: str
    # By fingerprint, a text for each line that has "1" for a chosen candidate and "0" for another.
    # Under `prune: model` those are the runs bought before, and a space and its tokens follow.
    choices: dict[str, list[str]]


def _read_allocations() -> dict[str, Allocation]:
    try:
        saved = dict(json.loads(FILE.read_text(encoding="utf-8-sig")))
        if all(map(_is_allocation, saved.values())):
            return saved
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise InputError(f"{FILE} is damaged. Restore it, or delete it to start the budget anew.")


def _is_allocation(entry: Any) -> bool:
    return entry["ledger"].isalnum() and isinstance(entry["choices"], dict)


def allocation_of(context: Context) -> Allocation:
    """Read what is saved for a study that has been planned."""
    return _read_allocations()[context.study_file]


class Budgeting(abc.ABC):
    """A budget's account, and the choice that it has saved for a sweep."""

    def __init__(self, sweep: Sweep, budget: Budget, fingerprint: str) -> None:
        self.sweep, context = sweep, sweep.context
        self.budget, self.store = budget, context.store
        self.place = f"{sweep.trainable.place}.budget"
        self.share = 1.0 if budget.tokens else PLANNED_HOURS
        saved = _read_allocations()
        study = context.study_file
        allocation = saved.setdefault(study, Allocation(ledger=uuid.uuid4().hex, choices={}))
        self.allowance = Allowance(
            ledger=allocation["ledger"] + sweep.trainable.ledger_suffix, budget=budget
        )
        choices = allocation["choices"]
        if context.replan or fingerprint not in choices:
            choices[fingerprint] = self._choose()
            # Another study may have saved its own while this one chose.
            write_json(FILE, _read_allocations() | {study: allocation})
        self.saved = choices[fingerprint]

    @abc.abstractmethod
    def _choose(self) -> list[str]:
        """The best choice that what remains can pay for, in the form that is saved."""

    @abc.abstractmethod
    def opening(self, number: int) -> Search:
        """The search of the sweep's line with this number, as the choice limits it."""

    @abc.abstractmethod
    def _outcome(self, section: Section, needed: float) -> Outcome:
        """What the choice comes to, given what the section's runs may yet cost."""

    @property
    def spent(self) -> float:
        return sum(entry[self.budget.unit] for entry in entries(self.store, self.allowance.ledger))

    @property
    def remaining(self) -> float:
        return max(0, self.budget.amount - self.spent)

    def _too_small(self, needed: float) -> InputError:
        words, least_result = self.budget.words, self.sweep.trainable.LEAST
        least = self.spent + needed / self.share
        # Rounded up, so that the figure as it is printed is enough.
        least = math.ceil(least) if self.budget.tokens else least * 1.001
        spent = f", of which {words(self.spent)} are spent" if self.spent else ""
        return InputError(
            f"{self.place}: {words(self.budget.amount)} cannot give each line {least_result}. "
            f"The least that would do is {words(least)}{spent}.{self._rests_on()}"
        )

    def _rate_sources(self) -> Iterator[Source]:
        for line in self.sweep.lines:
            run = self.sweep.stand_in(line, Candidate(line.configs[0], 0, line.horizons[0]))
            yield estimate(self.store, run, Section([], self.sweep.trainable.data, [])).source

    def _rests_on(self) -> str:
        guesses = sorted(rate.words for rate in self._rate_sources() if rate.is_a_guess)
        if self.budget.tokens or not guesses:
            return ""
        return (
            f' That is {guesses[0]}. Correct it with "hardware" and "mfu", or measure it by '
            "training a short horizon first."
        )

    def check(self, section: Section) -> None:
        # Hours are known only as they pass, so only tokens can be asked for in advance.
        asked = sum(run.tokens_to_train for run in section.missing) if self.budget.tokens else 0
        if section.missing and (asked > self.remaining or not self.remaining):
            raise self.allowance.used_up(self.place, self.spent)

    def check_spent(self) -> None:
        spent = self.spent
        if spent > self.budget.amount:
            raise self.allowance.used_up(self.place, spent)

    def _spent_by_fate(self, section: Section) -> dict[str, float]:
        planned = {run.identity for run in section.runs}
        spent = {"kept": 0.0, "failed": 0.0, "superseded": 0.0}
        for entry in entries(self.store, self.allowance.ledger):
            if entry["failed"]:
                fate = "failed"
            elif entry["pilot"] or entry["identity"] in planned:
                fate = "kept"
            else:
                fate = "superseded"
            spent[fate] += entry[self.budget.unit]
        return spent

    def report(self, section: Section) -> BudgetReport:
        cost = totals(self.store, replace(section, pending=section.reserved))
        spent = self._spent_by_fate(section)
        hours = cost["gpu_hours"] + cost["cpu_hours"]
        return BudgetReport(
            unit=self.budget.unit,
            amount=self.budget.amount,
            spent=sum(spent.values()),
            spent_kept=spent["kept"],
            spent_failed=spent["failed"],
            spent_superseded=spent["superseded"],
            remaining=self.remaining,
            **self._outcome(section, cost["tokens_to_train"] if self.budget.tokens else hours),
        )

    def sentences(self, report: BudgetReport) -> Iterator[str]:
        return budget_sentences(self.budget, report)


# The report says what this share of the budget more would buy, to within this share of the best.
MORE, ROUGH_GAP = 0.5, 0.02


def _as_bits(grid: Sequence[Candidate], chosen: Collection[Candidate]) -> str:
    return "".join("1" if candidate in chosen else "0" for candidate in grid)


def _from_bits(grid: Sequence[Candidate], bits: str) -> list[Candidate]:
    return [candidate for candidate, bit in zip(grid, bits, strict=True) if bit == "1"]


def _left_out(names: dict[str, str], grid: list[Candidate], chosen: list[Candidate]) -> LeftOut:
    lost = {
        "runs": len(grid) - len(chosen),
        "configurations": len({run.config for run in grid} - {run.config for run in chosen}),
        "seeds": sorted({run.seed for run in grid} - {run.seed for run in chosen}),
        "horizons": sorted({run.horizon for run in grid} - {run.horizon for run in chosen}),
    }
    return cast(LeftOut, names | lost)


class ChosenRuns(Budgeting):
    """A budget that chooses in advance. `choice` has each line's chosen candidates."""

    def __init__(self, sweep: Sweep, budget: Budget) -> None:
        self.question = question_of(sweep, budget)
        super().__init__(sweep, budget, self.question.fingerprint)
        self.choice = list(map(_from_bits, self.question.grids, self.saved))

    @functools.cached_property
    def _program(self) -> Program:
        return program_for(self.question.price())

    def _choose(self) -> list[str]:
        offers = self._program.best(self.remaining * self.share)
        if offers is None:
            raise self._too_small(self._program.least_cost())
        return [
            _as_bits(grid, {run for o in offers if o.line == line for run in o.candidates})
            for line, grid in enumerate(self.question.grids)
        ]

    def opening(self, number: int) -> Search:
        return self.sweep.opening(self.sweep.lines[number], self.choice[number])

    def _more(self, chosen: int) -> More | None:
        """Say what a larger budget would buy, unless this one has bought everything."""
        if chosen == sum(map(len, self.question.grids)):
            return None
        extra = MORE * self.budget.amount
        offers = self._program.best((self.remaining + extra) * self.share, ROUGH_GAP) or []
        runs = [candidate for offer in offers for candidate in offer.candidates]
        longest = max((run.horizon for run in runs), default=0)
        return More(amount=extra, runs=max(0, len(runs) - chosen), longest_horizon=longest)

    def _outcome(self, section: Section, needed: float) -> Outcome:
        chosen = sum(map(len, self.choice))
        left_out = list(map(_left_out, self.question.names, self.question.grids, self.choice))
        return Outcome(
            planned=needed, chosen_runs=chosen, left_out=left_out, more=self._more(chosen)
        )


class SharedTokens(Budgeting):
    """A budget that gives each line's search an equal effort, and leaves the runs to it.

    A search that is planned again begins with the runs that this budget has paid for.
    """

    def __init__(self, sweep: Sweep, budget: Budget) -> None:
        self.question = question_of(sweep, budget)
        super().__init__(sweep, budget, self.question.fingerprint)

    def _bought(self, line: Line, grid: list[Candidate]) -> list[Candidate]:
        paid = {entry["identity"] for entry in entries(self.store, self.allowance.ledger)}
        stored = set(filter(self.store.has, paid))
        recipe = self.sweep.trainable.recipe
        return [run for run in grid if stored and recipe(line, run).identity in stored]

    def _token_price(self, line: Line, search: Search) -> float:
        """Find the most that a token costs, with its part of the shortest run's overhead."""
        pricing, shortest = (
            Pricing(self.sweep, in_hours=not self.budget.tokens),
            min(increments(search)),
        )
        prices = (pricing.price(line, config) for config in line.configs)
        return max(price.per_token + price.per_run / shortest for price in prices)

    def _for_winners(self, search: Search) -> int:
        """The tokens of the winners' extra seeds, which may all have to start from scratch."""
        lengths = (max(search.span(c, h).tokens for c in search.configs) for h in search.reported)
        return len(self.sweep.keys.fresh_seeds) * sum(lengths)

    def _choose(self) -> list[str]:
        lines, grids = self.sweep.lines, self.question.grids
        searches = list(map(self.sweep.opening, lines))
        for line, grid, search in zip(lines, grids, searches, strict=True):
            search.bought = self._bought(line, grid)
        prices = list(map(self._token_price, lines, searches))
        kept = sum(map(operator.mul, map(self._for_winners, searches), prices))
        least = kept + sum(map(operator.mul, map(least_tokens, searches), prices))
        if least > self.remaining * self.share:
            raise self._too_small(least)
        tokens = allowances(searches, self.remaining * self.share - kept, prices)
        bits = (_as_bits(grid, set(s.bought)) for grid, s in zip(grids, searches, strict=True))
        return [f"{of_line} {allowed}" for of_line, allowed in zip(bits, tokens, strict=True)]

    def opening(self, number: int) -> Search:
        bits, tokens = self.saved[number].split()
        search = self.sweep.opening(self.sweep.lines[number])
        search.bought = _from_bits(self.question.grids[number], bits)
        search.allowance = int(tokens)
        return search

    def _outcome(self, section: Section, needed: float) -> Outcome:
        # The bound on what a search may yet ask for is loose, and it keeps within the budget.
        planned = needed if section.decided else min(needed, self.remaining)
        return Outcome(planned=planned, chosen_runs=len(section.runs), left_out=[], more=None)


def budgeting_of(sweep: Sweep, budget: Budget) -> Budgeting:
    kind = SharedTokens if sweep.keys.prune == "model" else ChosenRuns
    return kind(sweep, budget)
