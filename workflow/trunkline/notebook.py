"""A study's results, for a notebook."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.launch.outdated import NOTICE
from trunkline.spec.base import unknown_key
from trunkline.studies.horizon.analysis.scaling import Scaling, scalings
from trunkline.studies.horizon.analysis.sizes import Sizes, sizes
from trunkline.studies.horizon.columns import ranked
from trunkline.tables.csvfile import read_table


class Results(Mapping[str, pd.DataFrame]):
    """Each table by its name, as `results["horizon_best"]`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        given = Path(folder).expanduser().absolute()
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

    @property
    def summary(self) -> str:
        return (self.folder / "summary.md").read_text(encoding="utf-8")
