"""Trackio's database. It is opened read-only, so a run that is still logging is not disturbed."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from trunkline.base.errors import InputError
from trunkline.base.textfile import reading
from trunkline.importing.foreign import from_records
from trunkline.importing.logs.runs import LoggedRun, NotALogError, Reading
from trunkline.importing.logs.tabular import table_runs
from trunkline.importing.records import CHUNK_LINES, DECODER
from trunkline.tables.delimited import chunks

SQLITE = b"SQLite format 3\0"


def _records(database: sqlite3.Connection, path: Path) -> Iterator[dict[str, Any]]:
    tables = database.execute("select name from sqlite_master where type = 'table'").fetchall()
    columns = {row[1] for row in database.execute("pragma table_info(metrics)")}
    if ("metrics",) not in tables or not {"run_name", "step", "metrics"} <= columns:
        raise NotALogError(f"{path}: this database is not Trackio's")
    # Older files have no run_id.
    run_id = "run_id" if "run_id" in columns else "''"
    wanted = ", ".join(f"cast({name} as text)" for name in ("run_name", run_id, "step", "metrics"))
    cursor = database.execute(f"select {wanted} from metrics order by rowid")
    for rows in chunks(cursor, CHUNK_LINES):
        logged = DECODER.decode(f"[{','.join(row[3] for row in rows)}]")
        if len(logged) != len(rows) or set(map(type, logged)) != {dict}:
            raise InputError(f"{path}: a row's metrics are no JSON object")
        for values, row in zip(logged, rows, strict=True):
            values["run_name"], values["run_id"], values["step"], _ = row
        yield from logged


def trackio_runs(path: Path, how: Reading) -> list[LoggedRun]:
    # With no write-ahead log there is no writer, and SQLite need make no files beside this one.
    mode = "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"
    address = f"{path.resolve().as_uri()}?{mode}"
    with reading(path), closing(sqlite3.connect(address, uri=True)) as database:
        table = from_records(_records(database, path), str(path))
    return table_runs(table, path.stem, how)
