"""The files under `results/` that each part of a study ends in."""

from pathlib import Path

RESULTS = Path("results")
PUBLISHED = RESULTS / "published"
PARTIAL = RESULTS / "partial"
TABLES = {
    "horizon": ("horizon_runs", "horizon_best", "horizon_fit"),
    "variants": ("variants",),
    "oom": ("oom_pairs",),
}
# The published results have no data for these.
DETAIL_TABLES = {"horizon": (), "variants": ("variants_steps",), "oom": ("oom_phases",)}
SECTIONS = tuple(TABLES)


def tables(folder: Path, section: str) -> list[Path]:
    names = TABLES[section] + (DETAIL_TABLES[section] if folder == RESULTS else ())
    return [folder / "tables" / f"{name}.csv" for name in names]


def section_outputs(folder: Path, section: str) -> list[Path]:
    figures = [folder / "figures" / f"{section}.{suffix}" for suffix in ("pdf", "png")]
    return tables(folder, section) + figures


def outputs(part: str) -> list[Path]:
    """A part is a section, the summary, or the published results."""
    if part == "summary":
        return [RESULTS / "summary.md"]
    if part == "published":
        files = [file for section in SECTIONS for file in section_outputs(PUBLISHED, section)]
        return [*files, PUBLISHED / "summary.md"]
    return section_outputs(RESULTS, part)
