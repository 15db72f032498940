"""Training curves: for each line, the trunk of its last winner, with every decay from it."""

import numpy as np
import pandas as pd
from safetensors.numpy import load_file

from trunkline.store.entries import check_entry
from trunkline.store.store import HISTORY_FILE, Store
from trunkline.studies.horizon.analysis.winners import winning_runs
from trunkline.studies.horizon.tables import by_line, compared_columns, matching, tuned_columns

# Each point is the mean over some steps. A short run has fewer.
POINTS = {"trunk": 100, "decay": 8}
FEWEST_STEPS = 10


def _points(losses: "pd.Series[float]", part: str) -> list[tuple[int, float]]:
    count = max(1, min(POINTS[part], len(losses) // FEWEST_STEPS))
    means = losses.groupby(np.arange(len(losses)) * count // max(1, len(losses)))
    return [(round(np.mean(steps.index)), float(steps.mean())) for _, steps in means]


def curve_table(runs: pd.DataFrame, best: pd.DataFrame, store: Store) -> pd.DataFrame:
    rows, keys = [], [*compared_columns(runs), *tuned_columns(runs), "seed"]
    for _, won in by_line(winning_runs(runs, best).dropna(subset="loss")):
        last = won[won["horizon"] == won["horizon"].max()].iloc[0]
        chain = matching(runs, last[keys].to_dict()).dropna(subset="loss")
        for run in chain.to_dict("records"):
            check_entry(path := store.run_path(run["identity"]), HISTORY_FILE)
            if not len(history := load_file(path / HISTORY_FILE)["loss"]):
                continue
            tokens = np.arange(1, len(history) + 1) * (run["tokens"] // len(history))
            losses = pd.Series(history, tokens, float)
            parts = {"decay": losses[tokens > run["fork_tokens"]]}
            if run["identity"] == last["identity"]:
                parts = {"trunk": losses[tokens <= run["fork_tokens"]]} | parts
            for part, own in parts.items():
                # A cosine run is all decay.
                for at, loss in _points(own, part if run["fork_tokens"] else "trunk"):
                    rows.append(run | {"part": part, "tokens": at, "train_loss": loss})
    return pd.DataFrame(rows, columns=[*keys, "horizon", "part", "tokens", "train_loss"])
