"""Our own CSV files: numbers read back exactly, and names stay text, in a spreadsheet too.

The columns of `TEXT_COLUMNS` are never parsed as numbers. A text cell that a spreadsheet would run
as a formula is written after an apostrophe, which reading takes off those columns again.
"""

import io
import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from trunkline.base.written import replacing
from trunkline.spec.functions import OPTION

# Columns that hold text even when it looks like a number or like "NA".
TEXT_COLUMNS = (
    *("identity", "method", "status", "note", "partial"),
    *("model", "optimizer", "decision", "reason", "a", "b"),
    *("claim", "published", "ours", "comparable"),
    *("variant", "status_a", "status_b", "verdict", "arm_a", "arm_b", "base", "limited_by"),
    *("pair_id", "model_family", "dataset", "risk_tier", "source_config_id", "arm", "phase"),
    *("release_failure_kind", "resident_failure_kind", "release_dominant_phase"),
    *("resident_dominant_phase", "failed_phase", "evidence", "published_as", "settings"),
    *("implied_by", "run", "metric", "check", "severity", "message", "name", "device_name"),
    *("commit", "mix", "tokenizer", "architecture", "measure", "timed_on", "evaluation", "line"),
    *("configuration", "tuned", "runner_up", "entry", "unit", "against", "corpus"),
)
# After the name of what a study did not train itself.
MARK = " (imported)"
# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
FORMULA_START = r"^([=+\-@\t\r'])"


def _text_columns(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if name in TEXT_COLUMNS or name.startswith(OPTION)]


def text_cell(text: str) -> str:
    """Escape and quote one cell of text as `write_table` would."""
    text = re.sub(FORMULA_START, r"'\1", text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _guarded(cell: object) -> object:
    return re.sub(FORMULA_START, r"'\1", cell) if isinstance(cell, str) else cell


def write_table(table: pd.DataFrame, path: Path, is_ours: bool = False) -> None:
    guarded = {
        name: table[name]
        .astype(object)
        .fillna("")
        .astype(str)
        .str.replace(FORMULA_START, r"'\1", regex=True)
        for name in _text_columns(table.columns)
    }
    # A fine-tune's grid can give any key a column.
    for name in table.select_dtypes(exclude=["number", "bool"]).columns.difference(list(guarded)):
        guarded[name] = pd.Series([*map(_guarded, table[name])], table.index, object)
    with replacing(path, is_ours) as scratch:
        table.assign(**guarded).to_csv(scratch, index=False, lineterminator="\n")


def read_table(path: Path, imported: bool = False) -> pd.DataFrame:
    """Read a table that `write_table` wrote.

    From a sweep's runs it keeps either the trained ones or the `imported` ones, since no statistic
    mixes the two.
    """
    columns = pd.read_csv(path, nrows=0).columns
    text = _text_columns(columns)
    source: Path | io.StringIO = path
    if "imported" in columns:
        cells = pd.read_csv(path, dtype=str, keep_default_na=False)
        source = io.StringIO(cells[cells["imported"] == str(imported)].to_csv(index=False))
    table = pd.read_csv(
        source,
        converters=dict.fromkeys(text, lambda cell: cell.removeprefix("'")),
        keep_default_na=False,
        na_values={name: ["", "nan"] for name in columns if name not in text},
    )
    # A fine-tune's grid can give any key a column of text.
    for name in table.select_dtypes(exclude=["number", "bool"]).columns.difference(text):
        table[name] = [c.removeprefix("'") if isinstance(c, str) else c for c in table[name]]
    return table


def whole_where_possible(column: "pd.Series[float]") -> "pd.Series[float] | pd.Series[int]":
    return column.astype(int) if ((column % 1 == 0) & (column < 2**53)).all() else column
