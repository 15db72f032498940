"""The files under `results/` that each part ends in. A part is a kind, or the study's summary."""

from collections.abc import Iterable
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.folders import RESULTS
from trunkline.plan.kind import Figure, Kind, TableRule
from trunkline.studies.kinds import KINDS

SUMMARY = "summary"
SUMMARY_PAGE = "summary.html"
PROVENANCE = RESULTS / "tables" / "provenance.csv"


def tables(kind: Kind, names: Iterable[str]) -> list[Path]:
    return [kind.folder / "tables" / f"{name}.csv" for name in names]


def all_tables(kinds: Iterable[Kind]) -> list[Path]:
    return [path for kind in kinds for path in tables(kind, kind.table_names)]


def step_outputs(kind: Kind, step: TableRule) -> list[Path]:
    return tables(kind, step.tables) + [kind.folder / text for text in step.texts]


def figure_inputs(folder: Path, name: str) -> list[Path]:
    """The tables that the figure of this name in this folder is drawn from."""
    for kind in KINDS.values():
        for figure in kind.figures:
            if (kind.folder, figure.name) == (folder, name):
                optional = [table for table in figure.optional_tables if table in kind.table_names]
                return tables(kind, [*figure.tables, *optional])
    raise InputError(f'{folder}: its tables are not enough for the figure "{name}"')


def _summary_files(folder: Path) -> list[Path]:
    return [folder / "summary.md", folder / "tables" / "reproduction.csv"]


def kind_outputs(kind: Kind, figures: Iterable[Figure]) -> list[Path]:
    """All of a kind's files, with these of its figures."""
    files = [path for step in kind.steps for path in step_outputs(kind, step)]
    for figure in figures:
        files += [kind.folder / "figures" / f"{figure.name}.{suffix}" for suffix in ("pdf", "png")]
    if kind.stands_alone:
        files += _summary_files(kind.folder)
    return files


def outputs(part: str) -> list[Path]:
    """All the files that a part can have, whatever the study."""
    if part == SUMMARY:
        return [*_summary_files(RESULTS), RESULTS / SUMMARY_PAGE, PROVENANCE]
    return kind_outputs(KINDS[part], KINDS[part].figures)
