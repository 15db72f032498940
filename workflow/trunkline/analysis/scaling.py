"""Each method's scaling curve, with the checks that say how far to trust it."""

import math
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.fit import PARAMETERS, fit_if_possible
from trunkline.analysis.winners import winning_losses

COLUMNS = [
    *("method", "E", "A", "alpha", "alpha_low", "alpha_high", "holdout_error"),
    *("horizons", "E_without_shortest", "alpha_without_shortest", "note"),
]
# A held-out error, as a share of what the longest horizon gained over the one before.
POOR_PREDICTION = 0.25


class Scaling:
    def __init__(self, runs: pd.DataFrame, best: pd.DataFrame, method: str) -> None:
        self.method = method
        self.by_seed = winning_losses(runs, best, method)
        self.tokens = self.by_seed.index.to_numpy(float)
        self.losses = self.by_seed.to_numpy(float)
        self.mean = self.by_seed.mean(axis=1).to_numpy(float)
        self.fit = fit_if_possible(self.tokens, self.losses)
        self.without_longest = self.fit and fit_if_possible(self.tokens[:-1], self.losses[:-1])
        self.without_shortest = self.fit and fit_if_possible(self.tokens[1:], self.losses[1:])

    @property
    def holdout_error(self) -> float:
        """Predicted less measured, at the longest horizon, for a fit that has not seen it."""
        if not self.without_longest:
            return math.nan
        return float(self.without_longest.curve(self.tokens)[-1] - self.mean[-1])

    def notes(self) -> list[str]:
        notes = []
        if len(self.tokens) < PARAMETERS:
            notes.append(
                f"a fit needs three horizons with a winner, and there are {len(self.tokens)}"
            )
        if (np.diff(self.mean) >= 0).any():
            notes.append("the loss does not fall at every horizon")
        if self.fit and not self.fit.degrees_of_freedom:
            notes.append("three points fit exactly and prove nothing")
        if self.fit and self.fit.at_bound:
            notes.append(f"{'alpha' if self.fit.curve.E else 'E'} is at its bound")
        if self.without_longest and abs(self.holdout_error) > POOR_PREDICTION * abs(
            self.mean[-2] - self.mean[-1]
        ):
            notes.append("the form predicts the longest horizon poorly")
        if self.fit and self.losses.shape[1] == 1:
            notes.append("with one seed, noise that the horizons share is not in the interval")
        return notes

    def row(self) -> dict[str, Any]:
        row = {"method": self.method, "horizons": len(self.tokens), "note": "; ".join(self.notes())}
        if self.fit:
            low, high = self.fit.alpha_interval()
            row |= vars(self.fit.curve)
            row |= {"alpha_low": low, "alpha_high": high, "holdout_error": self.holdout_error}
        if self.without_shortest:
            curve = self.without_shortest.curve
            row |= {"E_without_shortest": curve.E, "alpha_without_shortest": curve.alpha}
        return row


def scalings(runs: pd.DataFrame, best: pd.DataFrame) -> list[Scaling]:
    return [Scaling(runs, best, method) for method in runs["method"].unique()]


def fit_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame([scaling.row() for scaling in scalings(runs, best)], columns=COLUMNS)
