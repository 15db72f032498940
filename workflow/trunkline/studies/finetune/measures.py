"""What every fine-tune's result says of it, with a partner or without."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trunkline.store.steplog import SERIES

# Before the name of a metric that TRL or a script has logged, in the table of steps.
LOGGED = "logged_"
# These steps allocate and fill caches.
UNTIMED_STEPS = 2


def step_rows(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Make a row for each step, with whichever series the result has."""
    logged = {name: result[key] for name, key in SERIES.items() if key in result}
    # A script has only its loss under our name, and all else as TRL has its other metrics.
    logged |= {LOGGED + name: values for name, values in result.get("logged", {}).items()}
    steps = result.get("steps") or itertools.count(1)
    for step, values in zip(steps, zip(*logged.values(), strict=True), strict=False):
        yield {"step": step, **dict(zip(logged, values, strict=True))}


def step_seconds(result: dict[str, Any]) -> float:
    timed = result["step_seconds"][UNTIMED_STEPS:]
    return float(np.mean(timed)) if timed else math.nan


def tokens_per_second(result: dict[str, Any]) -> float:
    tokens = result.get("step_tokens", [])[UNTIMED_STEPS:]
    return float(np.mean(tokens)) / step_seconds(result) if tokens else math.nan


def logged_losses(result: dict[str, Any]) -> NDArray[np.float64]:
    """List the training losses. A script's have gaps, at steps where it logged other things."""
    losses = np.array(result["losses"], float)
    return losses[~np.isnan(losses)] if "steps" in result else losses


def final_loss(result: dict[str, Any]) -> float:
    """Average the loss over the last tenth of the steps, since one batch says little."""
    losses = logged_losses(result)
    return float(losses[-math.ceil(len(losses) / 10) :].mean()) if len(losses) else math.nan


def row_counts(result: dict[str, Any]) -> dict[str, Any]:
    counts = result.get("rows", {})
    names = {"rows": "conversations", "rows_cut": "cut", "rows_without_targets": "without_targets"}
    return {column: counts.get(key) for column, key in names.items()}
