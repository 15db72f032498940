"""A row for each run of a sweep."""

from collections.abc import Iterable

import pandas as pd

from trunkline.store.store import Named
from trunkline.tables.csvfile import whole_where_possible

TUNED = ["lr", "beta1", "beta2"]
COLUMNS = [
    "identity",
    "method",
    "horizon",
    *TUNED,
    "seed",
    "tokens",
    "start_tokens",
    "status",
    "loss",
]


def horizon_tables(runs: Iterable[Named]) -> dict[str, pd.DataFrame]:
    rows = [
        {
            "identity": record.identity,
            **record.recipe,
            **record.recipe["optimizer"],
            **record.result,
        }
        for record, _ in runs
    ]
    table = pd.DataFrame(rows, columns=[*COLUMNS, "passes"])
    table["horizon"] = whole_where_possible(table["horizon"])
    return {"horizon_runs": table.sort_values(["method", "horizon", *TUNED, "seed"])}
