"""The audit of a study's own runs, as a table and as a part of the summary.

A stored result is turned into the same `LoggedRun` as an imported log, and gets the checks of
`health.py`. Each kind writes its findings to its `_audit` table, and the summary lists the errors
and warnings of all those tables.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from trunkline.importing.logs.runs import Logged, LoggedRun, assemble
from trunkline.report.audit import SEVERITIES
from trunkline.report.health import Finding, run_findings
from trunkline.report.prose import count, escape
from trunkline.store.steplog import SERIES
from trunkline.store.store import Record

MOST_SHOWN, MOST_NAMED = 20, 6
# The checks whose warnings the summary's opening has already given.
IN_THE_OPENING = ("grid_edge", "overlap", "unscored", "cut", "lossy")
# The metrics that the audit checks, with their keys in a result.
CHECKED = {name: SERIES[name] for name in ("loss", "grad_norm", "lr")} | {"reward": "rewards"}


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    """Make a kind's `_audit` table, with the most serious findings first."""
    ordered = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    return pd.DataFrame(ordered, columns=list(Finding._fields))


def result_run(name: str, result: Mapping[str, Any]) -> LoggedRun:
    """Turn the stored result of a fine-tune or of one arm into a logged run."""
    series = {metric: result[key] for metric, key in CHECKED.items() if key in result}
    series |= {name: v for name, v in result.get("logged", {}).items() if name not in series}
    metrics = {}
    for metric, values in series.items():
        steps = np.array(result.get("steps", range(1, len(values) + 1)), np.int64)
        # In what another tool logs, a gap is a step at which it said nothing.
        is_sparse = "steps" in result or metric in result.get("logged", ())
        said = np.array([value is not None or not is_sparse for value in values], bool)
        if said.any() and not metric.startswith("eval_"):
            metrics[metric] = Logged(steps[said], steps[said], np.array(values, float)[said])
    if "validation" in result:
        steps, losses = np.array(result["validation"]["steps"]), result["validation"]["losses"]
        metrics["val_loss"] = Logged(steps, steps, np.array(losses, float))
    return assemble(name, metrics)


def result_findings(name: str, result: Mapping[str, Any]) -> Iterable[Finding]:
    """Check a stored result. Overfitting is only a note where the run keeps its best step."""
    run, keeps_the_last = (
        result_run(name, result),
        result.get("validation", {}).get("keeps_the_last"),
    )
    harmless = ("no_loss",) if keeps_the_last else ("overfitting", "validation_rises", "no_loss")
    for finding in run_findings(run) if run.metrics else ():
        is_harmless = finding.check in harmless
        yield finding._replace(severity="note") if is_harmless else finding


def pair_findings(label: str, record: Record, arms: Mapping[str, str]) -> Iterator[Finding]:
    """Check each arm of a pair. `arms` maps the arms' names to "a" and "b".

    Each is checked alone, since a pair's arms are meant to be equal. A search has none.
    """
    if record.recipe["kind"] != "pair":
        return
    for word, arm in arms.items():
        name = f"{label} seed={record.recipe[arm]['seed']}, arm {word}"
        yield from result_findings(name, record.result[arm])


def audit_section(audits: list[pd.DataFrame]) -> Iterator[str]:
    """Write the summary's part on the kinds' `_audit` tables."""
    if not audits:
        return
    rows = [row for table in audits for row in table.to_dict("records")]
    rows = [row for row in rows if row["check"] not in IN_THE_OPENING or row["severity"] == "note"]
    serious = [row for row in rows if row["severity"] != "note"]
    alike: dict[tuple[str, str], list[str]] = {}
    for row in sorted(serious, key=lambda row: SEVERITIES.index(row["severity"])):
        alike.setdefault((row["severity"], row["message"]), []).append(escape(row["run"]))
    shown = list(alike.items())[:MOST_SHOWN]
    lines = [
        f"- **{severity.capitalize()}.** {'; '.join(runs[:MOST_NAMED])}"
        f"{f' and {len(runs) - MOST_NAMED} more' if runs[MOST_NAMED:] else ''}: {escape(message)}."
        for (severity, message), runs in shown
    ]
    yield "## Audit"
    yield "\n".join(lines) or "It found nothing more to warn of."
    others = len(rows) - sum(len(runs) for _, runs in shown)
    if others:
        noun = "finding" if len(alike) > MOST_SHOWN else "note"
        yield f"The `_audit` tables have {count(others, f'more {noun}' if serious else noun)}."
