"""A fine-tune's tables, and its winner's record in the published form."""

import json
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.plan.kind import Stored
from trunkline.plan.section import Section
from trunkline.report.findings import findings_table, result_findings
from trunkline.report.health import Finding
from trunkline.store.store import Record, Store
from trunkline.store.train_stats import train_stats
from trunkline.studies.finetune.measures import step_rows
from trunkline.studies.finetune.runs import runs_and_winners, shown_run


def _step_rows(record: Record) -> Iterator[dict[str, Any]]:
    validation = record.result.get("validation", {"steps": [], "losses": []})
    losses = dict(zip(validation["steps"], validation["losses"], strict=True))
    for row in step_rows(record.result):
        yield row | {"val_loss": losses.get(row["step"]), "identity": record.identity}


def _findings(runs: pd.DataFrame, records: dict[str, Record]) -> Iterator[Finding]:
    """Those in the winner's runs. That a loser's loss rose or diverged is only its result."""
    for run in runs[runs["winner"] | (not runs["winner"].any())].to_dict("records"):
        name = " ".join(filter(None, [run["base"], run["configuration"]]))
        name += f" seed={run['seed']}" if len(runs) > 1 else ""
        yield from result_findings(name, records[run["identity"]].result)


def finetune_tables(stored: Stored) -> dict[str, pd.DataFrame | str]:
    assert stored.store
    runs, best = runs_and_winners(stored.store, stored.runs)
    records, shown = {record.identity: record for record, _ in stored.runs}, shown_run(runs)
    stats = train_stats(records[shown["identity"]], shown["base"])
    decided = ["line", *stored.runs[0][1]["settings"], "percent", "decision", "reason"]
    return {
        "finetune": runs,
        "finetune_best": best,
        "finetune_steps": pd.DataFrame(row for r in records.values() for row in _step_rows(r)),
        "finetune_decisions": pd.DataFrame(stored.decisions, columns=decided),
        "finetune_audit": findings_table(_findings(runs, records)),
        "finetune/train_stats.json": json.dumps(stats, indent=1, allow_nan=False) + "\n",
    }


def winning_identities(store: Store, section: Section) -> set[str]:
    """The winners' runs, or all where nothing tells them apart."""
    runs, _ = runs_and_winners(store, [(store.read(key), names) for key, names in section.rows])
    return set(runs.loc[runs["winner"] | (not runs["winner"].any()), "identity"])
