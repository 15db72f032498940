"""The files under `results/` that each part of a study ends in."""

from pathlib import Path

from trunkline.base.folders import RESULTS
from trunkline.studies.study import Study

PUBLISHED = RESULTS / "published"
PROVENANCE = RESULTS / "tables" / "provenance.csv"
PARTIAL = RESULTS / "partial"
HORIZON_TABLES = ("runs", "best", "fit", "joint_fit", "comparison", "decisions", "curves", "audit")
OOM_TABLES = ("pairs", "phases", "arms", "boundary", "boundary_trials", "search", "audit")
TABLES = {
    "horizon": tuple(f"horizon_{name}" for name in HORIZON_TABLES),
    "variants": (
        "variants",
        "variants_steps",
        "variants_summary",
        "variants_longest",
        "variants_audit",
    ),
    "finetune": ("finetune", "finetune_steps", "finetune_audit"),
    "oom": tuple(f"oom_{name}" for name in OOM_TABLES),
    "imported": ("imported_runs", "imported_curves", "imported_audit"),
}
SECTIONS = tuple(TABLES)
PUBLISHED_SECTIONS = ("horizon", "variants", "oom")
WINNERS_TEX, SUMMARY_PAGE = Path("tables/horizon_best.tex"), Path("summary.html")
TRAIN_STATS = Path("finetune/train_stats.json")
# Each figure's section.
FIGURES = {
    name: name.partition("_")[0]
    for name in (*SECTIONS, "horizon_lr", "horizon_curves", "horizon_sizes", "variants_curves")
}
# The published results have no data for these.
UNPUBLISHED = {
    *("horizon_decisions", "horizon_curves", "horizon_sizes", *TABLES["oom"][1:]),
    *("variants_steps", "variants_curves", "variants_longest", "variants_audit"),
}


def _exists(folder: Path, name: str) -> bool:
    return folder != PUBLISHED or name not in UNPUBLISHED


def tables(folder: Path, section: str) -> list[Path]:
    return [folder / "tables" / f"{name}.csv" for name in TABLES[section] if _exists(folder, name)]


def section_outputs(folder: Path, section: str) -> list[Path]:
    names = [name for name, own in FIGURES.items() if own == section and _exists(folder, name)]
    figures = [folder / "figures" / f"{name}.{kind}" for name in names for kind in ("pdf", "png")]
    more = {"finetune": [folder / TRAIN_STATS], "horizon": [folder / WINNERS_TEX]}
    return tables(folder, section) + figures + more.get(section, [])


def has_figure(study: Study, name: str) -> bool:
    return name != "horizon_sizes" or bool(study.horizon and len(study.horizon.models or ()) > 1)


def _summary_outputs(folder: Path) -> list[Path]:
    return [folder / "summary.md", folder / "tables" / "reproduction.csv"]


def outputs(part: str) -> list[Path]:
    """A part is a section, the summary, or the published results."""
    if part == "summary":
        return [*_summary_outputs(RESULTS), RESULTS / SUMMARY_PAGE, PROVENANCE]
    if part == "published":
        files = [file for name in PUBLISHED_SECTIONS for file in section_outputs(PUBLISHED, name)]
        return files + _summary_outputs(PUBLISHED)
    return section_outputs(RESULTS, part)
