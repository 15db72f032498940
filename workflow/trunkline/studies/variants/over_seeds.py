"""A variant's pairs taken together over seeds."""

from typing import Any

import numpy as np
import pandas as pd

from trunkline.stats.intervals import mean_with_interval

RATIOS = ("peak_ratio", "time_ratio")


PAIRED = (*RATIOS, "final_loss_gap")


ENDS = ("", "_low", "_high")


def by_variant(pairs: pd.DataFrame) -> pd.DataFrame:
    """A row for each variant, with the mean and interval of each of `PAIRED`.

    Intervals are over the seeds at which both arms finished, and for a ratio on its log.
    """
    rows = []
    for name, seeds in pairs.groupby("variant", sort=False):
        finished = (seeds["status_a"] == "completed") & (seeds["status_b"] == "completed")
        row: dict[str, Any] = {
            "variant": name,
            "pairs": len(seeds),
            "finished": int(finished.sum()),
        }
        for column in PAIRED:
            values = seeds[column].astype(float).dropna()
            if column in RATIOS:
                found = list(np.exp(mean_with_interval(values[values > 0].map(np.log))))
            else:
                found = list(mean_with_interval(values))
            row |= {column + end: value for end, value in zip(ENDS, found, strict=True)}
        gaps = seeds["median_loss_gap"].astype(float).dropna()
        row |= {
            "max_loss_gap": seeds["max_loss_gap"].astype(float).max(),
            "median_loss_gap": gaps.median(),
            "verdict": min(seeds["verdict"], key=("differs", "incomplete", "agrees").index),
        }
        rows.append(row)
    return pd.DataFrame(rows)
