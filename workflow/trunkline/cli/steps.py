"""The steps from the store to the figures. Each works in one folder of results."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from trunkline.startup import large_imports

if TYPE_CHECKING:
    import pandas as pd


def read(folder: Path, name: str) -> "pd.DataFrame":
    from trunkline.tables.csvfile import read_table

    return read_table(folder / "tables" / f"{name}.csv")


def write(folder: Path, tables: "dict[str, pd.DataFrame]") -> None:
    from trunkline.tables.csvfile import write_table

    for name, table in tables.items():
        write_table(table, folder / "tables" / f"{name}.csv")


def write_summary(folder: Path, title: str, preface: str, sections: list[str]) -> None:
    from trunkline.analysis.summary import summary

    text = summary(title, preface, sections, lambda name: read(folder, name))
    (folder / "summary.md").write_text(text, encoding="utf-8")


@large_imports()
def tabulate(manifest: Path, folder: Path) -> None:
    """Write the tables of the part that a manifest describes."""
    from trunkline.tables.published import published_tables
    from trunkline.tables.stored import section_tables, stored_runs

    if manifest.stem == "published":
        write(folder, published_tables())
    else:
        write(folder, section_tables(manifest.stem, stored_runs(json.loads(manifest.read_text()))))


@large_imports()
def analyse(folder: Path) -> None:
    """Find a sweep's winners, and fit them."""
    from trunkline.analysis.scaling import fit_table
    from trunkline.analysis.winners import winners

    runs = read(folder, "horizon_runs")
    best = winners(runs)
    mark = {"partial": runs["partial"].iloc[0]} if "partial" in runs else {}
    tables = {"horizon_best": best, "horizon_fit": fit_table(runs, best)}
    write(folder, {name: table.assign(**mark) for name, table in tables.items()})


@large_imports()
def draw(section: str, folder: Path) -> None:
    """Draw a section's figure."""
    stem = folder / "figures" / section
    if section == "horizon":
        from trunkline.figures.horizon import draw_horizon

        draw_horizon(read(folder, "horizon_runs"), read(folder, "horizon_best"), stem)
    elif section == "variants":
        from trunkline.figures.variants import draw_variants

        draw_variants(read(folder, "variants"), stem)
    else:
        from trunkline.figures.oom import draw_oom

        measured = (folder / "tables" / "oom_phases.csv").exists()
        draw_oom(read(folder, "oom_pairs"), read(folder, "oom_phases") if measured else None, stem)


@large_imports()
def summarize(manifest: Path, folder: Path) -> None:
    """Write the findings in sentences."""
    from trunkline.analysis.summary import CREDIT, DEMONSTRATION, SECTIONS

    if manifest.stem == "published":
        write_summary(folder, "Published results", CREDIT, list(SECTIONS))
    else:
        study = json.loads(manifest.read_text())
        preface = DEMONSTRATION if study["demonstration"] else ""
        write_summary(folder, "Results", preface, list(study["sections"]))
