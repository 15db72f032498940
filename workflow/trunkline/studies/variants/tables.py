"""A variants study's tables: a row for each pair with its verdict, each step, and each search."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.plan.kind import Stored
from trunkline.report.findings import findings_table, pair_findings
from trunkline.report.health import Finding
from trunkline.store.steplog import SERIES, long_row_words
from trunkline.store.store import Named, Record
from trunkline.studies.finetune.measures import (
    row_counts,
    step_rows,
    tokens_per_second,
)
from trunkline.studies.variants.over_seeds import by_variant
from trunkline.studies.variants.verdict import (
    compare,
)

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
    """What a reader could not guess from the variant's name."""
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
