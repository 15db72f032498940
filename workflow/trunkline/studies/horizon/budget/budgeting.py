"""A sweep's budget: what it has spent, and the choice of runs, which is solved once and saved."""

import functools
import json
import math
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from trunkline.base.errors import InputError
from trunkline.plan.context import Context
from trunkline.plan.section import Section
from trunkline.spec.jobs import Allowance
from trunkline.spec.options import Budget
from trunkline.store.entries import write_json
from trunkline.store.ledger import entries
from trunkline.studies.horizon.budget.knapsack import Program, program_for
from trunkline.studies.horizon.budget.offers import Question
from trunkline.studies.horizon.budget.report import BudgetReport, LeftOut, More, budget_sentences
from trunkline.studies.horizon.lines import Candidate

FILE = Path("trunkline.budget.json")
# Hours are estimates, and pilots take some, so only this share of them is planned.
PLANNED_HOURS = 0.9
# The report says what this share of the budget more would buy, to within this share of the best.
MORE, ROUGH_GAP = 0.5, 0.02


class Allocation(TypedDict):
    """What `FILE` holds for one study."""

    ledger: str
    # By fingerprint, a text for each line that has "1" for a chosen candidate and "0" for another.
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


def _left_out(names: dict[str, str], grid: list[Candidate], chosen: list[Candidate]) -> LeftOut:
    lost = {
        "runs": len(grid) - len(chosen),
        "configurations": len({run.config for run in grid} - {run.config for run in chosen}),
        "seeds": sorted({run.seed for run in grid} - {run.seed for run in chosen}),
        "horizons": sorted({run.horizon for run in grid} - {run.horizon for run in chosen}),
    }
    return cast(LeftOut, names | lost)


class Budgeting:
    """A budget with its answer to one question. `choice` has each line's chosen candidates."""

    def __init__(self, context: Context, budget: Budget, question: Question) -> None:
        self.budget, self.question, self.store = budget, question, context.store
        self.place = context.place("horizon.budget")
        self.share = 1.0 if budget.tokens else PLANNED_HOURS
        saved = _read_allocations()
        # An allocation belongs to a study's file, whatever that is changed to.
        study = context.origin.removesuffix(" with --config")
        allocation = saved.setdefault(study, Allocation(ledger=uuid.uuid4().hex, choices={}))
        self.allowance = Allowance(ledger=allocation["ledger"], budget=budget)
        choices = allocation["choices"]
        if context.replan or question.fingerprint not in choices:
            choices[question.fingerprint] = self._choose()
            write_json(FILE, saved)
        self.choice = [
            [candidate for candidate, bit in zip(grid, bits, strict=True) if bit == "1"]
            for grid, bits in zip(question.grids, choices[question.fingerprint], strict=True)
        ]

    @functools.cached_property
    def _program(self) -> Program:
        return program_for(self.question.price())

    @property
    def spent(self) -> float:
        return sum(entry[self.budget.unit] for entry in entries(self.store, self.allowance.ledger))

    @property
    def remaining(self) -> float:
        return max(0, self.budget.amount - self.spent)

    def _choose(self) -> list[str]:
        """The best choice that what remains can pay for, in the form that is saved."""
        offers = self._program.best(self.remaining * self.share)
        if offers is None:
            raise self._too_small()
        chosen = {(offer.line, candidate) for offer in offers for candidate in offer.candidates}
        return [
            "".join("1" if (line, candidate) in chosen else "0" for candidate in grid)
            for line, grid in enumerate(self.question.grids)
        ]

    def _too_small(self) -> InputError:
        words = self.budget.words
        least = self.spent + self._program.least_cost() / self.share
        # Rounded up, so that the figure as it is printed is enough.
        least = math.ceil(least) if self.budget.tokens else least * 1.001
        spent = f", of which {words(self.spent)} are spent" if self.spent else ""
        return InputError(
            f"{self.place}: {words(self.budget.amount)} cannot give each line a fit. "
            f"The least that would do is {words(least)}{spent}."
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

    def _more(self, chosen: int) -> More | None:
        """What a larger budget would buy, unless this one has bought everything."""
        if chosen == sum(map(len, self.question.grids)):
            return None
        extra = MORE * self.budget.amount
        offers = self._program.best((self.remaining + extra) * self.share, ROUGH_GAP) or []
        runs = [candidate for offer in offers for candidate in offer.candidates]
        longest = max((run.horizon for run in runs), default=0)
        return More(amount=extra, runs=max(0, len(runs) - chosen), longest_horizon=longest)

    def report(self, section: Section, cost: Mapping[str, Any]) -> BudgetReport:
        spent, chosen = self._spent_by_fate(section), sum(map(len, self.choice))
        hours = cost["gpu_hours"] + cost["cpu_hours"]
        return BudgetReport(
            unit=self.budget.unit,
            amount=self.budget.amount,
            spent=sum(spent.values()),
            spent_kept=spent["kept"],
            spent_failed=spent["failed"],
            spent_superseded=spent["superseded"],
            remaining=self.remaining,
            planned=cost["tokens_to_train"] if self.budget.tokens else hours,
            chosen_runs=chosen,
            left_out=list(map(_left_out, self.question.names, self.question.grids, self.choice)),
            more=self._more(chosen),
        )

    def sentences(self, report: BudgetReport) -> Iterator[str]:
        return budget_sentences(self.budget, report)
