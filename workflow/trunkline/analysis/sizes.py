"""Loss over model sizes and budgets, with the checks that say how far to trust its fit.

`Sizes` gives the winners of lines that differ only in their model to `joint_fit.py`. It fits again
without the costliest run, and without each size's shortest. Its row has the exponents, those
checks, and the compute-optimal split of a budget into parameters and tokens.
"""

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trunkline.analysis.columns import Names, by_active_size, by_line, leading, line_label, unit_in
from trunkline.analysis.joint_fit import (
    EXPONENT_BOUNDS,
    FLOPS_PER_PARAMETER_AND_TOKEN,
    JointFit,
    Objective,
    shortfall,
)
from trunkline.analysis.winners import as_reported
from trunkline.sweep.ladder import interval_around

COLUMNS = [
    *("E", "A", "alpha", "alpha_low", "alpha_high", "B", "beta", "beta_low", "beta_high"),
    *("holdout_error", "objective", "points", "sizes"),
    *("E_without_shortest", "alpha_without_shortest", "beta_without_shortest"),
    *("params_exponent", "flops", "optimal_params", "optimal_params_low", "optimal_params_high"),
    *("optimal_tokens", "optimal_loss", "note"),
]
# A held-out error, as a share of the loss.
POOR_PREDICTION = 0.02
# A best size that lies this many times beyond those tried rests on the form alone.
MOST_REACH = 10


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
        """The predicted minus the measured loss of the costliest run, by a fit without it."""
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
        if not self.gives_advice:
            notes.append(
                "these runs do not fix the best size, so add sizes that lie further apart, each "
                "at several budgets"
            )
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
        """Predict a loss. Beyond the runs the form errs too, so the interval is a forecast's."""
        losses = self._with_interval("loss", lambda surface: surface(params, tokens))
        spans = zip(
            (self.params, self.tokens, self.flops),
            (params, tokens, FLOPS_PER_PARAMETER_AND_TOKEN * params * tokens),
            strict=True,
        )
        if not all(known.min() <= value <= known.max() for known, value in spans):
            runs = self.params, self.tokens, self.losses
            low, high = interval_around(losses["loss"], *runs, at=(params, tokens))
            losses |= {"loss_low": low, "loss_high": high}
        return {"params": params, "tokens": tokens} | losses

    @cached_property
    def gives_advice(self) -> bool:
        """Whether the runs fix how size trades against tokens, so that a best size can be named."""
        if not self.fit or self.fit.at_bound:
            return False
        best, _ = self.fit.surface.optimal(float(self.flops.max()))
        return bool(self.params.min() / MOST_REACH <= best <= self.params.max() * MOST_REACH)

    def _best_split(self, flops: float) -> dict[str, float]:
        assert self.fit
        surface = self.fit.surface
        row = self._with_interval("optimal_params", lambda other: other.optimal(flops)[0])
        low, high = row["optimal_params_low"], row["optimal_params_high"]
        if not (flops <= self.flops.max() and 0 < low < high < math.inf):
            row |= {"optimal_params_low": math.nan, "optimal_params_high": math.nan}
        params, tokens = surface.optimal(flops)
        row |= {"params_exponent": surface.params_exponent, "flops": flops}
        return row | {"optimal_tokens": tokens, "optimal_loss": float(surface(params, tokens))}

    def row(self, flops: float | None = None) -> dict[str, Any]:
        """Make the fit's row, with the best split of `flops`, or of the costliest run's compute."""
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
        row |= self._best_split(budget) if self.gives_advice else {}
        shortest = pd.Series(self.tokens).groupby(self.params).transform("min").to_numpy()
        rest = self._fit(self.tokens > shortest)
        if rest:
            for name in ("E", "alpha", "beta"):
                row[f"{name}_without_shortest"] = getattr(rest.surface, name)
        return row


def sizes(best: pd.DataFrame) -> list[Sizes]:
    """Make a `Sizes` for each set of lines that differ only in their model."""
    if "model" not in best:
        return []
    lines = by_line(
        as_reported(by_active_size(best))
        .drop(columns="model")
        .rename(columns={"loss_mean": "loss"})
    )
    return [Sizes(names, won) for names, won in lines if won["params"].nunique() > 1]


def sizes_table(best: pd.DataFrame) -> pd.DataFrame:
    return leading([line.names | line.row() for line in sizes(best)], ["method", *COLUMNS])
