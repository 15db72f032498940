"""What makes an evaluation's numbers less than they seem."""

from collections import Counter
from collections.abc import Iterator

from trunkline.plan.kind import Stored
from trunkline.plan.scoring import PlannedCheck, overlap_warnings
from trunkline.report.health import Finding
from trunkline.report.prose import count
from trunkline.store.evaluations import known_overlap
from trunkline.store.store import Store
from trunkline.studies.evaluations.scored_runs import ScoredRuns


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
    failed = sum(None in result["metrics"].values() for result in results)
    if failed:
        yield Finding(name, "non_finite", "warning", f"it is not finite for {count(failed, 'run')}")


def evaluation_findings(stored: Stored, scored: ScoredRuns) -> Iterator[Finding]:
    assert stored.store
    checks = [check for section in stored.followed for check in stored.inputs[section]]
    yield from _overlap_findings(stored.store, checks)
    yield from _unscored_findings(stored)
    for name in stored.inputs["evaluations"]:
        yield from _result_findings(name, scored)
