"""Paired OOM outcomes. The configuration is the observation, since its seeds rarely disagree.

A configuration is rescued if release finishes with more seeds than resident, and harmed if with
fewer. A sign test compares those two counts. Differences in peak memory and time are averaged
within each configuration, and get a bootstrap and a t interval over the configurations.
"""

import math
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.intervals import mean_with_interval
from trunkline.importing.recorded_pairs import PEAK, SECONDS
from trunkline.sweep.verdicts import LEVEL

OUTCOMES = ("both", "release_only", "resident_only", "neither")
# The published table names a configuration by 22 settings, and these three tell them apart.
LABEL_COLUMNS = ["model_family", "dataset", "risk_tier"]


RESAMPLES = 20_000
ORDERS = ["release_first", "resident_first"]
PHASE_COUNTS = ("release_failures", "resident_failures", "release_peaks", "resident_peaks")


def outcomes(pairs: pd.DataFrame) -> "pd.Series[str]":
    """Name each pair's outcome, which says which of its arms finished."""
    index = 2 * (1 - pairs["release_success"]) + (1 - pairs["resident_success"])
    return index.map(dict(enumerate(OUTCOMES)))


def by_configuration(pairs: pd.DataFrame) -> pd.DataFrame:
    """Count the pairs with each outcome, for each configuration in the table's order."""
    counts = pd.crosstab(pairs["source_config_id"], outcomes(pairs))
    order = pairs["source_config_id"].unique()
    return counts.reindex(index=order, columns=list(OUTCOMES), fill_value=0)


def configuration_labels(pairs: pd.DataFrame) -> dict[str, str]:
    """Label each configuration: by its name, or a published one by model, dataset and tier."""
    firsts = pairs.drop_duplicates("source_config_id").set_index("source_config_id")
    short = firsts[LABEL_COLUMNS].agg(", ".join, axis=1)
    return {
        str(name): label if str(name).startswith("grpo|") and short.is_unique else str(name)
        for name, label in short.items()
    }


def sign_test(wins: int, losses: int) -> float:
    """Compute the exact two-sided p-value. On counts of discordant pairs it is McNemar's test."""
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * tail / (1 << (wins + losses)))


def clustered(values: "pd.Series[Any]", pairs: pd.DataFrame) -> dict[str, Any]:
    """Average the configurations' means, with a percentile bootstrap and a t interval over them."""
    values = values.astype(float).dropna()
    means = values.groupby(pairs["source_config_id"]).mean().sort_values()
    mean, t_low, t_high = mean_with_interval(means)
    count = len(means)
    if means.nunique() < 2:
        # Configurations that all agree give no spread to resample, which is not certainty.
        low = high = t_low = t_high = math.nan
    else:
        generator, sample = np.random.default_rng(0), means.to_numpy()
        drawn = [
            sample[generator.integers(count, size=(100, count))].mean(1)
            for _ in range(RESAMPLES // 100)
        ]
        ends = np.quantile(drawn, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], method="inverted_cdf")
        low, high = map(float, ends)
    found = {"mean": mean, "low": low, "high": high, "t_low": float(t_low), "t_high": float(t_high)}
    return found | {"configurations": count, "pairs": len(values)}


def _counts(pairs: pd.DataFrame) -> dict[str, Any]:
    counts = by_configuration(pairs)
    net = counts["release_only"] - counts["resident_only"]
    return {
        "pairs": len(pairs),
        "configurations": len(counts),
        **{outcome: int(counts[outcome].sum()) for outcome in OUTCOMES},
        "rescued": int((net > 0).sum()),
        "harmed": int((net < 0).sum()),
    }


def _order_effect(values: "pd.Series[Any]", pairs: pd.DataFrame) -> dict[str, Any]:
    """Subtract the mean with resident first from that with release first, by configuration."""
    means = values.astype(float).groupby([pairs["source_config_id"], pairs["sequence"]]).mean()
    sides = means.unstack().reindex(columns=ORDERS)
    effects = sides[ORDERS[0]] - sides[ORDERS[1]]
    found = clustered(effects, pd.DataFrame({"source_config_id": effects.index}, effects.index))
    return {name: value for name, value in found.items() if name != "pairs"}


def _by_phase(pairs: pd.DataFrame) -> list[dict[str, Any]]:
    """Count how often each arm failed in each phase, or finished with its highest peak there."""
    found: dict[str, dict[str, int]] = {}
    for arm in ("release", "resident"):
        finished = pairs[f"{arm}_success"] == 1
        failures = pairs.loc[~finished, f"{arm}_failure_kind"].str.removesuffix("_oom")
        for kind, phases in (
            ("failures", failures),
            ("peaks", pairs.loc[finished, f"{arm}_dominant_phase"]),
        ):
            for phase, count in phases[phases != ""].value_counts().items():
                counts = found.setdefault(str(phase), dict.fromkeys(PHASE_COUNTS, 0))
                counts[f"{arm}_{kind}"] = count
    return [{"phase": phase, **counts} for phase, counts in sorted(found.items())]


def pair_statistics(pairs: pd.DataFrame) -> dict[str, Any]:
    """Compute all statistics of a table of pairs: counts, tests, differences and breakdowns."""
    found = _counts(pairs)
    differences = {
        "completion_difference": pairs["release_success"] - pairs["resident_success"],
        "peak_delta_mib": pairs[PEAK],
        "time_delta_seconds": pairs[SECONDS],
    }
    ordered = pairs[pairs["sequence"].isin(ORDERS)]
    tiers = pairs[pairs["risk_tier"] != ""].groupby("risk_tier")
    return found | {
        "mcnemar_p": sign_test(found["release_only"], found["resident_only"]),
        "sign_test_p": sign_test(found["rescued"], found["harmed"]),
        "seeds_disagree": int(((by_configuration(pairs) > 0).sum(axis=1) > 1).sum()),
        **{name: clustered(values, pairs) for name, values in differences.items()},
        "by_order": [{"order": name} | _counts(rows) for name, rows in ordered.groupby("sequence")],
        "order_effect": {
            name: _order_effect(values, pairs) for name, values in differences.items()
        },
        "by_tier": [{"tier": name} | _counts(rows) for name, rows in tiers],
        "by_phase": _by_phase(pairs),
    }
