"""A sweep's audit and its training curves, both made from the runs' stored histories.

The audit checks each run's history, the final losses against each other, and whether a winner lies
at the grid's edge or within seed noise of the runner-up. The table of curves has, for each line,
the trunk of its last winner with every decay from it, averaged down to a few points.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from trunkline.analysis.columns import (
    by_line,
    compared_columns,
    horizon_words,
    line_label,
    matching,
    ranked,
    tuned_columns,
    unit_in,
)
from trunkline.analysis.winners import tuned_edges, tuning_runs, winning_runs
from trunkline.importing.logs.runs import LoggedRun, Points, assemble, counted
from trunkline.report.audit import audit
from trunkline.report.health import Finding, run_findings
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.entries import check_entry
from trunkline.store.store import HISTORY_FILE, Store
from trunkline.sweep.verdicts import verdict_of

# The most points for each part of a curve. Each is a mean over steps, so a short run has fewer.
POINTS = {"trunk": 100, "decay": 8}
FEWEST_STEPS = 10


def read_history(store: Store, identity: str) -> dict[str, Any]:
    """Load an array for each metric that a stored run logged at every step."""
    path = store.run_path(identity)
    check_entry(path, HISTORY_FILE)
    return load_file(path / HISTORY_FILE)


def averaged(losses: "pd.Series[float]", part: str) -> list[tuple[int, float]]:
    """Average a stretch of losses, which are indexed by tokens, into a few points."""
    count = max(1, min(POINTS[part], len(losses) // FEWEST_STEPS))
    means = losses.groupby(np.arange(len(losses)) * count // max(1, len(losses)))
    return [(round(np.mean(steps.index)), float(steps.mean())) for _, steps in means]


def _run_rows(run: dict[Any, Any], store: Store, with_trunk: bool) -> Iterator[dict[Any, Any]]:
    history = read_history(store, run["identity"])["loss"]
    if not len(history):
        return
    tokens = np.arange(1, len(history) + 1) * (run["tokens"] // len(history))
    losses = pd.Series(history, tokens, float)
    parts = {"trunk": losses[tokens <= run["fork_tokens"]]} if with_trunk else {}
    parts["decay"] = losses[tokens > run["fork_tokens"]]
    for part, stretch in parts.items():
        # A cosine run is all decay, so that gets as many points as a trunk.
        for at, loss in averaged(stretch, part if run["fork_tokens"] else "trunk"):
            yield run | {"part": part, "tokens": at, "train_loss": loss}


def curve_table(runs: pd.DataFrame, best: pd.DataFrame, store: Store) -> pd.DataFrame:
    """Make `horizon_curves`: the trunk of each line's last winner, and each decay from it."""
    keys = [*compared_columns(runs), *tuned_columns(runs), "seed"]
    rows: list[dict[Any, Any]] = []
    for _, won in by_line(winning_runs(runs, best).dropna(subset="loss")):
        last = won[won["horizon"] == won["horizon"].max()].iloc[0]
        chain = matching(runs, last[keys].to_dict()).dropna(subset="loss")
        for run in chain.to_dict("records"):
            rows += _run_rows(run, store, with_trunk=run["identity"] == last["identity"])
    return pd.DataFrame(rows, columns=[*keys, "horizon", "part", "tokens", "train_loss"])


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


def _line_findings(label: str, line: pd.DataFrame, best: pd.DataFrame) -> Iterator[Finding]:
    ties, single_seed = [], []
    for winner in best.dropna(subset="lead").to_dict("records"):
        if np.isnan(winner["lead_low"]):
            single_seed.append(winner["horizon"])
        elif verdict_of(winner["lead_low"], winner["lead_high"]) == "undecided":
            size = f"{winner['lead']:.2g} {unit_in(line)}".strip()
            size += f", 95%: {winner['lead_low']:.2g} to {winner['lead_high']:.2g}"
            ties.append(f"{horizon_words(winner['horizon'])} ({size})")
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
    """Find winners that lie at the grid's edge, or that seed noise could have chosen."""
    for names, winners in by_line(best):
        yield from _line_findings(line_label(names), tuning_runs(matching(runs, names)), winners)


def history_run(name: str, store: Store, identity: str) -> LoggedRun:
    """Read a stored run's log from its first step, with the steps of its trunk."""
    history, recipe = read_history(store, identity), store.read(identity).recipe
    run = assemble(name, {metric: counted(values) for metric, values in history.items()})
    if "decay_data" in recipe:
        run.mix_changes_after = PretrainRecipe.model_validate(recipe).rates.fork
    return run


def sweep_findings(runs: pd.DataFrame, best: pd.DataFrame, store: Store) -> Iterator[Finding]:
    """Check each run's history, the final losses against each other, and the winners."""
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
