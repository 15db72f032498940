"""The audit of a sweep: the health of its runs, and how far to trust its winners."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from trunkline.report.audit import audit
from trunkline.report.health import Finding, run_findings
from trunkline.stats.intervals import mean_with_interval
from trunkline.store.store import Store
from trunkline.studies.horizon.analysis.curves import read_history
from trunkline.studies.horizon.analysis.edges import tuned_edges
from trunkline.studies.horizon.analysis.winners import mean_losses, tuning_runs, winning_runs
from trunkline.studies.horizon.columns import (
    by_line,
    compared_columns,
    horizon_words,
    line_label,
    matching,
    ranked,
    tuned_columns,
    unit_in,
)
from trunkline.tables.logs.runs import LoggedRun, Points, assemble, counted

# A sweep tries bad settings on purpose, so in a run that lost, these are only noted.
OF_BAD_SETTINGS = (
    "non_finite",
    "absurd_loss",
    "divergence",
    "spike",
    "no_learning",
    "zero_gradient",
)


def _horizons(values: list[float]) -> str:
    noun = "horizons" if len(values) > 1 else "horizon"
    return f"{noun} {', '.join(map(horizon_words, values))}"


def _runner_up_gaps(stage: pd.DataFrame, tuned: list[str]) -> "pd.Series[float] | None":
    """By seed, how far one horizon's runner-up is behind its winner. None if there is none."""
    scores = mean_losses(stage, tuned)
    if len(scores) < 2:
        return None
    first, second = (
        matching(stage, {name: scores[name].iloc[rank] for name in tuned}).set_index("seed")
        for rank in (0, 1)
    )
    return second["loss"] - first["loss"]


def _line_findings(label: str, line: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    tuned = tuned_columns(line)
    ties, single_seed = [], []
    for winner in best.to_dict("records"):
        horizon = winner["horizon"]
        stage = line[line["horizon"] == horizon]
        gaps = _runner_up_gaps(stage, tuned)
        if gaps is None:
            continue
        gap, low, high = mean_with_interval(gaps)
        if np.isnan(low):
            single_seed.append(horizon)
        elif low <= 0:
            size = f"{gap:.2g} {unit_in(line)}, 95%: {low:.2g} to {high:.2g}"
            ties.append(f"{horizon_words(horizon)} ({size})")
    for name, edges in tuned_edges(line, best).items():
        words = f"the winner has the lowest or highest {name} that was tried at {_horizons(edges)}"
        yield Finding(label, "grid_edge", "warning", words)
    if ties:
        words = f"the runner-up is within seed noise of the winner at horizon {', '.join(ties)}"
        yield Finding(label, "seed_noise", "warning", words)
    if single_seed:
        words = f"one seed cannot tell the winner from the runner-up at {_horizons(single_seed)}"
        yield Finding(label, "seed_noise", "warning", words)


def winner_findings(runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    """Winners that lie at the grid's edge, or that seed noise could have chosen."""
    for names, winners in by_line(best):
        yield from _line_findings(line_label(names), tuning_runs(matching(runs, names)), winners)


def history_run(name: str, store: Store, identity: str) -> LoggedRun:
    """A stored run's log from its first step, with the steps of its trunk."""
    history = read_history(store, identity)
    return assemble(name, {metric: counted(values) for metric, values in history.items()})


def sweep_findings(runs: pd.DataFrame, best: pd.DataFrame, store: Store) -> Iterator[Finding]:
    """The findings in each run's history, among the final losses, and about the winners."""
    won = set(winning_runs(runs, best)["identity"])
    compared = compared_columns(runs)
    varied = [name for name in tuned_columns(runs) if runs[name].nunique() > 1]
    completed = []
    for row in runs.drop_duplicates("identity").to_dict("records"):
        settings = {key: row[key] for key in ("horizon", *varied, "seed")}
        words = (f"{key}={value}" for key, value in settings.items())
        name = " ".join([*(row[key] for key in compared), *words])
        for finding in run_findings(history_run(name, store, row["identity"])):
            lost = row["identity"] not in won and finding.check in OF_BAD_SETTINGS
            yield finding._replace(severity="note") if lost else finding
        if row["status"] == "completed":
            one = np.ones(1, np.int64)
            loss = Points(one, one, np.array([row["loss"]]))
            completed.append(LoggedRun(name, {"val_loss": loss}, settings=settings))
    yield from audit(completed)
    yield from winner_findings(ranked(runs), best)
