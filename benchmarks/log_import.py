"""Seconds and peak memory of `trunkline import`, with a loss, an lr and a norm at each step."""

import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

SIZES, LIMIT_SECONDS, LIMIT_MIB = (250_000, 1_000_000), 10, 1024
Row = dict[str, float]


def rows(count: int) -> Iterator[Row]:
    for step in range(1, count + 1):
        logged = {
            "loss": 2 + 8 / step**0.3,
            "learning_rate": 1e-3 / step**0.5,
            "grad_norm": 1 + 1 / step,
        }
        yield {"step": step, **logged}


def text(head: str, line: Callable[[Row], str]) -> Callable[[Path, int], object]:
    return lambda path, count: path.write_text(head + "\n".join(map(line, rows(count))) + "\n")


def trackio(path: Path, count: int) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table metrics (run_id, run_name, step, metrics)")
        logged = ((row.pop("step"), json.dumps(row).encode()) for row in rows(count))
        database.executemany("insert into metrics values ('1', 'run', ?, ?)", logged)


def events(path: Path, count: int) -> None:
    import struct

    from google_crc32c import value
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(part: bytes) -> bytes:
        crc = value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def write(event: Event) -> None:
        file.write(
            checked(struct.pack("<Q", event.ByteSize())) + checked(event.SerializeToString())
        )

    with path.open("wb") as file:
        write(Event(file_version="brain.Event:2"))
        for row in rows(count):
            step = int(row.pop("step"))
            for tag, number in row.items():
                write(Event(step=step, summary={"value": [{"tag": tag, "simple_value": number}]}))


def parquet(path: Path, count: int) -> None:
    import pandas as pd

    pd.DataFrame(rows(count)).to_parquet(path)


FORMATS: dict[str, Callable[[Path, int], object]] = {
    "llm.c": text(
        "", "s:{0[step]} trl:{0[loss]:.4f} lr:{0[learning_rate]:.6f} norm:{0[grad_norm]:.2f}".format
    ),
    "CSV": text("step,loss,lr,grad_norm\n", lambda row: ",".join(map(repr, row.values()))),
    "JSONL": text("", json.dumps),
    "trainer_state.json": lambda path, count: path.write_text(
        json.dumps({"log_history": list(rows(count))}, indent=2)
    ),
    "parquet": parquet,
    "Trackio": trackio,
    "TensorBoard": events,
}


def measure(name: str, count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        # In a process of its own, since a child's peak starts at its parent's size.
        writer = multiprocessing.get_context("fork").Process(
            target=FORMATS[name], args=(path, count)
        )
        writer.start()
        writer.join()
        began = time.perf_counter()
        command = [sys.executable, "-m", "trunkline", "import", str(path)]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        return time.perf_counter() - began, usage.ru_maxrss / 1024


if __name__ == "__main__":
    for name in sys.argv[1:] or FORMATS:
        (few, _), (seconds, mib) = (measure(name, count) for count in SIZES)
        met = "met" if seconds <= LIMIT_SECONDS and mib <= LIMIT_MIB else "MISSED"
        print(
            f"{name:20} a quarter {few:4.1f} s   a million {seconds:4.1f} s {mib:5.0f} MiB   {met}",
            flush=True,
        )
