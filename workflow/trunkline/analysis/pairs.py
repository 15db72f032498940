"""Paired OOM outcomes. The configuration is the observation, since its seeds rarely disagree."""

import math

import pandas as pd

OUTCOMES = ("both", "release_only", "resident_only", "neither")
# The published table names a configuration by 22 settings, and these three tell them apart.
LABEL_COLUMNS = ["model_family", "dataset", "risk_tier"]


def outcomes(pairs: pd.DataFrame) -> "pd.Series[str]":
    index = 2 * (1 - pairs["release_success"]) + (1 - pairs["resident_success"])
    return index.map(dict(enumerate(OUTCOMES)))


def by_configuration(pairs: pd.DataFrame) -> pd.DataFrame:
    """For each configuration, in the table's order, how many pairs had each outcome."""
    counts = pd.crosstab(pairs["source_config_id"], outcomes(pairs))
    order = pairs["source_config_id"].unique()
    return counts.reindex(index=order, columns=list(OUTCOMES), fill_value=0)


def configuration_labels(pairs: pd.DataFrame) -> dict[str, str]:
    firsts = pairs.drop_duplicates("source_config_id").set_index("source_config_id")
    short = firsts[LABEL_COLUMNS].agg(", ".join, axis=1)
    return {
        str(name): label if str(name).startswith("grpo|") and short.is_unique else str(name)
        for name, label in short.items()
    }


def sign_test(wins: int, losses: int) -> float:
    """Exact and two-sided. On the counts of discordant pairs it is McNemar's test."""
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * tail / (1 << (wins + losses)))
