"""The plan of one section of a study."""

from dataclasses import dataclass, field
from typing import Any

from trunkline.plan.jobs import DataJob, PairJob, PretrainJob


@dataclass(frozen=True)
class Run:
    """What the store keeps as one entry: a pretraining run, or a pair."""

    identity: str
    job: PretrainJob | PairJob
    cached: bool
    # The data that it reads, and the shorter run that should lay its trunk first.
    data: tuple[str, ...] = ()
    parent: str | None = None
    tokens_from_scratch: int = 0
    tokens_to_train: int = 0
    # The study's names for it, which the tables need and the recipe leaves out.
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Section:
    runs: list[Run]
    data: dict[str, DataJob] = field(default_factory=dict)

    @property
    def missing(self) -> list[Run]:
        return [run for run in self.runs if not run.cached]

    def cost(self) -> dict[str, Any]:
        return {
            "runs": len(self.runs),
            "cached": len(self.runs) - len(self.missing),
            "tokens_to_train": sum(run.tokens_to_train for run in self.missing),
            "tokens_from_scratch": sum(run.tokens_from_scratch for run in self.runs),
        }
