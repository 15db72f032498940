"""Loss over model sizes and budgets, with the checks that say how far to trust its fit."""

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trunkline.stats.joint import (
    EXPONENT_BOUNDS,
    FLOPS_PER_PARAMETER_AND_TOKEN,
    JointFit,
    Objective,
    shortfall,
)
from trunkline.studies.horizon.columns import Names, by_line, leading, line_label, unit_in

COLUMNS = [
    *("E", "A", "alpha", "alpha_low", "alpha_high", "B", "beta", "beta_low", "beta_high"),
    *("holdout_error", "objective", "points", "sizes"),
    *("E_without_shortest", "alpha_without_shortest", "beta_without_shortest"),
    *("params_exponent", "flops", "optimal_params", "optimal_params_low", "optimal_params_high"),
    *("optimal_tokens", "optimal_loss", "note"),
]
# A held-out error, as a share of the loss.
POOR_PREDICTION = 0.02


class Sizes:
    """One line's winners over several model sizes, with their fit if there can be one."""

    def __init__(
        self, names: Names, runs: pd.DataFrame, shared: bool = False, objective: Objective = "huber"
    ) -> None:
        self.names, self.label = names, line_label(names)
        self.shared, self.objective = shared, objective
        self.unit = unit_in(runs)
        columns = ["params", "tokens", "loss"]
        runs = runs.sort_values(columns)
        self.params, self.tokens, self.losses = runs[columns].to_numpy(float).T
        self.flops = FLOPS_PER_PARAMETER_AND_TOKEN * self.params * self.tokens
        self.costliest = self.flops == self.flops.max()
        self.fit = self._fit(np.ones(len(runs), bool))

    def _fit(self, kept: NDArray[np.bool_]) -> JointFit | None:
        params, tokens = self.params[kept], self.tokens[kept]
        if shortfall(params, tokens, self.shared):
            return None
        return JointFit(params, tokens, self.losses[kept], self.shared, self.objective)

    @cached_property
    def holdout_error(self) -> float:
        """Predicted less measured, for the run with the most compute, by a fit without it."""
        fit = self._fit(~self.costliest)
        if not fit:
            return math.nan
        return float((fit.surface(self.params, self.tokens) - self.losses)[self.costliest].mean())

    def notes(self) -> list[str]:
        if not self.fit:
            return [shortfall(self.params, self.tokens, self.shared)]
        notes = []
        if self.fit.at_bound:
            notes.append("a parameter is at its bound")
        if not self.fit.resampled:
            notes.append("an interval needs twice as many runs as the fit has parameters")
        if abs(self.holdout_error) > POOR_PREDICTION * self.losses[self.costliest].mean():
            notes.append("the form predicts the costliest run poorly")
        if len(set(self.params)) == 3 and not self.shared:
            notes.append(
                "three sizes fix alpha exactly, so nothing tests it, and it has no interval"
            )
        return notes

    def _with_interval(self, name: str, quantity: Any) -> dict[str, float]:
        assert self.fit
        low, high = self.fit.interval(quantity, within_sizes=name == "beta" and not self.shared)
        return {name: float(quantity(self.fit.surface)), f"{name}_low": low, f"{name}_high": high}

    def prediction(self, params: float, tokens: float) -> dict[str, float]:
        losses = self._with_interval("loss", lambda surface: surface(params, tokens))
        return {"params": params, "tokens": tokens} | losses

    def row(self, flops: float | None = None) -> dict[str, Any]:
        """The fit's row, with the best split of `flops`, or else of the costliest run's compute."""
        row: dict[str, Any] = {"points": len(self.losses), "sizes": len(set(self.params))}
        row["note"] = "; ".join(self.notes())
        if not self.fit:
            return row
        surface, budget = self.fit.surface, flops or float(self.flops.max())
        row |= vars(surface) | {"objective": self.fit.error, "holdout_error": self.holdout_error}
        for name in ("alpha", "beta"):
            row |= self._with_interval(name, operator.attrgetter(name))
            # An end that the search's own bound has set is no limit.
            for end, bound, value in zip(
                ("low", "high"), EXPONENT_BOUNDS, (0.0, math.inf), strict=True
            ):
                reached = row[f"{name}_{end}"]
                is_beyond = reached < bound if end == "low" else reached > bound
                if is_beyond or math.isclose(reached, bound):
                    row[f"{name}_{end}"] = value
        row |= self._with_interval("optimal_params", lambda other: other.optimal(budget)[0])
        params, tokens = surface.optimal(budget)
        row |= {"params_exponent": surface.params_exponent, "flops": budget}
        row |= {"optimal_tokens": tokens, "optimal_loss": float(surface(params, tokens))}
        shortest = pd.Series(self.tokens).groupby(self.params).transform("min").to_numpy()
        rest = self._fit(self.tokens > shortest)
        if rest:
            for name in ("E", "alpha", "beta"):
                row[f"{name}_without_shortest"] = getattr(rest.surface, name)
        return row


def sizes(best: pd.DataFrame) -> list[Sizes]:
    """A `Sizes` for each set of lines that differ only in their model."""
    if "model" not in best:
        return []
    lines = by_line(best.drop(columns="model").rename(columns={"loss_mean": "loss"}))
    return [Sizes(names, won) for names, won in lines if won["params"].nunique() > 1]


def sizes_table(best: pd.DataFrame) -> pd.DataFrame:
    return leading([line.names | line.row() for line in sizes(best)], ["method", *COLUMNS])
