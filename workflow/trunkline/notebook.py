"""A study's results, for a notebook."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from pydantic import ValidationError

from trunkline.analysis.columns import ranked
from trunkline.analysis.scaling import Scaling, scalings
from trunkline.analysis.sizes import Sizes, sizes
from trunkline.base.errors import InputError, warn
from trunkline.base.folders import typed_path
from trunkline.launch.outdated import NOTICE
from trunkline.spec.base import unknown_key
from trunkline.spec.figures import FigureOptions
from trunkline.studies.kinds import FIGURES
from trunkline.studies.results import as_object, figure_options
from trunkline.tables.csvfile import read_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Results(Mapping[str, pd.DataFrame]):
    """Each table by its name, as `results["horizon_best"]`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        given = typed_path(folder).absolute()
        self.folder = given / "results" if (given / "results").is_dir() else given
        if not len(self):
            raise InputError(f"{self.folder}: it has no tables. Run the study first.")
        notice = self.folder / NOTICE
        if notice.exists():
            warn(f"some of these results are outdated: see {notice}")

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(path.stem for path in self.folder.glob("tables/*.csv")))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> pd.DataFrame:
        path = self.folder / "tables" / f"{name}.csv"
        if not path.is_file():
            raise KeyError(unknown_key(name, self))
        return read_table(path)

    def __repr__(self) -> str:
        return f"<Results in {self.folder}: {', '.join(self)}>"

    @functools.cached_property
    def fits(self) -> dict[str, Scaling]:
        """The fit over tokens of each line that has one. See its `prediction` and `row`."""
        lines = scalings(ranked(self["horizon_runs"]), self["horizon_best"])
        return {line.label: line for line in lines if line.fit}

    @functools.cached_property
    def joint_fits(self) -> dict[str, Sizes]:
        """The fit over sizes and tokens of each line that has several models."""
        return {line.label: line for line in sizes(self["horizon_best"]) if line.fit}

    def _has_tables_for(self, name: str) -> bool:
        return name in FIGURES and set(FIGURES[name].tables) <= set(self)

    @property
    def figures(self) -> dict[str, str]:
        """The figures that these results have: each one's name, and its caption."""
        drawn = {path.stem for path in self.folder.glob("figures/*")}
        return {
            name: figure.caption
            for name, figure in FIGURES.items()
            # Only the study tells whether it has a figure with a condition, so go by its files.
            if self._has_tables_for(name) and (figure.only_if is None or name in drawn)
        }

    def figure(
        self,
        name: str,
        *,
        width: float | None = None,
        font_size: float | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> "Figure":
        """Draw one of `figures`, and return it as a matplotlib figure. No file is written.

        `width` is in inches and `font_size` in points. Both default to the study's, and `labels`
        adds to the study's.
        """
        if not self._has_tables_for(name):
            raise InputError(
                f'{self.folder}: no figure is named "{name}". It has: {", ".join(self.figures)}.'
            )
        study = figure_options(self.folder)
        wanted: dict[str, Any] = {
            "width": study.width if width is None else width,
            "font_size": study.font_size if font_size is None else font_size,
            "labels": {**study.labels, **(labels or {})},
        }
        try:
            options = FigureOptions(**wanted)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            raise InputError(": ".join([*map(str, first["loc"]), cause])) from None
        return as_object(FIGURES[name], self.folder, options)

    @property
    def summary(self) -> str:
        return (self.folder / "summary.md").read_text(encoding="utf-8")
