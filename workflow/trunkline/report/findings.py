"""The audit of a study's own runs, as a table and as a part of the summary."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from trunkline.report.audit import SEVERITIES
from trunkline.report.health import Finding, run_findings
from trunkline.report.prose import Tables, count, escape, if_there
from trunkline.store.steplog import SERIES
from trunkline.store.store import Record
from trunkline.tables.logs.runs import Logged, LoggedRun, assemble, counted

MOST_SHOWN = 20
# The metrics that the audit checks, with their keys in a result.
CHECKED = {name: SERIES[name] for name in ("loss", "grad_norm", "lr")} | {"reward": "rewards"}


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    """A kind's `_audit` table, with the most serious findings first."""
    ordered = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    return pd.DataFrame(ordered, columns=list(Finding._fields))


def result_run(name: str, result: Mapping[str, Any]) -> LoggedRun:
    """What a fine-tune or one arm has logged."""
    metrics = {metric: counted(result[key]) for metric, key in CHECKED.items() if key in result}
    if "validation" in result:
        steps, losses = result["validation"]["steps"], result["validation"]["losses"]
        metrics["val_loss"] = Logged(np.array(steps), np.array(steps), np.array(losses, float))
    return assemble(name, metrics)


def result_findings(name: str, result: Mapping[str, Any]) -> Iterable[Finding]:
    """Overfitting is only a note, since a fine-tune keeps its best step."""
    for finding in run_findings(result_run(name, result)):
        is_harmless = finding.check in ("overfitting", "validation_rises", "no_loss")
        yield finding._replace(severity="note") if is_harmless else finding


def pair_findings(label: str, record: Record, arms: Mapping[str, str]) -> Iterator[Finding]:
    """The findings in each arm of a pair. `arms` maps the arms' names to "a" and "b".

    Each is checked alone, since a pair's arms are meant to be equal. A search has none.
    """
    if record.recipe["kind"] != "pair":
        return
    for word, arm in arms.items():
        name = f"{label} seed={record.recipe[arm]['seed']}, arm {word}"
        yield from result_findings(name, record.result[arm])


def audit_section(sections: Iterable[str], tables: Tables) -> Iterator[str]:
    """The summary's part on the `_audit` tables of these sections."""
    found = (if_there(tables, f"{name}_audit") for name in sections)
    audits = [table for table in found if table is not None]
    if not audits:
        return
    rows = [row for table in audits for row in table.to_dict("records")]
    serious = [row for row in rows if row["severity"] != "note"]
    shown = sorted(serious, key=lambda row: SEVERITIES.index(row["severity"]))[:MOST_SHOWN]
    lines = [
        f"- **{row['severity'].capitalize()}.** {escape(row['run'])}: {escape(row['message'])}."
        for row in shown
    ]
    yield "## Audit"
    yield "\n".join(lines) or "It found no error and no warning."
    others = len(rows) - len(shown)
    if others:
        noun = "finding" if len(serious) > MOST_SHOWN else "note"
        yield f"The `_audit` tables have {count(others, f'more {noun}' if serious else noun)}."
