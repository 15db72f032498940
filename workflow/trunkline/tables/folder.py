"""The tables of one folder of results."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from trunkline.tables.csvfile import read_table, write_table


@dataclass(frozen=True)
class TableFolder:
    """Call it with a table's name to read that table."""

    folder: Path
    # The only tables that may be read. The workflow has made sure of no others.
    only: Collection[str] | None = None

    def path(self, name: str) -> Path:
        if self.only is not None and name not in self.only:
            raise KeyError(f"{name} is not among the declared tables: {', '.join(self.only)}")
        return self.folder / "tables" / f"{name}.csv"

    def __call__(self, name: str) -> pd.DataFrame:
        return read_table(self.path(name))

    def within(self, subfolder: Path) -> "TableFolder":
        return TableFolder(self.folder / subfolder, self.only)

    def imported(self, name: str) -> pd.DataFrame:
        """Read a table's imported rows, which a plain read leaves out."""
        return read_table(self.path(name), imported=True)

    def write(self, name: str, table: pd.DataFrame) -> None:
        write_table(table, self.path(name), is_ours=True)
