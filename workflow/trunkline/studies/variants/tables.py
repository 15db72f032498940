"""A variants study's tables: a row for each pair with its verdict, each step, and each search.

`compare` says whether a pair's arms computed the same thing, by their first loss and gradient
alone, and gives their ratios of memory and time. `by_variant` takes a set-up's pairs together over
the seeds, with intervals.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.claims import level_among
from trunkline.analysis.intervals import mean_with_interval
from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table, pair_findings
from trunkline.report.health import Finding
from trunkline.store.steplog import SERIES, long_row_words
from trunkline.store.store import Named, Record
from trunkline.studies.finetune.measures import (
    final_loss,
    row_counts,
    step_rows,
    step_seconds,
    tokens_per_second,
)
from trunkline.sweep.verdicts import verdict_of

# The largest relative gaps, in the first loss and the first gradient, that count as rounding.
# Later steps are not judged: training amplifies rounding, by an amount that no one can bound.
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16": (2e-3, 5e-2)}


# On a CPU, torch's plain loss sums the vocabulary in eight lanes, and each addition can lose 2^-24.
ROUNDING_FOR_EACH_TOKEN = 2**-27


def _relative_gap(a: Any, b: Any) -> float:
    first, second = np.array(a, float), np.array(b, float)
    scale = max(np.linalg.norm(first), np.linalg.norm(second))
    return float(np.linalg.norm(first - second) / scale) if scale else 0.0


def compare(a: dict[str, Any], b: dict[str, Any], precisions: set[str]) -> dict[str, Any]:
    """Make the cells that compare two arms' results, with the verdict on their first step."""
    if {a["status"], b["status"]} != {"completed"}:
        return {"verdict": "incomplete"}
    gaps = [abs(x - y) for x, y in zip(a["losses"], b["losses"], strict=False)]
    loss_gap = _relative_gap(a["losses"][0], b["losses"][0])
    gradient_gap = _relative_gap(a["first_gradient"], b["first_gradient"])
    rounding = a.get("vocab_size", 0) * ROUNDING_FOR_EACH_TOKEN
    limits = max(TOLERANCES[precision] for precision in precisions)
    loss_limit, gradient_limit = (max(limit, rounding) for limit in limits)
    return {
        "max_loss_gap": max(gaps),
        "median_loss_gap": float(np.median(gaps)),
        "final_loss_gap": final_loss(b) - final_loss(a),
        "peak_ratio": b["peak_mib"] / a["peak_mib"] if a["peak_mib"] > 0 else math.nan,
        "time_ratio": step_seconds(b) / step_seconds(a),
        "first_loss_gap": loss_gap,
        "first_gradient_gap": gradient_gap,
        "verdict": "agrees"
        if loss_gap <= loss_limit and gradient_gap <= gradient_limit
        else "differs",
    }


# A variant's pairs taken together over seeds.

RATIOS = ("peak_ratio", "time_ratio")


PAIRED = (*RATIOS, "final_loss_gap")


ENDS = ("", "_low", "_high")


def by_variant(pairs: pd.DataFrame) -> pd.DataFrame:
    """Make a row for each variant, with the mean and the interval of each of `PAIRED`.

    Intervals are over the seeds at which both arms finished, and for a ratio on its log. A verdict
    is corrected for the number of variants, which are so many chances to see a difference.
    """
    rows, level = [], level_among(pairs["variant"].nunique())
    for name, seeds in pairs.groupby("variant", sort=False):
        finished = (seeds["status_a"] == "completed") & (seeds["status_b"] == "completed")
        row: dict[str, Any] = {
            "variant": name,
            "pairs": len(seeds),
            "finished": int(finished.sum()),
        }
        for column in PAIRED:
            values = seeds[column].astype(float).dropna()
            values = values[values > 0].map(np.log) if column in RATIOS else values
            ends = np.array(mean_with_interval(values))
            found = np.exp(ends) if column in RATIOS else ends
            row |= {column + end: value for end, value in zip(ENDS, found, strict=True)}
            row[f"{column}_verdict"] = verdict_of(*mean_with_interval(values, level)[1:])
        gaps = seeds["median_loss_gap"].astype(float).dropna()
        row |= {
            "max_loss_gap": seeds["max_loss_gap"].astype(float).max(),
            "median_loss_gap": gaps.median(),
            "verdict": min(seeds["verdict"], key=("differs", "incomplete", "agrees").index),
        }
        rows.append(row)
    return pd.DataFrame(rows)


OF_EACH_ARM = ("failed_step", "tokens_per_second", "rows", "rows_cut", "rows_without_targets")
COLUMNS = [
    *("variant", "seed", "status_a", "status_b", "max_loss_gap", "median_loss_gap"),
    *("peak_ratio", "time_ratio", "verdict", "first_loss_gap", "first_gradient_gap"),
    *("peak_mib_a", "peak_mib_b", "steps_a", "steps_b", "arm_a", "arm_b", "identity"),
    "final_loss_gap",
    *(f"{name}_{arm}" for name in OF_EACH_ARM for arm in "ab"),
    "note",
]
STEP_COLUMNS = ["variant", "seed", "arm", "step", *SERIES]
LONGEST_COLUMNS = [
    *("variant", "arm", "longest", "fails_at", "limited_by"),
    *("peak_mib", "cap_mib", "trials", "identity"),
]


def _notes(record: Record, verdict: str) -> Iterator[str]:
    """Note what bears on a pair's result, and cannot be guessed from the variant's name."""
    for name in "ab":
        recipe, arm = record.recipe[name], record.result[name]
        on_cpu, ranks = recipe["device"] == "cpu", recipe["world_size"]
        if on_cpu and recipe.get("attention") == "flash":
            yield "torch's flash kernel for CPUs stands in for flash-attn"
        if on_cpu and ranks * record.recipe["threads"] > arm.get("cores", math.inf):
            yield f"{ranks} ranks shared {arm['cores']} cores"
        if verdict == "differs" and arm.get("dropout"):
            yield 'dropout can explain a difference, and "dropout: false" rules it out'
        if "longest_row" in arm:
            words = long_row_words(arm["failed_step"], arm["longest_row"])
            yield f"arm {name} ran out of memory. {words.removesuffix('.').replace('; ', ', ')}"
        if arm.get("rows", {}).get("left_out"):
            yield f"{arm['rows']['left_out']:,} row(s) marked as bad answers were left out"
        if recipe.get("environment"):
            libraries = recipe["environment"]["libraries"]
            yield "ran with " + ", ".join(map(" ".join, libraries.items()))


def _pair_row(run: Named) -> dict[str, Any]:
    record, names = run
    recipe, result = record.recipe, record.result
    row = {"variant": names["variant"], "seed": recipe["a"]["seed"], "identity": record.identity}
    row |= compare(result["a"], result["b"], {recipe[arm]["precision"] for arm in "ab"})
    for name in "ab":
        arm = result[name]
        cells = {
            "status": arm["status"],
            "peak_mib": arm.get("peak_mib"),
            "steps": len(arm.get("losses", ())),
            "arm": names[name],
            "failed_step": arm.get("failed_step"),
            "tokens_per_second": tokens_per_second(arm),
            **row_counts(arm),
        }
        row |= {f"{column}_{name}": value for column, value in cells.items()}
    return row | {"note": "; ".join(dict.fromkeys(_notes(record, row["verdict"])))}


def _longest_row(run: Named, arm: str) -> dict[str, Any]:
    record, names = run
    found = record.result[arm]
    peaks = {trial["length"]: trial.get("peak_mib") for trial in found["trials"]}
    return found | {
        "variant": names["variant"],
        "arm": arm,
        "fails_at": min((length for length, peak in peaks.items() if peak is None), default=None),
        "peak_mib": peaks.get(found["longest"]),
        "cap_mib": record.recipe[arm].get("cap_mib"),
        "trials": len(peaks),
        "identity": record.identity,
    }


def variants_tables(stored: Stored) -> dict[str, pd.DataFrame]:
    pairs, steps, searches = [], [], []
    findings: list[Finding] = []
    for run in stored.runs:
        record, names = run
        if record.recipe["kind"] == "longest":
            searches += [_longest_row(run, arm) for arm in "ab"]
            continue
        row = _pair_row(run)
        pairs.append(row)
        findings += pair_findings(names["variant"], record, {"a": "a", "b": "b"})
        for arm in "ab":
            key = {"variant": row["variant"], "seed": row["seed"], "arm": arm}
            steps += [key | step for step in step_rows(record.result[arm])]
    table = pd.DataFrame(pairs, columns=COLUMNS)
    return {
        "variants": table,
        "variants_steps": pd.DataFrame(steps, columns=STEP_COLUMNS),
        "variants_summary": by_variant(table),
        "variants_longest": pd.DataFrame(searches, columns=LONGEST_COLUMNS),
        "variants_audit": findings_table(findings),
    }
