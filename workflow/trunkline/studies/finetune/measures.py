"""What every fine-tune's result says of it, with a partner or without."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trunkline.store.steplog import SERIES

# These steps allocate and fill caches.
UNTIMED_STEPS = 2


def step_rows(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A row for each step, with the series that the result has. An older release logged fewer."""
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
    """The mean loss over the last tenth of the steps, since one batch says little."""
    losses = np.array(result["losses"], float)
    return float(losses[-math.ceil(len(losses) / 10) :].mean())


def row_counts(result: dict[str, Any]) -> dict[str, Any]:
    counts = result.get("rows", {})
    names = {"rows": "conversations", "rows_cut": "cut", "rows_without_targets": "without_targets"}
    return {column: counts.get(key) for column, key in names.items()}
