"""What runs logged beside their loss: an auxiliary loss, and the values of the user's `metrics`.

A run has the values of its whole trunk, so the table keeps only the longest of each configuration
and seed.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.analysis.columns import by_line, compared_columns, tuned_columns
from trunkline.analysis.winners import winning_runs
from trunkline.plan.kind import Stored
from trunkline.spec.recipes import PretrainRecipe
from trunkline.store.query import logged_metrics
from trunkline.store.store import Store
from trunkline.studies.horizon.audit import averaged, read_history

AUX_LOSS = "aux_loss"


def _values(store: Store, identity: str, function: str) -> Iterator[tuple[int, str, Any]]:
    added = read_history(store, identity).get(AUX_LOSS, [])
    for step, value in averaged(pd.Series(added, range(1, len(added) + 1), float), "trunk"):
        yield step, AUX_LOSS, value
    for at, values in (logged_metrics(store, identity, function) or {}).items():
        yield from ((int(at), name, value) for name, value in values.items())


def metrics_table(runs: pd.DataFrame, best: pd.DataFrame, stored: Stored) -> pd.DataFrame:
    assert stored.store
    keys = [*compared_columns(runs), *tuned_columns(runs), "seed"]
    named = {record.identity: (record, names) for record, names in stored.runs}
    lines = (line for _, line in by_line(winning_runs(runs, best)))
    won = {
        key for line in lines for key in line[line["horizon"] == line["horizon"].max()]["identity"]
    }
    rows = []
    longest = runs.sort_values("horizon", kind="stable").drop_duplicates(keys, keep="last")
    for run in longest.sort_index().to_dict("records"):
        record, names = named[run["identity"]]
        cells = run | {"winner": run["identity"] in won}
        values = list(_values(stored.store, run["identity"], names.get("metrics", "")))
        tokens = PretrainRecipe.model_validate(record.recipe).batch_tokens if values else 0
        rows += [
            cells | {"step": s, "tokens": s * tokens, "metric": m, "value": v} for s, m, v in values
        ]
    columns = ["identity", *keys, "horizon", "winner", "step", "tokens", "metric", "value"]
    return pd.DataFrame(rows, columns=columns).astype({"value": float})
