"""The stored evaluations of a study's runs, and the winners' in groups of seeds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from trunkline.store.entries import check_entry
from trunkline.store.evaluations import ITEMS_FILE, evaluation_path, has_evaluation, read_evaluation
from trunkline.store.store import Named, Store
from trunkline.studies.horizon.analysis.winners import judging_runs, winners, winning_runs
from trunkline.studies.horizon.columns import Names, by_line, line_label, ranked
from trunkline.studies.horizon.tables import runs_table

FINETUNE_LINE = {"method": "finetune"}


@dataclass(frozen=True)
class ScoredRun:
    """One evaluation of one run."""

    store: Store
    run: str
    identity: str
    result: dict[str, Any]

    def items(self, metric: str) -> NDArray[np.float64]:
        """[2, items]: each item's amount and weight."""
        path = evaluation_path(self.store, self.run, self.identity)
        check_entry(path, ITEMS_FILE)
        return load_file(path / ITEMS_FILE)[str(list(self.result["metrics"]).index(metric))]


# By the identity of a run, its evaluations by name.
ScoredRuns = dict[str, dict[str, ScoredRun]]


def scored_runs(store: Store, followed: Mapping[str, list[Named]]) -> ScoredRuns:
    found: ScoredRuns = {}
    for record, names in (named for runs in followed.values() for named in runs):
        run = record.identity
        found[run] = {
            name: ScoredRun(store, run, identity, read_evaluation(store, run, identity).result)
            for name, identity in names["evaluations"].items()
            if identity and has_evaluation(store, run, identity)
        }
    return found


@dataclass(frozen=True)
class Point:
    """A line's winner at one horizon, or the fine-tune."""

    names: Names
    horizon: float | None
    tokens: int
    # The identity of its run with each seed.
    runs: dict[int, str]
    # Whether its horizon counts FLOPs, so that equal horizons are equal budgets at any tokens.
    in_flops: bool = False

    @property
    def cells(self) -> dict[str, Any]:
        label = {"line": line_label(self.names)}
        return label | self.names | {"horizon": self.horizon, "tokens": self.tokens}


def points(store: Store, followed: Mapping[str, list[Named]]) -> Iterator[Point]:
    if followed.get("horizon"):
        runs = ranked(runs_table(followed["horizon"], store))
        for names, line in by_line(judging_runs(winning_runs(runs, winners(runs)))):
            for _, won in line.groupby("horizon"):
                by_seed = dict(zip(won["seed"], won["identity"], strict=True))
                horizon, tokens = won["horizon"].iloc[0], won["tokens"].iloc[0]
                yield Point(names, horizon, tokens, by_seed, "flops" in won)
    for record, _ in followed.get("finetune", []):
        tokens = sum(record.result["step_tokens"])
        yield Point(FINETUNE_LINE, None, tokens, {record.recipe["seed"]: record.identity})
