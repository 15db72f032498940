"""A forecast in words, for `trunkline forecast` and for a study's summary.

A row is what `forecast_of` in `sweep/ladder.py` gives, or that as a row of `horizon_forecast`.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.claims import Claim, Quantity
from trunkline.report.claims import sentence, value_words
from trunkline.report.prose import escape, listed

Row = Mapping[Any, Any]
BACK_TEST_HEADER = ("params", "tokens", "reach", "predicted", "measured", "error")
ABOUT_BACK_TESTS = (
    "A back-test leaves out the ladder's upper rungs and predicts them from the rest. Its reach is "
    "the factor, in size and tokens together, from the nearest run that was kept. The interval is "
    "the error of these tests, scaled to the forecast's own reach."
)


def loss_words(row: Row, unit: str = "") -> str:
    """Write the forecast loss, with its interval if it has one."""
    words = f"{value_words(row['loss'])} {unit}".strip()
    if pd.isna(row["loss_low"]):
        return words
    return f"{words} (95%: {value_words(row['loss_low'])} to {value_words(row['loss_high'])})"


def checked_words(row: Row, subject: str, unit: str) -> str:
    """Set a study's forecast beside what was measured. `subject` names its run, in Markdown."""
    measured = row["measured"]
    if pd.isna(row["loss"]):
        words = f"The smaller models vary too little to forecast the loss of {subject}."
        return words if pd.isna(measured) else f"{words} It was {value_words(measured)}."
    forecast = loss_words(row, unit)
    if pd.isna(measured):
        return f"For {subject}, the forecast is {forecast}, and there is no loss to set beside it."
    error = f"an error of {row['loss'] / measured - 1:+.1%}"
    words = f"it was {forecast}, and the loss {value_words(measured)}, {error}."
    if pd.isna(row["loss_low"]):
        return f"The forecast for {subject} had no back-test, and so no interval: {words}"
    outcome = "held" if row["loss_low"] <= measured <= row["loss_high"] else "missed"
    return f"**The forecast {outcome} for {subject}**: {words}"


def settings_words(settings: Mapping[str, Any]) -> str:
    values = {n: f"{v:.10g}" if isinstance(v, float) else v for n, v in settings.items()}
    return listed((escape(f"{name} {value}") for name, value in values.items()), most=len(values))


def reach_words(row: Row) -> str:
    return f"It lies {row['reach']:.3g} times beyond the nearest run, in size and tokens together."


def gap_words(row: Row, a: str, b: str, tests: int, unit: str = "") -> str:
    """Word the forecast gap of the line b to the line a."""
    low, high = np.array([row["gap_low"], row["gap_high"]], float)
    quantity, margin = Quantity("the forecast loss", unit), row.get("margin") or float("nan")
    claim = Claim(quantity, a, b, row["gap"], low, high, row["verdict"], tests, "back-test")
    return sentence(claim._replace(margin=margin))


def back_test_cells(tests: Iterable[Row]) -> Iterator[list[str]]:
    for test in tests:
        place = [f"{test[name]:.3g}" for name in BACK_TEST_HEADER[:3]]
        values = [value_words(test[name]) for name in ("predicted", "measured")]
        yield [*place, *values, f"{test['predicted'] / test['measured'] - 1:+.2%}"]
