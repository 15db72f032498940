"""Whether a variant's two arms computed the same thing. It needs no pandas."""

import math
from typing import Any

import numpy as np

from trunkline.studies.finetune.measures import (
    final_loss,
    step_seconds,
)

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
    """The cells that compare two arms' results, with the verdict on their first step."""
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
