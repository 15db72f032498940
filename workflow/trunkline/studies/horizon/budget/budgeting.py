"""A sweep's budget: what it has spent, and the choice of runs, which is solved once and saved."""

import functools
import json
import math
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline.base.errors import InputError
from trunkline.plan.section import Section
from trunkline.spec.base import digest
from trunkline.spec.jobs import Allowance
from trunkline.store.entries import write_json
from trunkline.store.ledger import entries
from trunkline.studies.horizon.budget.knapsack import Item, Program
from trunkline.studies.horizon.budget.offers import Offers
from trunkline.studies.horizon.search.state import Candidate

if TYPE_CHECKING:
    from trunkline.studies.horizon.plan import Sweep

FILE = Path("trunkline.budget.json")
MOST_RUNS = 20_000
# Hours are estimates, and pilots take some, so only this share of them is planned.
PLANNED_HOURS = 0.9
MORE, ROUGH_GAP = 0.5, 0.02
Choice = list[tuple[Candidate, ...]]


def _read() -> dict[str, Any]:
    try:
        saved = dict(json.loads(FILE.read_text(encoding="utf-8-sig")))
        if all(
            own["ledger"].isalnum() and dict(own["choices"]) is not None for own in saved.values()
        ):
            return saved
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise InputError(f"{FILE} is damaged. Restore it, or delete it to start the budget anew.")


class Budgeting:
    def __init__(self, sweep: "Sweep", replan: bool) -> None:
        assert sweep.study.budget
        self.sweep, self.budget, self.store = sweep, sweep.study.budget, sweep.context.store
        self.place = sweep.context.place("horizon.budget")
        self.share = 1.0 if self.budget.tokens else PLANNED_HOURS
        self.grid = [line.candidates(sweep.study.seeds) for line in sweep.lines]
        if (count := sum(map(len, self.grid))) > MOST_RUNS:
            raise InputError(f"{self.place}: it can choose among {MOST_RUNS:,} runs, not {count:,}")
        # An allocation belongs to a study's file, whatever that is changed to.
        saved, name = _read(), sweep.context.origin.removesuffix(" with --config")
        own = saved.setdefault(name, {"ledger": uuid.uuid4().hex, "choices": {}})
        self.allowance = Allowance(ledger=own["ledger"], budget=self.budget)
        if replan or (key := self._fingerprint) not in own["choices"]:
            key, chosen = self._fingerprint, self._choose()
            own["choices"][key] = [
                "".join("01"[t in picked] for t in all_)
                for all_, picked in zip(self.grid, chosen, strict=True)
            ]
            write_json(FILE, saved)
        self.choice: Choice = [
            tuple(candidate for candidate, bit in zip(candidates, bits, strict=True) if bit == "1")
            for candidates, bits in zip(self.grid, own["choices"][key], strict=True)
        ]

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Another grid or budget is another question."""
        sweep, study = self.sweep, self.sweep.study
        trunks = [
            [line.horizons, [sweep.recipe(line, Candidate(c, 0, 0.0)).trunk for c in line.configs]]
            for line in sweep.lines
        ]
        seeds = [sorted(study.seeds), sorted(study.winner_seeds or ())]
        return digest([trunks, seeds, study.prune, self.budget.plain()])[:16]

    @functools.cached_property
    def _program(self) -> Program:
        return Offers(self.sweep, in_hours=not self.budget.tokens).program()

    @property
    def spent(self) -> float:
        return sum(entry[self.budget.unit] for entry in entries(self.store, self.allowance.ledger))

    @property
    def remaining(self) -> float:
        return max(0, self.budget.amount - self.spent)

    def _by_line(self, items: list[Item]) -> list[set[Candidate]]:
        found: list[set[Candidate]] = [set() for _ in self.grid]
        for item in items:
            found[item.line].update(item.candidates)
        return found

    def _choose(self) -> list[set[Candidate]]:
        if (items := self._program.best(self.remaining * self.share)) is not None:
            return self._by_line(items)
        least = self.spent + self._program.least_cost() / self.share
        # Rounded up, so that the figure as it is printed does.
        least = math.ceil(least) if self.budget.tokens else least * 1.001
        spent = f", of which {self.budget.words(self.spent)} are spent" * bool(self.spent)
        raise InputError(
            f"{self.place}: {self.budget.words(self.budget.amount)} cannot give each line a fit. "
            f"The least that would do is {self.budget.words(least)}{spent}."
        )

    def check(self, section: Section) -> None:
        """Before anything is submitted. Hours are known only as they pass."""
        asked = sum(run.tokens_to_train for run in section.missing) if self.budget.tokens else 0
        if section.missing and (asked > self.remaining or not self.remaining):
            raise self.allowance.used_up(self.place, self.spent)

    def report(self, section: Section, planned: float) -> dict[str, Any]:
        """`planned` is what the chosen runs have yet to cost."""
        unit, identities = self.budget.unit, {run.identity for run in section.runs}
        parts = dict.fromkeys(("kept", "failed", "superseded"), 0.0)
        for entry in entries(self.store, self.allowance.ledger):
            stale = entry["identity"] not in identities and not entry["pilot"]
            parts["failed" if entry["failed"] else "superseded" if stale else "kept"] += entry[unit]
        chosen, extra = sum(map(len, self.choice)), MORE * self.budget.amount
        left_out = [
            line.names | {"runs": len(candidates) - len(own)} | _lacking(candidates, own)
            for line, candidates, own in zip(self.sweep.lines, self.grid, self.choice, strict=True)
        ]
        more = None
        if chosen < sum(map(len, self.grid)):
            items = self._program.best((self.remaining + extra) * self.share, ROUGH_GAP) or []
            candidates = [candidate for item in items for candidate in item.candidates]
            more = {"amount": extra, "runs": max(0, len(candidates) - chosen)}
            more["longest_horizon"] = max(
                (candidate.horizon for candidate in candidates), default=0
            )
        return {
            "unit": unit,
            "amount": self.budget.amount,
            "spent": sum(parts.values()),
            **{f"spent_{name}": value for name, value in parts.items()},
            "remaining": self.remaining,
            "planned": planned,
            "chosen_runs": chosen,
            "left_out": left_out,
            "more": more,
        }


def _lacking(candidates: list[Candidate], chosen: tuple[Candidate, ...]) -> dict[str, Any]:
    """What no chosen run has at all."""
    configs, seeds, horizons = (
        set(whole) - set(own)
        for whole, own in zip(zip(*candidates, strict=True), zip(*chosen, strict=True), strict=True)
    )
    return {"configurations": len(configs), "seeds": sorted(seeds), "horizons": sorted(horizons)}
