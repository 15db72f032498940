"""Whether a column that a fit leaves out would change it."""

import numpy as np
import pandas as pd
from scipy import special

# The chance, for a column that does not matter, of its being taken for one that does.
FALSE_ALARM = 1e-3
# It must also take away this share of what a smooth surface leaves unexplained.
LEAST_SHARE = 0.5


def _misfit(design: np.ndarray, values: np.ndarray) -> tuple[float, int]:
    weights, _, rank, _ = np.linalg.lstsq(design, values)
    return float(((values - design @ weights) ** 2).sum()), int(rank)


def explains_losses(runs: pd.DataFrame, labels: "pd.Series[str]") -> bool:
    """An F test of a level for each label, over a quadratic in the logs of tokens and size.

    Labels whose budgets do not overlap could be the curve's own shape, and do not count.
    """
    spans = runs["tokens"].groupby(labels).agg(["min", "max"]).sort_values("min")
    if not (spans["min"] <= spans["max"].cummax().shift()).any():
        return False
    d, n = (np.log(runs[name] / runs[name].median()) for name in ("tokens", "params"))
    smooth = np.column_stack([np.ones(len(runs)), d, d * d, n, n * n, d * n])
    losses = np.log(runs["loss"].to_numpy())
    without, rank = _misfit(smooth, losses)
    left, full_rank = _misfit(
        np.column_stack([smooth, pd.get_dummies(labels, dtype=float)]), losses
    )
    added, spare = full_rank - rank, len(runs) - full_rank
    if added < 1 or spare < 1 or left >= (1 - LEAST_SHARE) * without or without < 1e-12:
        return False
    ratio = (without - left) / added / max(left / spare, 1e-300)
    return bool(special.fdtrc(added, spare, ratio) < FALSE_ALARM)
