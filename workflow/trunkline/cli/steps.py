"""The steps from the store to the figures. Each works in one folder of results."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from trunkline.startup import large_imports

if TYPE_CHECKING:
    import pandas as pd


def _read(folder: Path, name: str) -> "pd.DataFrame":
    from trunkline.tables.csvfile import read_table

    return read_table(folder / "tables" / f"{name}.csv")


def _write(folder: Path, tables: "dict[str, pd.DataFrame]") -> None:
    from trunkline.tables.csvfile import write_table

    for name, table in tables.items():
        write_table(table, folder / "tables" / f"{name}.csv")


@large_imports()
def tabulate(manifest: Path, folder: Path) -> None:
    """Write the tables of the part that a manifest describes."""
    from trunkline.tables import horizon, oom, published, stored, variants

    if manifest.stem == "published":
        _write(folder, published.published_tables())
        return
    makers = {
        "horizon": horizon.horizon_tables,
        "variants": variants.variants_tables,
        "oom": oom.oom_tables,
    }
    _write(folder, makers[manifest.stem](stored.stored_runs(json.loads(manifest.read_text()))))


@large_imports()
def analyse(folder: Path) -> None:
    """Find a sweep's winners, and fit them."""
    from trunkline.analysis.scaling import fit_table
    from trunkline.analysis.winners import winners

    runs = _read(folder, "horizon_runs")
    best = winners(runs)
    _write(folder, {"horizon_best": best, "horizon_fit": fit_table(runs, best)})


@large_imports()
def draw(section: str, folder: Path) -> None:
    """Draw a section's figure."""
    stem = folder / "figures" / section
    if section == "horizon":
        from trunkline.figures.horizon import draw_horizon

        draw_horizon(_read(folder, "horizon_runs"), _read(folder, "horizon_best"), stem)
    elif section == "variants":
        from trunkline.figures.variants import draw_variants

        draw_variants(_read(folder, "variants"), stem)
    else:
        from trunkline.figures.oom import draw_oom

        measured = (folder / "tables" / "oom_phases.csv").exists()
        draw_oom(
            _read(folder, "oom_pairs"), _read(folder, "oom_phases") if measured else None, stem
        )


@large_imports()
def summarize(manifest: Path, folder: Path) -> None:
    """Write the findings in sentences."""
    from trunkline.analysis.summary import CREDIT, DEMONSTRATION, SECTIONS, summary

    if manifest.stem == "published":
        title, preface, sections = "Published results", CREDIT, list(SECTIONS)
    else:
        study = json.loads(manifest.read_text())
        title, sections = "Results", list(study["sections"])
        preface = DEMONSTRATION if study["demonstration"] else ""
    text = summary(title, preface, sections, lambda name: _read(folder, name))
    (folder / "summary.md").write_text(text, encoding="utf-8")
