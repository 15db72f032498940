"""Which tables each figure of the results is drawn from."""

from pathlib import Path

import pandas as pd

from trunkline.report.prose import Tables, if_there
from trunkline.report.style import shorten
from trunkline.tables.csvfile import MARK, read_table


def draw_figure(name: str, folder: Path, tables: Tables) -> None:
    """Imports only what that figure needs, since each is a process of its own."""
    stem = folder / "figures" / name

    def optional(table: str) -> pd.DataFrame | None:
        return if_there(tables, table)

    if name == "horizon":
        from trunkline.studies.horizon.figures import draw_horizon

        runs = tables("horizon_runs")
        outside = (
            read_table(folder / "tables/horizon_runs.csv", True) if "imported" in runs else None
        )
        draw_horizon(runs, tables("horizon_best"), stem, outside)
    elif name == "horizon_lr":
        from trunkline.studies.horizon.figures_rates import draw_rates

        draw_rates(tables("horizon_runs"), tables("horizon_best"), stem)
    elif name == "horizon_curves":
        from trunkline.studies.horizon.figures_curves import draw_curves

        draw_curves(tables("horizon_runs"), tables("horizon_curves"), stem)
    elif name == "horizon_sizes":
        from trunkline.studies.horizon.analysis.sizes import sizes
        from trunkline.studies.horizon.figures_sizes import draw_sizes

        draw_sizes(sizes(tables("horizon_best")), stem, tables("horizon_runs"))
    elif name == "variants":
        from trunkline.studies.variants.figures import draw_variants

        draw_variants(tables("variants"), stem, optional("variants_longest"))
    elif name == "variants_curves":
        from trunkline.studies.finetune.figures import draw_variant_curves

        draw_variant_curves(tables("variants"), tables("variants_steps"), stem)
    elif name == "imported":
        from trunkline.report.log_figure import draw_logs

        curves = tables("imported_curves").rename(columns={"step": "x"})
        draw_logs(curves.assign(run=curves["run"].map(lambda run: shorten(run, 48) + MARK)), stem)
    elif name == "finetune":
        from trunkline.studies.finetune.figures import draw_finetune

        draw_finetune(tables("finetune"), tables("finetune_steps"), stem)
    else:
        from trunkline.studies.oom.figures import draw_oom
        from trunkline.studies.oom.figures_searches import search_parts

        found = (optional(f"oom_{part}") for part in ("boundary", "boundary_trials", "search"))
        searched = [table for table in found if table is not None]
        parts = list(search_parts(*searched)) if searched else []
        marked = max(searched, key=len, default=None)
        draw_oom(tables("oom_pairs"), optional("oom_phases"), stem, parts, marked)
