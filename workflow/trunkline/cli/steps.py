"""The steps from the store to the figures. Each works in one folder of results."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline.base.startup import large_imports
from trunkline.launch.outputs import PUBLISHED_SECTIONS, SUMMARY_PAGE, TRAIN_STATS, WINNERS_TEX
from trunkline.store.entries import write_json
from trunkline.store.store import Named, Record, Store
from trunkline.store.train_stats import train_stats

if TYPE_CHECKING:
    import pandas as pd


def read(folder: Path, name: str) -> "pd.DataFrame":
    from trunkline.tables.csvfile import read_table

    return read_table(folder / "tables" / f"{name}.csv")


def write(folder: Path, tables: "dict[str, pd.DataFrame]") -> None:
    from trunkline.tables.csvfile import write_table

    for name, table in tables.items():
        write_table(table, folder / "tables" / f"{name}.csv")


def write_summary(
    folder: Path, title: str, preface: str, sections: list[str], closing: Iterable[str] = ()
) -> None:
    from trunkline.studies.summary import summary

    text = summary(title, preface, sections, lambda name: read(folder, name), closing)
    (folder / "summary.md").write_text(text, encoding="utf-8")


def stored_tables(
    section: str, store: Store, runs: list[Named], decisions: list[dict[str, Any]]
) -> "dict[str, pd.DataFrame]":
    from trunkline.studies.audit import arm_findings, findings_table, sweep_findings
    from trunkline.studies.stored import section_tables

    tables, findings = section_tables(section, runs, decisions), arm_findings(runs)
    if section == "horizon":
        from trunkline.studies.horizon.analysis.curves import curve_table
        from trunkline.studies.horizon.analysis.winners import winners

        sweep = tables["horizon_runs"]
        tables["horizon_curves"] = curve_table(sweep, best := winners(sweep), store)
        findings = sweep_findings(sweep, best, store)
    if section == "variants":
        from trunkline.studies.variants.words import by_variant

        tables["variants_summary"] = by_variant(tables["variants"])
    return tables | {f"{section}_audit": findings_table(findings)}


@large_imports()
def tabulate(manifest: Path, folder: Path) -> None:
    """Write the tables of the part that a manifest describes."""
    if manifest.stem == "published":
        from trunkline.studies.audit import findings_table, winner_findings
        from trunkline.studies.horizon.analysis.winners import winners
        from trunkline.studies.published.tables import published_tables
        from trunkline.studies.variants.words import by_variant

        tables = published_tables()
        sweep = tables["horizon_runs"]
        tables["horizon_audit"] = findings_table(winner_findings(sweep, winners(sweep)))
        write(folder, tables | {"variants_summary": by_variant(tables["variants"])})
        return
    part = json.loads(manifest.read_text())
    from trunkline.tables.imported import imported_runs, with_imported

    listed = imported_runs(part.get("imports", ()))
    if manifest.stem == "imported":
        from trunkline.studies.imported.words import imported_tables

        write(folder, imported_tables(listed))
        return
    store = Store(Path(part["store"]["path"]))
    runs = [(store.read(names["identity"]), names) for names in part["runs"]]
    tables = stored_tables(manifest.stem, store, runs, part["decisions"])
    if manifest.stem == "horizon":
        tables["horizon_runs"] = with_imported(tables["horizon_runs"], listed)
    write(folder, tables)
    if manifest.stem == "finetune":
        write_json(folder / TRAIN_STATS, train_stats(runs[0][0], runs[0][1]["base"]))


@large_imports()
def analyse(folder: Path) -> None:
    """Find a sweep's winners, fit them, and compare its lines."""
    from trunkline.studies.horizon.analysis.latex import winners_table
    from trunkline.studies.horizon.analysis.sweep import sweep_tables

    runs = read(folder, "horizon_runs")
    mark = {"partial": runs["partial"].iloc[0]} if "partial" in runs else {}
    write(folder, tables := {name: own.assign(**mark) for name, own in sweep_tables(runs).items()})
    (folder / WINNERS_TEX).write_text(winners_table(tables["horizon_best"]), encoding="utf-8")


@large_imports()
def draw(name: str, folder: Path) -> None:
    """Draw one figure."""
    from trunkline.studies.catalogue import draw_figure

    draw_figure(name, folder, lambda table: read(folder, table))


@large_imports()
def summarize(manifest: Path, folder: Path) -> None:
    """Write the findings in sentences, and set them beside the published ones."""
    from trunkline.report.provenance import provenance_table
    from trunkline.studies.published.reproduction import reproduction_section, reproduction_table
    from trunkline.studies.summary import CREDIT, DEMONSTRATION, provenance_section

    title, preface, sections = "Published results", CREDIT, list(PUBLISHED_SECTIONS)
    records: dict[str, Iterable[Record]] = {}
    if manifest.stem != "published":
        study = json.loads(manifest.read_text())
        title, sections = "Results", list(study["sections"])
        preface = DEMONSTRATION if study["demonstration"] else ""
        store = Store(Path(study["store"]))
        records = {name: map(store.read, keys) for name, keys in study["identities"].items()}
    made = provenance_table(records)
    claims = reproduction_table(sections, lambda name: read(folder, name))
    write(
        folder,
        {"reproduction": claims} | ({} if manifest.stem == "published" else {"provenance": made}),
    )
    closing = () if manifest.stem == "published" else reproduction_section(claims)
    write_summary(folder, title, preface, sections, [*closing, *provenance_section(made)])


def page(folder: Path, figures: list[Path]) -> None:
    """Write the summary with its figures as one HTML page."""
    from trunkline.report.page import page as html
    from trunkline.studies.captions import CAPTIONS

    captions: dict[str, dict[str, str]] = {}
    for figure in figures:
        captions.setdefault(figure.stem.partition("_")[0], {})[figure.stem] = CAPTIONS[figure.stem]
    text = html(folder, captions)
    (folder / SUMMARY_PAGE).write_text(text, encoding="utf-8")
