"""What a user's function returns, as metrics."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trunkline.base.errors import InputError
from trunkline.evaluate.scores import Ratio, Scores

# The name of the metric of a function that returns no mapping.
ONLY_METRIC = "value"


def _ratio(given: Any) -> Ratio | None:
    """A number, or a number for each item, in any of Python's, NumPy's or torch's types."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    listed = plain if isinstance(plain, list | tuple) else [plain]
    values = [value.tolist() if hasattr(value, "tolist") else value for value in listed]
    if not values or not all(isinstance(value, int | float) for value in values):
        return None
    return Ratio(np.array(values, float), np.ones(len(values)))


def scores_of(returned: Any, place: str) -> Scores:
    named = returned if isinstance(returned, Mapping) else {ONLY_METRIC: returned}
    ratios = {name: _ratio(given) for name, given in named.items()}
    metrics = {name: ratio for name, ratio in ratios.items() if ratio and _is_a_name(name)}
    if not metrics or len(metrics) < len(named):
        raise InputError(
            f"{place}: its function must return a number, a list with a number for each item, or "
            f"a mapping from names to those. It returned {repr(returned)[:80]}."
        )
    return Scores(metrics)


def _is_a_name(name: Any) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name.strip())
