"""What every fine-tune reports, with a partner or without."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from trunkline.store.steplog import SERIES
from trunkline.store.store import Named

# These steps allocate and fill caches.
UNTIMED_STEPS = 2


def step_rows(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """An older release logged fewer of them."""
    logged = {name: result[key] for name, key in SERIES.items() if key in result}
    for step, values in enumerate(zip(*logged.values(), strict=True), 1):
        yield {"step": step, **dict(zip(logged, values, strict=True))}


def step_seconds(result: dict[str, Any]) -> float:
    timed = result["step_seconds"][UNTIMED_STEPS:]
    return float(np.mean(timed)) if timed else math.nan


def tokens_per_second(result: dict[str, Any]) -> float:
    tokens = result.get("step_tokens", [])[UNTIMED_STEPS:]
    return float(np.mean(tokens)) / step_seconds(result) if tokens else math.nan


def final_loss(result: dict[str, Any]) -> float:
    """Over the last tenth of the steps, since one batch says little."""
    losses = np.array(result["losses"], float)
    return float(losses[-math.ceil(len(losses) / 10) :].mean())


def row_counts(result: dict[str, Any]) -> dict[str, Any]:
    counts = result.get("rows", {})
    names = {"rows": "conversations", "rows_cut": "cut", "rows_without_targets": "without_targets"}
    return {column: counts.get(key) for column, key in names.items()}


def finetune_tables(runs: Iterable[Named]) -> dict[str, pd.DataFrame]:
    ((record, names),) = runs
    recipe, result = record.recipe, record.result
    replicas = recipe["world_size"] // recipe.get("ulysses", 1)
    rows_read = len(result["losses"]) * recipe["batch_size"] * recipe["accumulation"] * replicas
    row = {
        "identity": record.identity,
        "base": names["base"],
        "seed": recipe["seed"],
        "status": result["status"],
        "steps": len(result["losses"]),
        "tokens": sum(result["step_tokens"]),
        "passes": rows_read / result["sequences"],
        "first_loss": result["losses"][0],
        "final_loss": final_loss(result),
        "tokens_per_second": tokens_per_second(result),
        "peak_mib": max(result["step_memory_mib"]),
        **row_counts(result),
    }
    return {"finetune": pd.DataFrame([row]), "finetune_steps": pd.DataFrame(step_rows(result))}
