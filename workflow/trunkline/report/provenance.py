"""Where and with what a study's runs were made."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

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


def provenance_table(sections: dict[str, Iterable[Record]]) -> pd.DataFrame:
    counts: Counter[tuple[str, ...]] = Counter()
    times: dict[tuple[str, ...], list[str]] = {}
    for section, records in sections.items():
        for own in (record.provenance for record in records):
            libraries = ", ".join(map(" ".join, own["libraries"].items()))
            counts[key := (section, own["device_name"], own["commit"] or "", libraries)] += 1
            known = [*times.get(key, ()), own["finished"]]
            times[key] = [min(known), max(known)]
    rows = ([key[0], count, *key[1:], *times[key]] for key, count in counts.items())
    return pd.DataFrame(rows, columns=COLUMNS)
