"""The audit of a study's own runs, and its part of the summary."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from trunkline.report.audit import SEVERITIES, audit
from trunkline.report.health import Finding, run_findings
from trunkline.report.prose import Tables, count, escape, if_there
from trunkline.stats.intervals import mean_with_interval
from trunkline.store.entries import check_entry
from trunkline.store.steplog import SERIES
from trunkline.store.store import HISTORY_FILE, Named, Store
from trunkline.studies.horizon.analysis.winners import mean_losses, tuning_runs, winning_runs
from trunkline.studies.horizon.tables import (
    by_line,
    compared_columns,
    line_label,
    matching,
    tuned_columns,
)
from trunkline.studies.oom.tables import ARMS
from trunkline.tables.logs.runs import LoggedRun, Points, assemble, counted

MOST_SHOWN = 20
# A sweep tries bad settings on purpose, so in a run that lost, these are only noted.
OF_BAD_SETTINGS = ("non_finite", "absurd_loss", "divergence", "spike", "no_learning")


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    ordered = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    return pd.DataFrame(ordered, columns=list(Finding._fields))


def _horizons(values: list[float]) -> str:
    return f"horizon{'s' * (len(values) > 1)} {', '.join(f'{value:g}' for value in values)}"


def winner_findings(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    tuned = tuned_columns(runs)
    for names, won in by_line(best):
        label, line = line_label(names), tuning_runs(matching(runs, names))
        edges, ties, lone = [], [], []
        for winner in won.to_dict("records"):
            stage = line[line["horizon"] == (horizon := winner["horizon"])]
            edges += [horizon] * bool(winner["at_grid_edge"] and stage["lr"].nunique() > 1)
            if len(scores := mean_losses(stage, tuned)) < 2:
                continue
            first, second = (
                matching(stage, {name: scores[name].iloc[at] for name in tuned}).set_index("seed")
                for at in (0, 1)
            )
            gap, low, high = mean_with_interval(second["loss"] - first["loss"])
            lone += [horizon] * bool(np.isnan(low))
            ties += [f"{horizon:g} ({gap:.2g} nats, 95%: {low:.2g} to {high:.2g})"] * bool(low <= 0)
        if edges:
            words = f"the winner has the lowest or highest lr that was tried at {_horizons(edges)}"
            yield Finding(label, "grid_edge", "warning", words)
        if ties:
            words = f"the runner-up is within seed noise of the winner at horizon {', '.join(ties)}"
            yield Finding(label, "seed_noise", "warning", words)
        if lone:
            words = f"one seed cannot tell the winner from the runner-up at {_horizons(lone)}"
            yield Finding(label, "seed_noise", "warning", words)


def sweep_findings(runs: pd.DataFrame, best: pd.DataFrame, store: Store) -> Iterator[Finding]:
    won, rows = set(winning_runs(runs, best)["identity"]), []
    varied = [name for name in tuned_columns(runs) if runs[name].nunique() > 1]
    for row in runs.drop_duplicates("identity").to_dict("records"):
        settings = {key: row[key] for key in ("horizon", *varied, "seed")}
        words = (f"{key}={value}" for key, value in settings.items())
        name = " ".join([*(row[key] for key in compared_columns(runs)), *words])
        check_entry(path := store.run_path(row["identity"]), HISTORY_FILE)
        history = {key: counted(own) for key, own in load_file(path / HISTORY_FILE).items()}
        for finding in run_findings(assemble(name, history)):
            lost = row["identity"] not in won and finding.check in OF_BAD_SETTINGS
            yield finding._replace(severity="note") if lost else finding
        if row["status"] == "completed":
            loss = Points(one := np.ones(1, np.int64), one, np.array([row["loss"]]))
            rows.append(LoggedRun(name, {"val_loss": loss}, settings=settings))
    yield from audit(rows)
    yield from winner_findings(runs, best)


def _logged(name: str, result: dict[str, Any]) -> LoggedRun:
    keys = {key: SERIES[key] for key in ("loss", "grad_norm", "lr")} | {"reward": "rewards"}
    return assemble(name, {key: counted(result[own]) for key, own in keys.items() if own in result})


def arm_findings(runs: Iterable[Named]) -> Iterator[Finding]:
    """Each arm alone, since a pair's arms are meant to be equal."""
    for record, names in runs:
        if record.recipe["kind"] == "finetune":
            yield from run_findings(_logged(names["base"], record.result))
        elif record.recipe["kind"] == "pair":
            label = names.get("variant") or names["configuration"]
            for word, arm in ({"a": "a", "b": "b"} if "variant" in names else ARMS).items():
                name = f"{label} seed={record.recipe[arm]['seed']}, arm {word}"
                yield from run_findings(_logged(name, record.result[arm]))


def audit_section(sections: Iterable[str], tables: Tables) -> Iterator[str]:
    found = {name: if_there(tables, f"{name}_audit") for name in sections}
    rows = [row for own in found.values() if own is not None for row in own.to_dict("records")]
    if all(own is None for own in found.values()):
        return
    serious = sorted(
        (row for row in rows if row["severity"] != "note"), key=lambda row: row["severity"]
    )
    yield "## Audit"
    yield (
        "\n".join(
            f"- **{row['severity'].capitalize()}.** {escape(row['run'])}: {escape(row['message'])}."
            for row in serious[:MOST_SHOWN]
        )
        or "It found no error and no warning."
    )
    if more := len(rows) - len(serious[:MOST_SHOWN]):
        kind = "finding" if len(serious) > MOST_SHOWN else "note"
        yield f"The `_audit` tables have {count(more, f'more {kind}' if serious else kind)}."
