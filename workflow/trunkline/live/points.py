"""The file through which a run hands over what it logs: a line of JSON for each step."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FILE = "points.jsonl"


class Point(NamedTuple):
    step: int
    values: dict[str, float]


def append(folder: Path, rows: Iterable[Mapping[str, float]]) -> None:
    """Add rows that each have a `step`. If that fails, they are lost and the run goes on."""
    with suppress(OSError, MemoryError), (folder / FILE).open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def parse(line: str) -> Point | None:
    """Parse a line's step and numbers. Anything else that a user's trainer writes is None."""
    try:
        row = dict(json.loads(line))
        step = int(row.pop("step"))
        values = {name: float(v) for name, v in row.items() if isinstance(v, int | float)}
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    return Point(step, values) if values and 0 <= step < 2**53 else None
