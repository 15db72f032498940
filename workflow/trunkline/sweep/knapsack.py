"""The integer programs that choose what a budget buys.

They see only offers, each with a worth and the priced parts that it needs, and find the set with
the most worth within the budget. Their constraints keep the choice fair: compared lines get the
same seeds and horizons. PuLP's CBC solves them.
"""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trunkline.base.errors import InfrastructureError
from trunkline.sweep.lines import Candidate


@dataclass(frozen=True)
class Offer:
    """Something to choose: one run, or under pruning a line's whole quota of runs."""

    # The line's place among the sweep's lines.
    line: int
    # Lines of one group are compared, and get the same seeds and horizons.
    group: str
    candidates: tuple[Candidate, ...]
    worth: float
    # What it needs, each paid for once however many need it, with its price.
    needs: dict[Hashable, float] = field(hash=False)


@dataclass(frozen=True)
class KeptHorizon:
    """What keeping a horizon is worth to a group, and costs it, whichever runs it has."""

    worth: float
    cost: float = 0.0


@dataclass(frozen=True)
class RunOffers:
    """Single runs, of which a budget may take any number."""

    offers: list[Offer]
    # A configuration gets its seeds in this order.
    seeds: list[int]
    # By group and horizon.
    horizons: dict[tuple[str, float], KeptHorizon]


@dataclass(frozen=True)
class QuotaOffers:
    """Quotas for a pruning policy, of which a budget takes one for each line."""

    offers: list[Offer]


@dataclass(frozen=True)
class Question:
    """All that a budget knows of its sweep."""

    # A saved choice answers only the question with this fingerprint.
    fingerprint: str
    # For each line, its names and all its candidates.
    names: list[dict[str, str]]
    grids: list[list[Candidate]]
    # Pricing takes long, and a saved choice needs none. So it is asked for when it is needed.
    price: Callable[[], RunOffers | QuotaOffers]


# Up to so many choices the answer is exact, and beyond it within this share of the best.
EXACT_UP_TO, GAP = 100, 0.002
SECONDS = 60
# A scaling fit needs this many horizons.
FEWEST_HORIZONS = 3
# Costs are scaled so that the budget is this, far above the solver's tolerances.
SCALE = 1e6


class Program:
    """A choice among offers that has the most worth. `program_for` adds the rules of a sweep."""

    def __init__(self, offers: Sequence[Offer]) -> None:
        import pulp

        self.pulp, self.offers = pulp, offers
        self._numbers = itertools.count()
        self.problem = pulp.LpProblem("budget")
        self.chosen = [self.binary() for _ in offers]
        self.worths = [(x, offer.worth) for x, offer in zip(self.chosen, offers, strict=True)]
        self.costs: list[tuple[Any, float]] = []
        users: dict[Hashable, list[tuple[Any, float]]] = defaultdict(list)
        for x, offer in zip(self.chosen, offers, strict=True):
            for need, price in offer.needs.items():
                users[need].append((x, price))
        for priced in users.values():
            self._pay_once(priced)

    def _pay_once(self, users: list[tuple[Any, float]]) -> None:
        """Add the cost of one need, given each offer's variable that has it, and its price."""
        if len(users) == 1:
            self.costs += users
            return
        paid = self.binary()
        self.costs.append((paid, users[0][1]))
        for chosen, _ in users:
            self.problem += paid >= chosen

    def binary(self) -> Any:
        return self.problem.add_variable(f"x{next(self._numbers)}", cat="Binary")

    def _sum(self, terms: Iterable[tuple[Any, float]], scale: float = 1.0) -> Any:
        total: dict[Any, float] = defaultdict(float)
        for variable, weight in terms:
            total[variable] += weight * scale
        return self.pulp.LpAffineExpression(total)

    def _solve(self, problem: Any, gap: float) -> bool:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            solver = self.pulp.PULP_CBC_CMD(msg=False, gapRel=gap, timeLimit=SECONDS)
        try:
            problem.solve(solver)
        except self.pulp.PulpSolverError as error:
            raise InfrastructureError(f"PuLP's solver does not run here: {error}") from None
        if problem.status == self.pulp.LpStatusNotSolved:
            raise InfrastructureError(f"the budget's solver found no choice in {SECONDS} seconds")
        return bool(problem.status == self.pulp.LpStatusOptimal)

    @property
    def cost(self) -> float:
        """The cost of the latest solution, without the solver's rounding."""
        return sum(price for variable, price in self.costs if (variable.value() or 0) > 0.5)

    def least_cost(self) -> float:
        """Find the cost of the cheapest choice that keeps the rules."""
        problem = self.problem.copy()
        largest = max((price for _, price in self.costs), default=0) or 1
        problem.setObjective(self._sum(self.costs, SCALE / largest) + 0 * self.chosen[0])
        solved = self._solve(problem, 0)
        assert solved, "with no limit on the cost, some choice keeps the rules"
        return self.cost

    def best(self, budget: float, gap: float = GAP) -> list[Offer] | None:
        """Find the choice with the most worth, or None if the budget allows none."""
        scale = SCALE / max(budget, 1e-9)
        # If the solver's rounding takes the first answer over the budget, ask for a little less.
        for slack in (1e-4, -1.0):
            problem = self.problem.copy()
            problem.setObjective(self._sum(self.worths, -1000))
            # What is far over the budget on its own would only strain the solver's precision.
            terms = [(variable, min(price, 2 * SCALE / scale)) for variable, price in self.costs]
            problem += self._sum(terms, scale) <= max(0, budget * scale + slack)
            if not self._solve(problem, gap if len(self.offers) > EXACT_UP_TO else 0.0):
                return None
            if self.cost <= budget * (1 + 1e-12):
                return [i for x, i in zip(self.chosen, self.offers, strict=True) if x.value() > 0.5]
        return None


def _run_program(runs: RunOffers) -> Program:
    """Require seeds in order for a configuration, and equal seeds and horizons for a group."""
    program, seeds = Program(runs.offers), runs.seeds
    problem, total = program.problem, program.pulp.lpSum
    variables = list(zip(program.chosen, runs.offers, strict=True))
    chosen = {(offer.line, offer.candidates[0]): x for x, offer in variables}
    # For each group, horizon and seed, the variables of each line's runs.
    cells: dict[tuple[str, float, int], dict[int, list[Any]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for x, offer in variables:
        (run,) = offer.candidates
        cells[offer.group, run.horizon, run.seed][offer.line].append(x)
        rank = seeds.index(run.seed)
        if rank > 0:
            problem += x <= chosen[offer.line, run._replace(seed=seeds[rank - 1])]
    kept: dict[str, list[Any]] = defaultdict(list)
    for (group, horizon, seed), lines in cells.items():
        used = program.binary()
        for of_line in lines.values():
            problem += total(of_line) >= used
            problem += total(of_line) <= len(of_line) * used
        if seed == seeds[0]:
            kept[group].append(used)
            program.worths.append((used, runs.horizons[group, horizon].worth))
            program.costs.append((used, runs.horizons[group, horizon].cost))
    for horizons in kept.values():
        problem += total(horizons) >= min(FEWEST_HORIZONS, len(horizons))
    return program


def _quota_program(quotas: QuotaOffers) -> Program:
    """Require one quota for each line, with the same seeds and horizons within a group."""
    program = Program(quotas.offers)
    problem, total = program.problem, program.pulp.lpSum
    # For each group and set of seeds and horizons, the variables of each line's quotas.
    frames: dict[Hashable, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    by_line: dict[int, list[Any]] = defaultdict(list)
    for x, offer in zip(program.chosen, quotas.offers, strict=True):
        frame = frozenset((run.seed, run.horizon) for run in offer.candidates)
        frames[offer.group, frame][offer.line].append(x)
        by_line[offer.line].append(x)
    for of_line in by_line.values():
        problem += total(of_line) == 1
    for lines in frames.values():
        first, *others = lines.values()
        for other in others:
            problem += total(other) == total(first)
    return program


def program_for(offers: RunOffers | QuotaOffers) -> Program:
    return _run_program(offers) if isinstance(offers, RunOffers) else _quota_program(offers)
