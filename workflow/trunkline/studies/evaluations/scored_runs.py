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
from trunkline.studies.finetune.runs import runs_and_winners
from trunkline.studies.horizon.analysis.winners import judging_runs, winners, winning_runs
from trunkline.studies.horizon.columns import Names, by_line, line_label, ranked
from trunkline.studies.horizon.tables import runs_table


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
        own = {"identity": record.identity, "evaluations": names["evaluations"]}
        for each in (own, *filter(None, [names.get("scored_base")])):
            run = each["identity"]
            found[run] = {
                name: ScoredRun(store, run, key, read_evaluation(store, run, key).result)
                for name, key in each["evaluations"].items()
                if key and has_evaluation(store, run, key)
            }
    return found


@dataclass(frozen=True)
class Point:
    """A line's winner at one horizon, a fine-tune's winner, or the model that it started from."""

    names: Names
    horizon: float | None
    tokens: int
    # The identity of its run with each seed.
    runs: dict[int, str]
    # Whether its horizon counts FLOPs, so that equal horizons are equal budgets at any tokens.
    in_flops: bool = False
    # Of a fine-tune, the point of the model that it started from, which has no tokens.
    base: "Point | None" = None

    @property
    def cells(self) -> dict[str, Any]:
        label = {"line": line_label(self.names)}
        return label | self.names | {"horizon": self.horizon, "tokens": self.tokens}


def _finetune_points(store: Store, named: list[Named]) -> Iterator[Point]:
    """Each line's winner after its base. Without a winner, every configuration is a line."""
    runs, _ = runs_and_winners(store, named)
    has_winners = runs["winner"].any()
    shown = runs[runs["winner"] if has_winners else runs["status"] != "stopped"]
    bases = {record.identity: names.get("scored_base") for record, names in named}
    known: dict[str, Point] = {}
    for name, won in shown.groupby("line" if has_winners else "configuration", sort=False):
        scored, base = bases[won["identity"].iloc[0]], None
        if scored:
            method = "base" if shown["base"].nunique() == 1 else f"base {won['base'].iloc[0]}"
            base = Point({"method": method}, None, 0, {0: scored["identity"]})
            if known.setdefault(method, base) is base:
                yield base
        by_seed = dict(zip(won["seed"], won["identity"], strict=True))
        names = {"method": f"finetune {name}".strip()}
        yield Point(names, None, won["tokens"].iloc[0], by_seed, base=base)


def points(store: Store, followed: Mapping[str, list[Named]]) -> Iterator[Point]:
    if followed.get("horizon"):
        runs = ranked(runs_table(followed["horizon"], store))
        for names, line in by_line(judging_runs(winning_runs(runs, winners(runs)))):
            for _, won in line.groupby("horizon"):
                by_seed = dict(zip(won["seed"], won["identity"], strict=True))
                horizon, tokens = won["horizon"].iloc[0], won["tokens"].iloc[0]
                yield Point(names, horizon, tokens, by_seed, "flops" in won)
    if followed.get("finetune"):
        yield from _finetune_points(store, followed["finetune"])
