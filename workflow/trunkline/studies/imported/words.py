"""What a study's results say of the outside runs that it lists."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from trunkline.report.audit import audit, overview
from trunkline.report.prose import Tables, count, escape, number, table
from trunkline.studies.audit import findings_table
from trunkline.tables.csvfile import MARK
from trunkline.tables.imported import Listed, sweep_rows
from trunkline.tables.logs.runs import LoggedRun
from trunkline.tables.logs.tidy import drawn_curves

MOST_SHOWN = 20


def _row(entry: dict[str, Any], run: LoggedRun) -> dict[str, Any]:
    final = next(sweep_rows([(entry, run)]), {})
    row = {"name": entry["name"], **overview(run), "tokens": final.get("tokens")}
    if final and run.settings is not None:
        # A row in a list of runs has a result, and no curve.
        row |= {"last_step": run.last_step or None, "tail_loss": None, "val_loss": final["loss"]}
    return row


def imported_tables(listed: Sequence[Listed]) -> dict[str, pd.DataFrame]:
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


def imported_section(tables: Tables) -> Iterator[str]:
    runs = tables("imported_runs")
    yield "## Imported runs"
    yield (
        f"The study lists {count(len(runs), 'run')} from elsewhere. Trunkline has not checked "
        "their recipes, data or tokenizers, so they enter no winner, fit or comparison."
    )
    yield table(
        ["run", "last step", "tokens", "mean of the last losses", "validation loss"],
        (
            [escape(row["run"]), *(number(row[key], ",.0f") for key in ("last_step", "tokens"))]
            + [number(row[key], ".4f") for key in ("tail_loss", "val_loss")]
            for row in runs.head(MOST_SHOWN).to_dict("records")
        ),
    )
    if len(runs) > MOST_SHOWN:
        yield f"`imported_runs.csv` has the other {len(runs) - MOST_SHOWN:,}."
    if lacking := int(runs["tokens"].isna().sum()):
        yield (
            f"- A sweep's table and figure leave out {count(lacking, 'run')} without both a "
            "validation loss and a count of tokens, which `tokens_per_step` can supply."
        )
