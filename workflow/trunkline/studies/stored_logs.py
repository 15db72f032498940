"""What a stored run has logged, in the form of any other tool's log."""

from collections.abc import Iterator

from trunkline.report.findings import result_run
from trunkline.store.store import Record, Store
from trunkline.studies.horizon.audit import history_run
from trunkline.tables.logs.runs import LoggedRun


def stored_runs(store: Store, record: Record) -> Iterator[LoggedRun]:
    """A sweep's run, a fine-tune, or each arm of a pair."""
    name, kind = record.identity[:12], record.recipe["kind"]
    if kind == "pretrain":
        yield history_run(name, store, record.identity)
    elif kind == "finetune":
        yield result_run(name, record.result)
    elif kind == "pair":
        yield from (result_run(f"{name}, arm {arm}", record.result[arm]) for arm in "ab")
