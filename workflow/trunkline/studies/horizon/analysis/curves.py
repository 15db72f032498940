"""Training curves: for each line, the trunk of its last winner, with every decay from it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from trunkline.store.entries import check_entry
from trunkline.store.store import HISTORY_FILE, Store
from trunkline.studies.horizon.analysis.winners import winning_runs
from trunkline.studies.horizon.columns import by_line, compared_columns, matching, tuned_columns

# Each point is the mean over some steps. A short run has fewer.
POINTS = {"trunk": 100, "decay": 8}
FEWEST_STEPS = 10


def read_history(store: Store, identity: str) -> dict[str, Any]:
    """An array for each metric that a stored run logged at every step."""
    path = store.run_path(identity)
    check_entry(path, HISTORY_FILE)
    return load_file(path / HISTORY_FILE)


def _points(losses: "pd.Series[float]", part: str) -> list[tuple[int, float]]:
    """A few points for a stretch of losses, which are indexed by tokens."""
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
        for at, loss in _points(stretch, part if run["fork_tokens"] else "trunk"):
            yield run | {"part": part, "tokens": at, "train_loss": loss}


def curve_table(runs: pd.DataFrame, best: pd.DataFrame, store: Store) -> pd.DataFrame:
    keys = [*compared_columns(runs), *tuned_columns(runs), "seed"]
    rows: list[dict[Any, Any]] = []
    for _, won in by_line(winning_runs(runs, best).dropna(subset="loss")):
        last = won[won["horizon"] == won["horizon"].max()].iloc[0]
        chain = matching(runs, last[keys].to_dict()).dropna(subset="loss")
        for run in chain.to_dict("records"):
            rows += _run_rows(run, store, with_trunk=run["identity"] == last["identity"])
    return pd.DataFrame(rows, columns=[*keys, "horizon", "part", "tokens", "train_loss"])
