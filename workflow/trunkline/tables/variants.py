"""A row for each pair of a variants study, with its verdict, and a row for each step."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from trunkline.store.store import Named

COLUMNS = [
    *("variant", "seed", "status_a", "status_b", "max_loss_gap", "median_loss_gap"),
    *("peak_ratio", "time_ratio", "verdict", "first_loss_gap", "first_gradient_gap"),
    *("peak_mib_a", "peak_mib_b", "steps_a", "steps_b", "arm_a", "arm_b", "identity"),
]
STEP_COLUMNS = ["variant", "seed", "arm", "step", "loss", "grad_norm", "seconds"]
# The largest relative gaps, in the first loss and the first gradient, that count as rounding.
# Later steps are not judged: training amplifies rounding, by an amount that no one can bound.
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16": (2e-3, 5e-2)}
# These steps allocate and fill caches.
UNTIMED_STEPS = 2


def _relative_gap(a: Any, b: Any) -> float:
    first, second = np.array(a, float), np.array(b, float)
    scale = max(np.linalg.norm(first), np.linalg.norm(second))
    return float(np.linalg.norm(first - second) / scale) if scale else 0.0


def _step_time(arm: dict[str, Any]) -> float:
    timed = arm["step_seconds"][UNTIMED_STEPS:]
    return float(np.mean(timed)) if timed else math.nan


def compare(a: dict[str, Any], b: dict[str, Any], precisions: set[str]) -> dict[str, Any]:
    if {a["status"], b["status"]} != {"completed"}:
        return {"verdict": "incomplete"}
    gaps = [abs(x - y) for x, y in zip(a["losses"], b["losses"], strict=False)]
    loss_gap = _relative_gap(a["losses"][0], b["losses"][0])
    gradient_gap = _relative_gap(a["first_gradient"], b["first_gradient"])
    loss_limit, gradient_limit = max(TOLERANCES[precision] for precision in precisions)
    return {
        "max_loss_gap": max(gaps),
        "median_loss_gap": float(np.median(gaps)),
        "peak_ratio": b["peak_mib"] / a["peak_mib"] if a["peak_mib"] > 0 else math.nan,
        "time_ratio": _step_time(b) / _step_time(a),
        "first_loss_gap": loss_gap,
        "first_gradient_gap": gradient_gap,
        "verdict": "agrees"
        if loss_gap <= loss_limit and gradient_gap <= gradient_limit
        else "differs",
    }


def variants_tables(runs: Iterable[Named]) -> dict[str, pd.DataFrame]:
    pairs, steps = [], []
    for record, names in runs:
        recipe, result = record.recipe, record.result
        key = {"variant": names["variant"], "seed": recipe["a"]["seed"]}
        row = key | compare(result["a"], result["b"], {recipe[arm]["precision"] for arm in "ab"})
        for name in "ab":
            arm = result[name]
            row |= {
                f"status_{name}": arm["status"],
                f"peak_mib_{name}": arm.get("peak_mib"),
                f"steps_{name}": len(arm.get("losses", ())),
                f"arm_{name}": names[name],
            }
            series = (arm.get(column, ()) for column in ("losses", "grad_norms", "step_seconds"))
            steps += [
                (*key.values(), name, step, *values)
                for step, values in enumerate(zip(*series, strict=False), 1)
            ]
        pairs.append(row | {"identity": record.identity})
    return {
        "variants": pd.DataFrame(pairs, columns=COLUMNS),
        "variants_steps": pd.DataFrame(steps, columns=STEP_COLUMNS),
    }
