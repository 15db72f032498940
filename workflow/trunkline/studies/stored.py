"""From stored runs to a section's tables."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from trunkline.store.store import Named
from trunkline.studies.finetune.tables import finetune_tables
from trunkline.studies.horizon.tables import horizon_tables
from trunkline.studies.oom.tables import oom_tables
from trunkline.studies.variants.tables import variants_tables

MAKERS = {"variants": variants_tables, "finetune": finetune_tables, "oom": oom_tables}


def section_tables(
    section: str, runs: Iterable[Named], decisions: Sequence[dict[str, Any]] = ()
) -> dict[str, pd.DataFrame]:
    return horizon_tables(runs, decisions) if section == "horizon" else MAKERS[section](runs)
