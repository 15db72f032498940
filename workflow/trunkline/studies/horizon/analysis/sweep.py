"""All that follows from a sweep's table of runs."""

import pandas as pd

from trunkline.studies.horizon.analysis.comparison import comparison_table, pooled_table
from trunkline.studies.horizon.analysis.isoflop import isoflop_tables
from trunkline.studies.horizon.analysis.latex import winners_table
from trunkline.studies.horizon.analysis.scaling import fit_table
from trunkline.studies.horizon.analysis.sizes import sizes_table
from trunkline.studies.horizon.analysis.trends import trends_table
from trunkline.studies.horizon.analysis.winners import winners
from trunkline.studies.horizon.columns import ranked
from trunkline.tables.folder import TableFolder


def sweep_tables(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A sweep's winners, their fits, and the comparison of its lines."""
    best = winners(runs)
    return {
        "horizon_best": best,
        "horizon_fit": fit_table(runs, best),
        "horizon_joint_fit": sizes_table(best),
        "horizon_comparison": comparison_table(runs, best),
        "horizon_speedup": pooled_table(runs, best),
        **isoflop_tables(runs, best),
        "horizon_trends": trends_table(runs, best),
    }


def analyse(tables: TableFolder) -> dict[str, pd.DataFrame | str]:
    """The same from a folder's table of runs, with the winners in LaTeX too."""
    runs = ranked(tables("horizon_runs"))
    made = sweep_tables(runs)
    if "partial" in runs:
        made = {name: table.assign(partial=runs["partial"].iloc[0]) for name, table in made.items()}
    return {**made, "tables/horizon_best.tex": winners_table(made["horizon_best"])}
