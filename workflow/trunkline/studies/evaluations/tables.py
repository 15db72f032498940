"""The evaluations' tables: every run's values, the winners' with intervals, and the gaps.

`scored_runs.py` finds the scores, and `comparison.py` computes the intervals. The audit table lists
what makes a score doubtful: items in the training data, runs that could not be scored, items that
were cut or lost text, and values that are not finite.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from trunkline.analysis.claims import VERDICT_COLUMNS
from trunkline.plan.evaluations import Directions
from trunkline.plan.kind import Stored, key_of_part
from trunkline.plan.scoring import PlannedCheck, overlap_warnings
from trunkline.report.findings import findings_table
from trunkline.report.health import Finding
from trunkline.report.prose import count
from trunkline.store.evaluations import known_overlap
from trunkline.store.store import Store
from trunkline.studies.evaluations.comparison import (
    Measured,
    gap_rows,
    level_row,
    measured,
    scale_of,
)
from trunkline.studies.evaluations.scored_runs import PARTS, ScoredRuns, points, scored_runs
from trunkline.studies.finetune.tables import runs_and_winners, with_labels


def _overlap_findings(store: Store, checks: list[PlannedCheck]) -> Iterator[Finding]:
    for (evaluation, _), words in overlap_warnings(store, checks).items():
        yield Finding(evaluation, "overlap", "warning", words)
    notes: dict[tuple[str, str], None] = {}
    for check in checks:
        overlap, corpus = known_overlap(store, check["identity"]), check["corpus"]
        if overlap is None:
            words = f"it was not looked for in {corpus}, whose prepared data is gone"
        elif overlap["checked"] < overlap["items"]:
            short = overlap["items"] - overlap["checked"]
            words = f"{count(short, 'item')} were too short to be looked for in {corpus}"
        else:
            continue
        notes[check["evaluation"], words] = None
    yield from (Finding(evaluation, "overlap", "note", words) for evaluation, words in notes)


def _unscored_findings(stored: Stored) -> Iterator[Finding]:
    rows = {record.identity: names for runs in stored.followed.values() for record, names in runs}
    named = (pair for names in rows.values() for pair in names["evaluations"].items())
    for name, runs in Counter(name for name, identity in named if not identity).items():
        words = f"it is missing for {count(runs, 'run')} whose weights are gone"
        yield Finding(name, "unscored", "warning", words)


def _result_findings(name: str, scored: ScoredRuns) -> Iterator[Finding]:
    results = [evaluations[name].result for evaluations in scored.values() if name in evaluations]
    cut, lossy = (max((r.get(key, 0) for r in results), default=0) for key in ("cut", "lossy"))
    if cut:
        words = f"the start of up to {count(cut, 'item')} did not fit the model's context"
        yield Finding(name, "cut", "warning", words)
    if lossy:
        words = (
            f"a tokenizer loses text in {count(lossy, 'item')}, which flatters its bits per byte"
        )
        yield Finding(name, "lossy", "warning", words)
    unfinished = min((result.get("unfinished", 0) for result in results), default=0)
    if unfinished:
        words = f'every run has {count(unfinished, "answer")} or more that end at "max_new_tokens"'
        yield Finding(name, "cut", "warning", f"{words} or at the end of the context")
    failed = sum(None in result["metrics"].values() for result in results)
    if failed:
        yield Finding(name, "non_finite", "warning", f"it is not finite for {count(failed, 'run')}")


def evaluation_findings(stored: Stored, scored: ScoredRuns) -> Iterator[Finding]:
    assert stored.store
    checks = [check for section in stored.followed for check in stored.inputs[section]]
    yield from _overlap_findings(stored.store, checks)
    yield from _unscored_findings(stored)
    for name, *_ in stored.inputs["evaluations"]:
        yield from _result_findings(name, scored)


VALUES = ["identity", "evaluation", "metric", "value", "items"]
MEASURE = ["evaluation", "metric"]
BEST = ["horizon", "tokens", "seeds", "items", "mean", "low", "high", "chance", "unit", "better"]
SEEDS = ["horizon", "tokens", "seed", "identity", "value"]
GAPS = ["a", "b", "horizon", "tokens", "seeds", "items", "gap", "gap_low", "gap_high"]
GAPS += [*VERDICT_COLUMNS, "unit", "better"]
CHANGES = ["line", "configuration", "seed", "winner", "gain", "change"]


def _value_rows(scored: ScoredRuns) -> Iterator[list[Any]]:
    for run, evaluations in scored.items():
        for name, each in evaluations.items():
            for metric, value in each.result["metrics"].items():
                yield [run, name, metric, value, each.result["items"][metric]]


def _changes(stored: Stored, scored: ScoredRuns) -> Iterator[dict[Any, Any]]:
    """Set what each fine-tune gained on its own rows beside what it did to each evaluation."""
    assert stored.store
    named = stored.followed.get("finetune", [])
    bases = {record.identity: row["scored_base"] for record, row in named if "scored_base" in row}
    if not bases:
        return
    runs = with_labels(runs_and_winners(stored.store, named)[0])
    # A winner that has fresh seeds is shown on those alone.
    has_fresh = runs.groupby(["line", "configuration"])["winner_seed"].transform("any")
    for run in runs[runs["winner_seed"] | ~has_fresh].to_dict("records"):
        if run["identity"] not in bases or run["status"] != "completed":
            continue
        before = scored[bases[run["identity"]]["identity"]]
        for name in (name for name in scored[run["identity"]] if name in before):
            for metric, value in scored[run["identity"]][name].result["metrics"].items():
                start = before[name].result["metrics"].get(metric)
                if None not in (value, start):
                    cells = {"evaluation": name, "metric": metric, "change": value - start}
                    yield {**run, **cells, "gain": run["base_val_loss"] - run["val_loss"]}


def score_tables(
    found: Mapping[tuple[str, str], Sequence[Measured]],
    own: Collection[str],
    directions: Mapping[str, Directions] | None = None,
) -> dict[str, pd.DataFrame]:
    """Make the tables of the winners' scores, given by evaluation and metric.

    `own` names the evaluations that are functions of the user's.
    """
    best, seeds, gaps, among = [], [], [], len({name for name, _ in found})
    for (name, metric), scores in found.items():
        better = (directions or {}).get(name, Directions({}, False)).better(metric)
        measure = {"evaluation": name, "metric": metric}
        scale = scale_of(scores, metric, name in own, better)
        for each in scores:
            cells = measure | each.point.cells
            best.append(cells | level_row(each, scale))
            for seed, value in each.values.items():
                run = {"seed": seed, "identity": each.point.runs[seed], "value": value}
                seeds.append(cells | run)
        gaps += [measure | row for row in gap_rows(scores, (name, metric), scale, among)]
    named = [kind for kind in PARTS.values() if any(kind in row for row in best)]
    return {
        "evaluations_best": pd.DataFrame(best, columns=[*MEASURE, "line", *named, *BEST]),
        "evaluations_seeds": pd.DataFrame(seeds, columns=[*MEASURE, "line", *named, *SEEDS]),
        "evaluations_gaps": pd.DataFrame(gaps, columns=[*MEASURE, *GAPS]),
    }


def _own(stored: Stored) -> Stored:
    """Keep the sweeps that stand beside these evaluations in the study, each under its own key."""
    (part,) = (name for name in stored.inputs if key_of_part(name) == "evaluations")
    keys = {name: key_of_part(name) for name in stored.inputs}
    keys = {n: key for n, key in keys.items() if n == part.removesuffix("evaluations") + key}
    followed = {keys[name]: runs for name, runs in stored.followed.items() if name in keys}
    return replace(stored, followed=followed, inputs={keys[n]: stored.inputs[n] for n in keys})


def evaluations_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    assert stored.store
    everything = _value_rows(scored_runs(stored.store, stored.followed))
    values, stored = pd.DataFrame(everything, columns=VALUES).astype({"value": float}), _own(stored)
    assert stored.store
    scored = scored_runs(stored.store, stored.followed)
    winners, found = list(points(stored.store, stored.followed)), {}
    directions = {name: Directions(*ways) for name, *ways in stored.inputs["evaluations"]}
    for name in directions:
        for metric in values.loc[values["evaluation"] == name, "metric"].unique():
            each = list(filter(None, (measured(p, scored, name, metric) for p in winners)))
            if each:
                found[name, metric] = each
    own = {name for run in scored.values() for name, each in run.items() if each.is_own}
    return score_tables(found, own, directions) | {
        "evaluations": values,
        "evaluations_changes": pd.DataFrame(_changes(stored, scored), columns=[*MEASURE, *CHANGES]),
        "evaluations_audit": findings_table(evaluation_findings(stored, scored)),
    }
