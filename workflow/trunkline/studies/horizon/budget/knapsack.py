"""The integer programs that choose what a budget buys."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trunkline.base.errors import InfrastructureError
from trunkline.studies.horizon.budget.worth import FEWEST_HORIZONS
from trunkline.studies.horizon.search.state import Candidate

# Up to so many choices the answer is exact, and beyond it within this share of the best.
EXACT_UP_TO, GAP, SECONDS = 100, 0.002, 60
# Costs are scaled so that the budget is this, far above the solver's tolerances.
SCALE = 1e6


@dataclass(frozen=True)
class Item:
    """Something to choose: one run, or under pruning a line's whole quota of runs."""

    line: int
    # Lines of one group are compared, and get the same seeds and horizons.
    group: str
    candidates: tuple[Candidate, ...]
    worth: float
    # What it needs, each paid for once however many need it, with its price.
    needs: dict[Hashable, float] = field(hash=False)


@dataclass(frozen=True)
class Horizon:
    """What keeping a horizon is worth to a group, and costs it, whichever runs it has."""

    worth: float
    cost: float = 0.0


class Program:
    def __init__(self, items: Sequence[Item]) -> None:
        import pulp

        self.pulp, self.items = pulp, items
        self._numbers = itertools.count()
        self.problem = pulp.LpProblem("budget")
        self.chosen = [self.binary() for _ in items]
        self.worths = [(x, item.worth) for x, item in zip(self.chosen, items, strict=True)]
        self.costs: list[tuple[Any, float]] = []
        users: dict[Hashable, list[tuple[Any, float]]] = defaultdict(list)
        for x, item in zip(self.chosen, items, strict=True):
            for need, price in item.needs.items():
                users[need].append((x, price))
        for own in users.values():
            paid = own[0][0] if len(own) == 1 else self.binary()
            self.costs.append((paid, own[0][1]))
            for x, _ in own if len(own) > 1 else ():
                self.problem += paid >= x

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
        """Of the latest solution, without the solver's rounding."""
        return sum(price for variable, price in self.costs if (variable.value() or 0) > 0.5)

    def least_cost(self) -> float:
        problem = self.problem.copy()
        largest = max((price for _, price in self.costs), default=0) or 1
        problem.setObjective(self._sum(self.costs, SCALE / largest) + 0 * self.chosen[0])
        assert self._solve(problem, 0)
        return self.cost

    def best(self, budget: float, gap: float = GAP) -> list[Item] | None:
        """None, if nothing within the budget will do."""
        scale = SCALE / max(budget, 1e-9)
        for slack in (1e-4, -1.0):
            problem = self.problem.copy()
            problem.setObjective(self._sum(self.worths, -1000))
            # What is far over the budget on its own would only strain the solver's precision.
            terms = [(variable, min(price, 2 * SCALE / scale)) for variable, price in self.costs]
            problem += self._sum(terms, scale) <= max(0, budget * scale + slack)
            if not self._solve(problem, gap * (len(self.items) > EXACT_UP_TO)):
                return None
            if self.cost <= budget * (1 + 1e-12):
                return [i for x, i in zip(self.chosen, self.items, strict=True) if x.value() > 0.5]
        return None


def run_program(
    items: Sequence[Item], seeds: Sequence[int], horizons: dict[tuple[str, float], Horizon]
) -> Program:
    """Each item is one run. A configuration gets its seeds in order."""
    program = Program(items)
    problem, total = program.problem, program.pulp.lpSum
    chosen = {
        (item.line, item.candidates[0]): x for x, item in zip(program.chosen, items, strict=True)
    }
    cells: dict[tuple[str, float, int], dict[int, list[Any]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for x, item in zip(program.chosen, items, strict=True):
        (candidate,) = item.candidates
        cells[item.group, candidate.horizon, candidate.seed][item.line].append(x)
        if rank := seeds.index(candidate.seed):
            problem += x <= chosen[item.line, candidate._replace(seed=seeds[rank - 1])]
    kept: dict[str, list[Any]] = defaultdict(list)
    for (group, horizon, seed), lines in cells.items():
        used = program.binary()
        for runs in lines.values():
            problem += total(runs) >= used
            problem += total(runs) <= len(runs) * used
        if seed == seeds[0]:
            kept[group].append(used)
            program.worths.append((used, horizons[group, horizon].worth))
            program.costs.append((used, horizons[group, horizon].cost))
    for own in kept.values():
        problem += total(own) >= min(FEWEST_HORIZONS, len(own))
    return program


def quota_program(items: Sequence[Item]) -> Program:
    """Each line takes one item, and those of a group take the same seeds and horizons."""
    program = Program(items)
    problem, total = program.problem, program.pulp.lpSum
    frames: dict[Hashable, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    by_line: dict[int, list[Any]] = defaultdict(list)
    for x, item in zip(program.chosen, items, strict=True):
        frames[item.group, frozenset(candidate[1:] for candidate in item.candidates)][
            item.line
        ].append(x)
        by_line[item.line].append(x)
    for own in by_line.values():
        problem += total(own) == 1
    for first, *others in (lines.values() for lines in frames.values()):
        for own in others:
            problem += total(own) == total(first)
    return program
