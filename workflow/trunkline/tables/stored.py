"""From stored runs to a section's tables."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from trunkline.store.store import Named, Store
from trunkline.tables.horizon import horizon_tables
from trunkline.tables.oom import oom_tables
from trunkline.tables.variants import variants_tables

MAKERS = {"horizon": horizon_tables, "variants": variants_tables, "oom": oom_tables}


def stored_runs(manifest: dict[str, Any]) -> Iterator[Named]:
    store = Store(Path(manifest["store"]["path"]))
    for names in manifest["runs"]:
        yield store.read(names["identity"]), names


def section_tables(section: str, runs: Iterable[Named]) -> dict[str, pd.DataFrame]:
    return MAKERS[section](runs)
