"""The tables and the figure of the outside runs that a study lists.

Their logs are read into a row for each run, the points of their loss curves, and an audit. Runs are
audited against each other only within one entry. The figure shows the curves.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trunkline.importing.imported import Listed, imported_runs, sweep_rows
from trunkline.importing.logs.runs import LoggedRun
from trunkline.importing.logs.tidy import drawn_curves
from trunkline.plan.kind import Stored
from trunkline.report.audit import audit, overview
from trunkline.report.findings import findings_table
from trunkline.report.log_figure import draw_logs
from trunkline.report.venue import shown
from trunkline.tables.csvfile import MARK
from trunkline.tables.folder import TableFolder


def _row(entry: dict[str, Any], run: LoggedRun) -> dict[str, Any]:
    final = next(sweep_rows([(entry, run)]), {})
    row = {"name": entry["name"], **overview(run), "tokens": final.get("tokens")}
    if final and run.settings is not None:
        # A row in a list of runs has a result, and no curve.
        row |= {"last_step": run.last_step or None, "tail_loss": None, "val_loss": final["loss"]}
    return row


def listed_tables(listed: Sequence[Listed]) -> dict[str, pd.DataFrame]:
    runs = [run for _, run in listed]
    rows = pd.DataFrame([_row(entry, run) for entry, run in listed])
    curves = drawn_curves([run for run in runs if run.settings is None])
    # Two entries need not have been meant to last equally long, or to pair up.
    entries = dict.fromkeys(entry["name"] for entry, _ in listed)
    groups = ([run for entry, run in listed if entry["name"] == name] for name in entries)
    findings = (finding for group in groups for finding in audit(group))
    return {
        "imported_runs": rows.astype({"tokens": "Int64", "last_step": "Int64"}),
        "imported_curves": curves.rename(columns={"x": "step"}),
        "imported_audit": findings_table(f._replace(run=f.run + MARK) for f in findings),
    }


def imported_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    return listed_tables(imported_runs(stored.inputs["imported"]))


def imported_figure(tables: TableFolder, stem: Path) -> None:
    curves = tables("imported_curves").rename(columns={"step": "x"})
    draw_logs(curves.assign(run=curves["run"].map(lambda run: shown(run) + MARK)), stem)
