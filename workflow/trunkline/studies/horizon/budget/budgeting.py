"""A sweep's budget: what it has spent, and the choice of runs, which is solved once and saved."""

import abc
import json
import math
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from trunkline.base.errors import InputError
from trunkline.plan.cost import Source, estimate, totals
from trunkline.plan.section import Section
from trunkline.spec.jobs import Allowance
from trunkline.spec.options import Budget
from trunkline.store.entries import write_json
from trunkline.store.ledger import entries
from trunkline.studies.horizon.budget.report import BudgetReport, Outcome, budget_sentences
from trunkline.studies.horizon.lines import Candidate
from trunkline.studies.horizon.search.state import Search
from trunkline.studies.horizon.sweep import Sweep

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


def _owner(origin: str) -> str:
    """An allocation belongs to a study's file, whatever that is changed to."""
    return origin.removesuffix(" with --config")


def allocation_of(origin: str) -> Allocation:
    """What is saved for a study that has been planned."""
    return _read_allocations()[_owner(origin)]


class Budgeting(abc.ABC):
    """A budget's account, and the choice that it has saved for a sweep."""

    def __init__(self, sweep: Sweep, budget: Budget, fingerprint: str) -> None:
        self.sweep, context = sweep, sweep.context
        self.budget, self.store = budget, context.store
        self.place = context.place("horizon.budget")
        self.share = 1.0 if budget.tokens else PLANNED_HOURS
        saved = _read_allocations()
        study = _owner(context.origin)
        allocation = saved.setdefault(study, Allocation(ledger=uuid.uuid4().hex, choices={}))
        self.allowance = Allowance(ledger=allocation["ledger"], budget=budget)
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
        words = self.budget.words
        least = self.spent + needed / self.share
        # Rounded up, so that the figure as it is printed is enough.
        least = math.ceil(least) if self.budget.tokens else least * 1.001
        spent = f", of which {words(self.spent)} are spent" if self.spent else ""
        return InputError(
            f"{self.place}: {words(self.budget.amount)} cannot give each line a fit. "
            f"The least that would do is {words(least)}{spent}.{self._rests_on()}"
        )

    def _rate_sources(self) -> Iterator[Source]:
        for line in self.sweep.lines:
            run = self.sweep.stand_in(line, Candidate(line.configs[0], 0, line.horizons[0]))
            yield estimate(self.store, run, Section([], self.sweep.corpora.jobs, [])).source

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
