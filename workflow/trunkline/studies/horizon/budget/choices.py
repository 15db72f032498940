"""What a budget chooses: the runs that a policy may have, or for `model` each line's tokens."""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import cast

from trunkline.plan.section import Section
from trunkline.spec.options import Budget
from trunkline.store.ledger import entries
from trunkline.studies.horizon.budget.budgeting import Budgeting
from trunkline.studies.horizon.budget.knapsack import Program, program_for
from trunkline.studies.horizon.budget.pricing import Pricing, question_of
from trunkline.studies.horizon.budget.report import LeftOut, More, Outcome
from trunkline.studies.horizon.lines import Candidate, Line
from trunkline.studies.horizon.search.purse import allowances, least_tokens, legs
from trunkline.studies.horizon.search.state import Search
from trunkline.studies.horizon.sweep import Sweep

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
        """What a larger budget would buy, unless this one has bought everything."""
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
        return [run for run in grid if stored and self.sweep.recipe(line, run).identity in stored]

    def _token_price(self, line: Line, search: Search) -> float:
        """The most that a token costs, with its part of the shortest run's overhead."""
        pricing, shortest = Pricing(self.sweep, in_hours=not self.budget.tokens), min(legs(search))
        prices = (pricing.price(line, config) for config in line.configs)
        return max(price.per_token + price.per_run / shortest for price in prices)

    def _for_winners(self, search: Search) -> int:
        """The tokens of the winners' extra seeds, which may all have to start from scratch."""
        lengths = (max(search.span(c, h).tokens for c in search.configs) for h in search.horizons)
        return len(self.sweep.study.winner_seeds or ()) * sum(lengths)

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
    kind = SharedTokens if sweep.study.prune == "model" else ChosenRuns
    return kind(sweep, budget)
