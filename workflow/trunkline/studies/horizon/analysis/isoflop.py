"""An IsoFLOP study: the best size at each budget of compute, and how that size grows."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from trunkline.stats import isoflop
from trunkline.stats.isoflop import Profile
from trunkline.studies.horizon.analysis.winners import winning_runs
from trunkline.studies.horizon.columns import Names, by_line, leading, line_label

COLUMNS = ["flops", "best_params", "best_loss", "at_edge", "sizes", "size_to_add"]
FIT_COLUMNS = list(isoflop.Exponent._fields)


class IsoFlop:
    """One line's winners over sizes and budgets."""

    def __init__(self, names: Names, won: pd.DataFrame) -> None:
        """`won` has the flops, params, seed and loss of the winning runs."""
        self.names, self.label = names, line_label(names)
        by_seed = won.groupby(["flops", "params", "seed"])["loss"].mean().unstack()
        by_seed = by_seed.dropna(how="all")
        # Seeds tell of noise only if each has every point.
        losses = by_seed if by_seed.notna().all(axis=None) else by_seed.mean(axis=1).to_frame()
        self.profiles = [
            Profile(
                rows.index[0][0], rows.index.get_level_values(1).to_numpy(float), rows.to_numpy()
            )
            for _, rows in losses.groupby("flops")
        ]
        self.fit = isoflop.exponent(self.profiles)

    def rows(self) -> Iterator[dict[str, Any]]:
        for flops, params, losses in self.profiles:
            best = isoflop.minimum(params, losses.mean(axis=1))
            # One more step of the sizes' own spacing, beyond the edge.
            step = (params[-1] / params[0]) ** (1 / (len(params) - 1)) if len(params) > 1 else 2
            beyond = {"smallest": best.params / step, "largest": best.params * step, None: None}
            yield {
                "flops": flops,
                "best_params": best.params,
                "best_loss": best.loss,
                "at_edge": best.edge is not None,
                "sizes": len(params),
                "size_to_add": beyond[best.edge],
            }


def isoflops(runs: pd.DataFrame, best: pd.DataFrame) -> list[IsoFlop]:
    """An `IsoFlop` for each set of lines with budgets in FLOPs that differ only in their model."""
    if "flops" not in runs or "model" not in runs:
        return []
    won = winning_runs(runs, best).dropna(subset=["flops", "loss"]).drop(columns="model")
    return [IsoFlop(names, rows) for names, rows in by_line(won) if rows["params"].nunique() > 1]


def isoflop_tables(runs: pd.DataFrame, best: pd.DataFrame) -> dict[str, pd.DataFrame]:
    lines = isoflops(runs, best)
    minima = [line.names | row for line in lines for row in line.rows()]
    fits = [line.names | line.fit._asdict() for line in lines]
    return {
        "horizon_isoflop": leading(minima, ["method", *COLUMNS]),
        "horizon_isoflop_fit": leading(fits, ["method", *FIT_COLUMNS]),
    }
