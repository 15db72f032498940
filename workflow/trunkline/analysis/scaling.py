"""Each line's scaling curve, with the checks that say how far to trust it.

`Scaling` fits a power law to the losses of a line's winners. It fits again without the longest
horizon, to see how well that is predicted, and without the shortest, to see how far the parameters
move. Whatever casts doubt on the fit becomes a note in its row.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trunkline.analysis.columns import (
    Names,
    by_line,
    compared_columns,
    is_modelled,
    leading,
    line_label,
    matching,
)
from trunkline.analysis.power_law import (
    PARAMETERS,
    Fit,
    HeldFit,
    Hold,
    fit_if_possible,
    held_fit_if_possible,
)
from trunkline.analysis.winners import TREND_COLUMNS, judging_runs, lr_trend, winning_runs
from trunkline.sweep.ladder import interval_around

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
        self.validated_on = set(won.get("validated_on", ()))
        self.is_baseline = "baseline" in won and bool(won["baseline"].any())
        self.by_seed = won.groupby(["tokens", "seed"])["loss"].mean().unstack().dropna(how="all")
        if "most_seeds" in won and self.by_seed.notna().all().any():
            # Each horizon has had seeds until its own verdict. The curve takes those that all have.
            self.by_seed = self.by_seed.dropna(axis=1)
        self.tokens = self.by_seed.index.to_numpy(float)
        self.mean = self.by_seed.mean(axis=1).to_numpy(float)
        # Seeds tell of noise along a trunk only if each has every horizon.
        self.paired = bool(self.by_seed.notna().all(axis=None))
        self.losses = self.by_seed.to_numpy(float) if self.paired else self.mean[:, None]
        self.hold = hold

    @cached_property
    def fit(self) -> Fit | HeldFit | None:
        return self._fit(slice(None))

    @cached_property
    def without_longest(self) -> Fit | HeldFit | None:
        return self.fit and self._fit(slice(None, -1))

    @cached_property
    def without_shortest(self) -> Fit | HeldFit | None:
        return self.fit and self._fit(slice(1, None))

    def _fit(self, kept: slice) -> Fit | HeldFit | None:
        tokens, losses = self.tokens[kept], self.losses[kept]
        if self.hold:
            return held_fit_if_possible(tokens, losses, self.hold)
        return fit_if_possible(tokens, losses)

    @property
    def holdout_error(self) -> float:
        """The predicted minus the measured loss at the longest horizon, by a fit without it."""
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
        if not (self.hold or self.tokens[0] <= tokens <= self.tokens[-1]):
            # Beyond the runs the form errs too, so the interval is a forecast's.
            runs = np.ones_like(self.tokens), self.tokens, self.mean
            ends = interval_around(loss, *runs, at=(1, tokens))
            # Back-tests cannot see the luck of the seeds, which the band has.
            low = np.minimum(ends[0], np.fmin(low, loss))
            high = np.maximum(ends[1], np.fmax(high, loss))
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
    won = judging_runs(winning_runs(runs, best))
    return [Scaling(names, matching(won, names)) for names, _ in by_line(runs)]


def fit_table(runs: pd.DataFrame, best: pd.DataFrame) -> pd.DataFrame:
    # A model of the loss seldom runs a winner's neighbours, and has `horizon_trends` for this.
    optima = best.iloc[:0] if is_modelled(runs) else best
    rows = [
        line.names | line.row() | lr_trend(matching(optima, line.names))
        for line in scalings(runs, best)
    ]
    return leading(rows, ["method", *COLUMNS, *compared_columns(runs), *TREND_COLUMNS])
