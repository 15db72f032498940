"""Where and with what a study's runs were made."""

from collections.abc import Iterable

import pandas as pd

from trunkline.store.provenance import Provenance
from trunkline.store.store import Record

COLUMNS = [
    "section",
    "runs",
    "device_name",
    "commit",
    "libraries",
    "first_finished",
    "last_finished",
]


def _origin(made: Provenance) -> tuple[str, str, str]:
    libraries = ", ".join(map(" ".join, made["libraries"].items()))
    return made["device_name"], made["commit"] or "", libraries


def provenance_table(sections: dict[str, Iterable[Record]]) -> pd.DataFrame:
    """A row for each section, device, commit and set of libraries, with its count of runs.

    A run that went on from another job's state counts for each that trained a part of it.
    """
    finished: dict[tuple[str, ...], list[str]] = {}
    for section, records in sections.items():
        for record in records:
            made = record.provenance
            for origin in dict.fromkeys(map(_origin, [*made.get("earlier", []), made])):
                finished.setdefault((section, *origin), []).append(made["finished"])
    rows = (
        [section, len(times), *origin, min(times), max(times)]
        for (section, *origin), times in finished.items()
    )
    return pd.DataFrame(rows, columns=COLUMNS)
