"""The stored evaluations of a study's runs, and the winners' in groups of seeds.

`scored_runs` reads the scores of the sweep's and the fine-tune's runs from the store. `points`
finds the winners by those sections' own rules, and makes a `Point` of each with its run for every
seed. The model that a fine-tune or a sweep starts from is a point too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from safetensors.numpy import load_file

from trunkline.analysis.columns import COMPARED, Names, by_line, line_label, matching, ranked
from trunkline.analysis.winners import judging_runs, winners, winning_runs
from trunkline.spec.recipes import run_recipe
from trunkline.store.entries import check_entry
from trunkline.store.evaluations import ITEMS_FILE, evaluation_path, has_evaluation, read_evaluation
from trunkline.store.store import Named, Store
from trunkline.studies.finetune.tables import runs_and_winners, with_labels
from trunkline.studies.horizon.tables import runs_table

# The column of each part of a line's name. Here `line` is taken by the whole name.
PARTS = {part: "entry" if part == "line" else part for part in COMPARED}
# The names of the model that a fine-tune starts from, and of the one that pretraining continues.
BASE, START = "base", "start"


def part_columns(table: pd.DataFrame) -> list[str]:
    return [name for name in PARTS.values() if name in table]


@dataclass(frozen=True)
class ScoredRun:
    """One evaluation of one run."""

    store: Store
    run: str
    identity: str
    result: dict[str, Any]
    # Whether a function of the user's or the harness made it, so that its range is not known.
    is_own: bool

    def items(self, metric: str) -> NDArray[np.float64]:
        """Load each item's amount and weight, as [2, items]."""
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
            found.setdefault(run, {})
            for name, key in each["evaluations"].items():
                if key and has_evaluation(store, run, key):
                    made = read_evaluation(store, run, key)
                    is_own = made.recipe["metric"] in ("function", "harness")
                    found[run][name] = ScoredRun(store, run, key, made.result, is_own)
    return found


@dataclass(frozen=True)
class Point:
    """A line's winner at one horizon, a fine-tune's winner, or the model that it started from."""

    names: Names
    horizon: float | None
    # NaN for a script, which does not say.
    tokens: float
    # The identity of its run with each seed.
    runs: dict[int, str]
    # Whether its horizon counts FLOPs, so that equal horizons are equal budgets at any tokens.
    in_flops: bool = False
    # The point of any model that it started from, which has no tokens.
    base: "Point | None" = None
    # This is equal for points that are known to have the same tokenizer.
    tokens_of: str = ""
    # If seeds were added until a verdict was in: up to how many, and the margin on `ranked_by`,
    # which is the evaluation and the metric of `choose_by`.
    most_seeds: int | None = None
    margin: float | None = None
    ranked_by: tuple[str, ...] = ()
    # Its runs with all seeds, also those that chose it. A base has none.
    all_runs: frozenset[str] = frozenset()

    @property
    def cells(self) -> dict[str, Any]:
        label = {"line": line_label(self.names)}
        return label | self.names | {"horizon": self.horizon, "tokens": self.tokens}


def _rule(named: list[Named]) -> dict[str, Any]:
    """Read how a sweep's winners got their seeds, as fields of a `Point`."""
    row = named[0][1]
    found = {key: row.get(key) for key in ("most_seeds", "margin")}
    return found | {"ranked_by": tuple(row.get("choose_by", ())[:2])}


def _base_points(shown: pd.DataFrame, named: list[Named], word: str = BASE) -> dict[str, Point]:
    """Make a point of each model that these runs start from. A stage's has a run for each seed."""
    scored = {run.identity: row["scored_base"] for run, row in named if "scored_base" in row}
    found = {}
    for name, rows in shown[shown["identity"].isin(scored)].groupby("base", sort=False):
        keys = [scored[identity]["identity"] for identity in rows["identity"]]
        runs = dict(zip(rows["seed"], keys, strict=True)) if len(set(keys)) > 1 else {0: keys[0]}
        method = word if shown["base"].nunique() == 1 else f"{word} {name}"
        found[str(name)] = Point({"method": method}, None, 0, runs)
    return found


def _finetune_points(store: Store, named: list[Named]) -> Iterator[Point]:
    """Yield each line's winner after its base. Without winners, each configuration is a line."""
    runs = with_labels(runs_and_winners(store, named)[0])
    has_winners = runs["winner"].any()
    shown = runs[runs["winner"] if has_winners else runs["status"] != "stopped"]
    if not has_winners:
        pairs = zip(shown["line"], shown["configuration"], strict=True)
        shown = shown.assign(line=[c if e in c else f"{e} {c}".strip() for e, c in pairs])
    all_runs = shown.groupby("line")["identity"].agg(frozenset)
    if has_winners:
        # As in a sweep's comparison, fresh seeds count alone where every winner has them.
        judged = judging_runs(shown[["line", "seed", "winner_seed"]].assign(horizon=1))
        shown = shown.loc[judged.index]
    tokenizers = {run.identity: repr(run_recipe(run.recipe).tokenizer) for run, _ in named}
    bases, said = _base_points(shown, named), set()
    for name, won in shown.groupby("line", sort=False):
        base = bases.get(won["base"].iloc[0])
        if base and id(base) not in said:
            said.add(id(base))
            yield base
        yield Point(
            {"method": f"{named[0][1].get('stage', 'finetune')} {name}".strip()},
            None,
            won["tokens"].iloc[0],
            dict(zip(won["seed"], won["identity"], strict=True)),
            base=base,
            tokens_of=tokenizers[won["identity"].iloc[0]],
            all_runs=all_runs[name],
            **_rule(named),
        )


def points(store: Store, followed: Mapping[str, list[Named]]) -> Iterator[Point]:
    """Yield each winner of the sweep and of the fine-tune, with the runs that judge it."""
    if followed.get("horizon"):
        runs = ranked(runs_table(followed["horizon"], store))
        tokenizers = {run.identity: row.get("tokens_of", "") for run, row in followed["horizon"]}
        all_won = winning_runs(runs, winners(runs))
        called = {run.identity: row["base"] for run, row in followed["horizon"] if "base" in row}
        judged = judging_runs(all_won).assign(base=lambda won: won["identity"].map(called))
        starts = _base_points(judged, followed["horizon"], START)
        yield from starts.values()
        for names, line in by_line(judged):
            own = matching(all_won, names).groupby("horizon")["identity"].agg(frozenset)
            names = dict(zip(map(PARTS.__getitem__, names), names.values(), strict=True))
            for _, won in line.groupby("horizon"):
                by_seed = dict(zip(won["seed"], won["identity"], strict=True))
                horizon, tokens = won["horizon"].iloc[0], won["tokens"].iloc[0]
                yield Point(
                    names,
                    horizon,
                    tokens,
                    by_seed,
                    "flops" in won,
                    starts.get(won["base"].iloc[0]),
                    tokens_of=tokenizers[won["identity"].iloc[0]],
                    all_runs=own[horizon],
                    **_rule(followed["horizon"]),
                )
    if followed.get("finetune"):
        yield from _finetune_points(store, followed["finetune"])
