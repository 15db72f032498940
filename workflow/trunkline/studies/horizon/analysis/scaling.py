"""Each line's scaling curve, with the checks that say how far to trust it."""

import math
from typing import Any

import numpy as np
import pandas as pd

from trunkline.stats.fit import PARAMETERS, Fit, fit_if_possible
from trunkline.stats.held import HeldFit, Hold, held_fit_if_possible
from trunkline.studies.horizon.analysis import rates
from trunkline.studies.horizon.analysis.winners import winning_runs
from trunkline.studies.horizon.columns import (
    Names,
    by_line,
    compared_columns,
    is_modelled,
    leading,
    line_label,
    matching,
)

COLUMNS = [
    *("E", "A", "alpha", "alpha_low", "alpha_high", "holdout_error"),
    *("horizons", "E_without_shortest", "alpha_without_shortest", "note"),
]
# A held-out error, as a share of what the longest horizon gained over the one before.
POOR_PREDICTION = 0.25


class Scaling:
    """One line's winners over its horizons, with their fit if there can be one."""

    def __init__(self, names: Names, won: pd.DataFrame, hold: Hold | None = None) -> None:
        """`won` has the tokens, seed and loss of the winning runs."""
        self.names, self.label = names, line_label(names)
        # Whether its losses are those of an evaluation that all lines share.
        self.is_shared = "measure" in won
        self.is_baseline = "baseline" in won and bool(won["baseline"].any())
        self.by_seed = won.groupby(["tokens", "seed"])["loss"].mean().unstack().dropna(how="all")
        self.tokens = self.by_seed.index.to_numpy(float)
        self.mean = self.by_seed.mean(axis=1).to_numpy(float)
        # Seeds tell of noise along a trunk only if each has every horizon.
        self.paired = bool(self.by_seed.notna().all(axis=None))
        self.losses = self.by_seed.to_numpy(float) if self.paired else self.mean[:, None]
        self.hold = hold
        self.fit = self._fit(slice(None))
        self.without_longest = self.fit and self._fit(slice(None, -1))
        self.without_shortest = self.fit and self._fit(slice(1, None))

    def _fit(self, kept: slice) -> Fit | HeldFit | None:
        tokens, losses = self.tokens[kept], self.losses[kept]
        if self.hold:
            return held_fit_if_possible(tokens, losses, self.hold)
        return fit_if_possible(tokens, losses)

    @property
    def holdout_error(self) -> float:
        """Predicted less measured, at the longest horizon, for a fit that has not seen it."""
        if not self.without_longest:
            return math.nan
        return float(self.without_longest.curve(self.tokens)[-1] - self.mean[-1])

    @property
    def doubtful(self) -> bool:
        return bool(self._doubts())

    def _doubts(self) -> list[str]:
        notes = []
        if len(self.tokens) < PARAMETERS and not self.fit:
            notes.append(
                f"a fit needs three horizons with a winner, and there are {len(self.tokens)}"
            )
        if (np.diff(self.mean) >= 0).any():
            notes.append("the loss does not fall at every horizon")
        if self.fit and not self.fit.degrees_of_freedom:
            points = "two" if self.hold else "three"
            # At a bound the curve can miss them.
            verdict = "prove nothing" if self.fit.at_bound else "fit exactly and prove nothing"
            notes.append(f"{points} points {verdict}")
        if self.fit and self.fit.at_bound:
            notes.append(f"{'alpha' if self.fit.curve.E else 'E'} is at its bound")
        if self.without_longest and abs(self.holdout_error) > POOR_PREDICTION * abs(
            self.mean[-2] - self.mean[-1]
        ):
            notes.append("the form predicts the longest horizon poorly")
        return notes

    def notes(self) -> list[str]:
        notes = self._doubts()
        if self.hold:
            notes.append(
                f"{self.hold.name} is held at {self.hold.value:g}, so there is no interval"
            )
        elif self.fit and self.losses.shape[1] == 1:
            seeds = "one seed" if self.paired else "seeds that differ between horizons"
            notes.append(
                f"with {seeds}, the curve has no band, since a seed's luck leaves no trace"
            )
        return notes

    def prediction(self, tokens: float) -> dict[str, float]:
        assert self.fit
        at = np.array([tokens])
        (loss,), ((low,), (high,)) = self.fit.curve(at), self.fit.band(at)
        losses = {"loss": float(loss), "loss_low": float(low), "loss_high": float(high)}
        return {"tokens": tokens} | losses

    def row(self) -> dict[str, Any]:
        row = {"horizons": len(self.tokens), "note": "; ".join(self.notes())}
        if self.fit:
            low, high = self.fit.alpha_interval()
            row |= vars(self.fit.curve)
            row |= {"alpha_low": low, "alpha_high": high, "holdout_error": self.holdout_error}
        if self.without_shortest:
            curve = self.without_shortest.curve
            row |= {"E_without_shortest": curve.E, "alpha_without_shortest": curve.alpha}
        return row


def scalings(runs: pd.DataFrame, best: pd.DataFrame) -> list[Scaling]:
    won = winning_runs(runs, best)
    return [Scaling(names, matching(won, names)) for names, _ in by_line(runs)]


def fit_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    # A model of the loss seldom runs a winner's neighbours, and has `horizon_trends` for this.
    optima = best.iloc[:0] if is_modelled(runs) else best
    rows = [
        line.names | line.row() | rates.lr_trend(matching(optima, line.names))
        for line in scalings(runs, best)
    ]
    return leading(rows, ["method", *COLUMNS, *compared_columns(runs), *rates.COLUMNS])
