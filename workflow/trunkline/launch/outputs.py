"""The files that each part of a study's results ends in.

A part is a kind, the study's summary, or the look of its figures.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.folders import OWN, RESULTS
from trunkline.plan.kind import Figure, Kind, TableRule
from trunkline.studies.kinds import KINDS

SUMMARY, LOOK = "summary", "figures"
SUMMARY_PAGE = "summary.html"


def _summary_files(folder: Path) -> list[Path]:
    return [folder / "summary.md", folder / "tables" / "reproduction.csv"]


@dataclass(frozen=True)
class Outputs:
    """The files under one study's folder of results."""

    root: Path = RESULTS

    @property
    def provenance(self) -> Path:
        return self.root / "tables" / "provenance.csv"

    def folder(self, kind: Kind) -> Path:
        return self.root / kind.folder.relative_to(RESULTS)

    def manifest(self, part: str) -> Path:
        """Where the manifest lies that a part's present files were made from."""
        return self.root / OWN / "current" / f"{part}.json"

    def tables(self, kind: Kind, names: Iterable[str]) -> list[Path]:
        return [self.folder(kind) / "tables" / f"{name}.csv" for name in names]

    def all_tables(self, kinds: Iterable[Kind]) -> list[Path]:
        return [path for kind in kinds for path in self.tables(kind, kind.table_names)]

    def of_step(self, kind: Kind, step: TableRule) -> list[Path]:
        return self.tables(kind, step.tables) + [self.folder(kind) / text for text in step.texts]

    def figure_inputs(self, folder: Path, name: str) -> list[Path]:
        """The tables that the figure of this name in this folder is drawn from."""
        for kind in KINDS.values():
            for figure in kind.figures:
                if (self.folder(kind), figure.name) == (folder, name):
                    optional = [t for t in figure.optional_tables if t in kind.table_names]
                    return self.tables(kind, [*figure.tables, *optional])
        raise InputError(f'{folder}: its tables are not enough for the figure "{name}"')

    def _figures(self, kind: Kind, figures: Iterable[Figure]) -> list[Path]:
        folder = self.folder(kind) / "figures"
        return [folder / f"{f.name}.{suffix}" for f in figures for suffix in ("pdf", "png")]

    def of_kind(self, kind: Kind, figures: Iterable[Figure]) -> list[Path]:
        """All of a kind's files, with these of its figures."""
        files = [path for step in kind.steps for path in self.of_step(kind, step)]
        files += self._figures(kind, figures)
        if kind.stands_alone:
            files += _summary_files(self.folder(kind))
        return files

    def of_part(self, part: str) -> list[Path]:
        """All the files that a part can have, whatever the study."""
        if part == SUMMARY:
            return [*_summary_files(self.root), self.root / SUMMARY_PAGE, self.provenance]
        if part == LOOK:
            kinds = (kind for kind in KINDS.values() if not kind.stands_alone)
            figures = [path for kind in kinds for path in self._figures(kind, kind.figures)]
            return [*figures, self.root / SUMMARY_PAGE]
        return self.of_kind(KINDS[part], KINDS[part].figures)
