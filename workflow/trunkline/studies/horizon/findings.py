"""The tables that follow from a sweep's table of runs: winners, fits and comparisons.

`analysis/` computes each of them, and none needs the store, so the published results go through
here too. The winners and the comparison are also set in LaTeX.
"""

import pandas as pd

from trunkline.analysis.columns import ranked
from trunkline.analysis.comparison import comparison_table, pooled_table
from trunkline.analysis.isoflop import isoflop_tables
from trunkline.analysis.scaling import fit_table
from trunkline.analysis.sizes import sizes_table
from trunkline.analysis.trends import trends_table
from trunkline.analysis.winners import winners
from trunkline.report import latex
from trunkline.studies.horizon.words import PretrainingReport
from trunkline.tables.folder import TableFolder


def sweep_tables(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Make the tables of a sweep's winners, their fits, and the comparison of its lines."""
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


def analyse(tables: TableFolder) -> dict[str, pd.DataFrame]:
    """Make a sweep's tables from a folder's table of runs."""
    runs = ranked(tables("horizon_runs"))
    made = sweep_tables(runs)
    if "partial" in runs:
        made = {name: table.assign(partial=runs["partial"].iloc[0]) for name, table in made.items()}
    return made


def typeset(tables: TableFolder, labels: latex.Labels) -> dict[str, str]:
    return {
        "tables/horizon_best.tex": latex.winners_table(tables("horizon_best"), labels),
        "tables/horizon_comparison.tex": latex.comparison_table(PretrainingReport(tables), labels),
    }
