"""The files that each part of a study's results ends in.

A part is a kind, the study's summary, or the look of its figures.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trunkline.base.errors import InputError
from trunkline.base.folders import OWN, RESULTS
from trunkline.plan.kind import STAGES, Figure, Kind, TableRule
from trunkline.studies.kinds import KINDS, kind_of

SUMMARY, LOOK = "summary", "figures"
SUMMARY_PAGE = "summary.html"


def _summary_files(folder: Path) -> list[Path]:
    return [folder / "summary.md", folder / "tables" / "reproduction.csv"]


@dataclass(frozen=True)
class Outputs:
    """The files under one study's folder of results."""

    root: Path = RESULTS
    # The parts of the stages that the study has, or had when it last ran.
    of_stages: tuple[str, ...] = ()

    @classmethod
    def of(cls, root: Path, parts: Iterable[str]) -> "Outputs":
        earlier = (path.stem for path in (root / OWN / "current").glob(f"{STAGES}.*.*.json"))
        return cls(root, tuple(dict.fromkeys([*(p for p in parts if p not in KINDS), *earlier])))

    @property
    def kinds(self) -> dict[str, Kind]:
        return KINDS | {part: kind_of(part) for part in self.of_stages}

    @property
    def provenance(self) -> Path:
        return self.root / "tables" / "provenance.csv"

    def folder(self, kind: Kind) -> Path:
        return self.root / kind.subfolder

    def manifest(self, part: str) -> Path:
        """Give the path of the manifest that a part's present files were made from."""
        return self.root / OWN / "current" / f"{part}.json"

    def tables(self, kind: Kind, names: Iterable[str]) -> list[Path]:
        return [self.folder(kind) / "tables" / f"{name}.csv" for name in names]

    def all_tables(self, kinds: Iterable[Kind]) -> list[Path]:
        return [path for kind in kinds for path in self.tables(kind, kind.table_names)]

    def of_step(self, kind: Kind, step: TableRule) -> list[Path]:
        return self.tables(kind, step.tables) + [self.folder(kind) / text for text in step.texts]

    def figure_inputs(self, folder: Path, name: str) -> list[Path]:
        """List the tables that the figure of this name in this folder is drawn from."""
        for kind in self.kinds.values():
            for figure in kind.figures:
                if (self.folder(kind), figure.name) == (folder, name):
                    optional = [t for t in figure.optional_tables if t in kind.table_names]
                    return self.tables(kind, [*figure.tables, *optional])
        raise InputError(f'{folder}: its tables are not enough for the figure "{name}"')

    def _figures(self, kind: Kind, figures: Iterable[Figure]) -> list[Path]:
        folder = self.folder(kind) / "figures"
        return [folder / f"{f.name}.{suffix}" for f in figures for suffix in ("pdf", "png")]

    def of_kind(self, kind: Kind, figures: Iterable[Figure]) -> list[Path]:
        """List all of a kind's files, with these of its figures."""
        files = [path for step in kind.steps for path in self.of_step(kind, step)]
        files += self._figures(kind, figures)
        if kind.stands_alone:
            files += _summary_files(self.folder(kind))
        return files

    def of_part(self, part: str) -> list[Path]:
        """List all the files that a part can have, whatever the study."""
        if part == SUMMARY:
            return [*_summary_files(self.root), self.root / SUMMARY_PAGE, self.provenance]
        if part == LOOK:
            kinds = [kind for kind in self.kinds.values() if not kind.stands_alone]
            figures = [path for kind in kinds for path in self._figures(kind, kind.figures)]
            latex = [path for k in kinds if k.latex for path in self.of_step(k, k.latex)]
            return [*figures, *latex, self.root / SUMMARY_PAGE]
        return self.of_kind(kind_of(part), kind_of(part).figures)
