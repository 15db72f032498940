"""All that follows from a sweep's table of runs."""

import pandas as pd

from trunkline.studies.horizon.analysis.comparison import comparison_table
from trunkline.studies.horizon.analysis.scaling import fit_table
from trunkline.studies.horizon.analysis.sizes import sizes_table
from trunkline.studies.horizon.analysis.winners import winners


def sweep_tables(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {
        "horizon_best": (best := winners(runs)),
        "horizon_fit": fit_table(runs, best),
        "horizon_joint_fit": sizes_table(best),
        "horizon_comparison": comparison_table(runs, best),
    }
