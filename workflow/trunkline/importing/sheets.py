"""Reading the tables that are not text, parquet files and Excel's workbooks, as text cells."""

import itertools
import warnings
import zipfile
from pathlib import Path

import pandas as pd

from trunkline.base.errors import InputError, optional, warn
from trunkline.base.textfile import MOST_BYTES, reading, too_large
from trunkline.importing.records import MOST_CELLS
from trunkline.tables.delimited import HEAD_LINES, Row, header_among

PARQUET, ZIP = b"PAR1", b"PK\x03\x04"


def parquet_cells(path: Path) -> pd.DataFrame:
    """Read a parquet file as text, less its nested columns. Null is empty, and NaN `nan`."""
    arrow, parquet = (optional(name, "data", path) for name in ("pyarrow", "pyarrow.parquet"))
    with reading(path), parquet.ParquetFile(path) as file:
        if file.metadata.num_rows * file.metadata.num_columns > MOST_CELLS:
            raise InputError(f"{path}: it has over {MOST_CELLS:,} cells, which is the limit")
        table = file.read().flatten()
        columns = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name in columns:
                raise InputError(f'{path}: two columns have the name "{name}"')
            if not arrow.types.is_nested(column.type):
                wide = column.cast("float64") if arrow.types.is_floating(column.type) else column
                columns[name] = wide.cast("string").fill_null("")
        cells: pd.DataFrame = arrow.table(columns).to_pandas().astype("str")
    return cells.set_axis(range(1, len(cells) + 1))


def workbook_rows(path: Path) -> list[Row]:
    """Read the first sheet that has a table, with each formula's last saved value."""
    excel = optional("openpyxl", "data", path)
    tables = {}
    with reading(path), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > MOST_BYTES:
            raise too_large(path)
        for sheet in excel.load_workbook(file, read_only=True, data_only=True).worksheets:
            # Some programs declare a sheet's size wrongly.
            sheet.reset_dimensions()
            rows = [["" if v is None else str(v) for v in row] for row in sheet.values]
            width = max(map(len, rows), default=0)
            if width * len(rows) > MOST_CELLS:
                raise InputError(f"{path}: it has over {MOST_CELLS:,} cells, which is the limit")
            rows = [row + [""] * (width - len(row)) for row in rows]
            start = header_among(rows[:HEAD_LINES])
            if start is not None:
                tables[sheet.title] = list(itertools.islice(enumerate(rows, 1), start, None))
    if len(tables) > 1:
        warn(f'{path}: read the sheet "{next(iter(tables))}", and none of the others')
    return next(iter(tables.values()), [])
