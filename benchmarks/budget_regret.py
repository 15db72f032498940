"""The budget planner replayed on the published sweep, beside an evenly thinned grid.

A run that the source pruned is paid for and gives no loss. Regret is the pick's mean loss over all
recorded seeds, less the best that was recorded, at each method and horizon.
"""

import contextlib
import io
import itertools
import math
import tempfile
import time
from collections.abc import Iterable

import numpy as np
import pandas as pd
from speed.studies import prepared, published_sweep

from trunkline.analysis.winners import mean_losses
from trunkline.plan.section import Section
from trunkline.studies.published.tables import published_tables

SHARES, TUNED = (0.1, 0.2, 0.5), ["lr", "beta1", "beta2"]
KEYS = ["method", "horizon", *TUNED, "seed"]
RUNS = published_tables()["horizon_runs"]
SPENT = int((RUNS["tokens"] - RUNS["start_tokens"]).sum())


def planned(**changes: object) -> Section:
    with contextlib.redirect_stdout(io.StringIO()):
        return prepared(published_sweep(**changes)).sections["horizon"]


def as_table(section: Section) -> pd.DataFrame:
    recipes = {run.identity: run.job.recipe.plain() for run in section.runs}
    rows = (
        names | names["settings"] | {key: recipes[identity][key] for key in ("horizon", "seed")}
        for identity, names in section.rows
    )
    return pd.DataFrame(rows)[[*KEYS, "winner_seed"]]


def regrets(chosen: pd.DataFrame) -> list[float]:
    """NaN where no chosen run of a horizon was recorded."""
    known, found = chosen.merge(RUNS[[*KEYS, "loss"]], on=KEYS), []
    for (method, horizon), stage in RUNS.groupby(KEYS[:2]):
        means = stage.groupby(TUNED)["loss"].mean()
        picks = mean_losses(
            known[(known["method"] == method) & (known["horizon"] == horizon)], TUNED
        )
        found.append(means[tuple(picks[TUNED].iloc[0])] - means.min() if len(picks) else math.nan)
    return found


def spaced(values: list[float], count: int) -> list[float]:
    """The middles of equal parts of an axis."""
    return [values[(2 * n + 1) * len(values) // (2 * count)] for n in range(count)]


def thinned_grids(whole: pd.DataFrame, trunk_tokens: float, budget: int) -> list[pd.DataFrame]:
    """Every horizon, with the same count of each axis for both methods. The largest that fit."""
    found: dict[int, list[pd.DataFrame]] = {}
    sizes = whole.groupby("method")[[*TUNED, "seed"]].nunique().min()
    for counts in itertools.product(*(range(1, size + 1) for size in sizes)):
        parts = []
        for _, rows in whole.groupby("method"):
            for name, count in zip(TUNED, counts, strict=False):
                rows = rows[rows[name].isin(spaced(sorted(set(rows[name])), count))]
            parts.append(rows[rows["seed"].isin(sorted(set(rows["seed"]))[: counts[-1]])])
        trunks = 2 * math.prod(counts)
        # Seeds only once the grid is whole, since a thinned grid is for finding the settings.
        if trunks * trunk_tokens <= budget and (
            counts[-1] == 1 or counts[:-1] == tuple(sizes)[:-1]
        ):
            found.setdefault(trunks, []).append(pd.concat(parts))
    return found[max(found)]


def words(found: Iterable[float]) -> str:
    values = np.array(list(found))
    known = values[~np.isnan(values)]
    return (
        f"mean {known.mean():.4f}, largest {known.max():.4f}, no pick at {len(values) - len(known)}"
    )


def main() -> None:
    section = planned()
    whole = as_table(section)
    trunk_tokens = section.cost()["tokens_to_train"] * whole["horizon"].nunique() / len(whole)
    for share in SHARES:
        began = time.perf_counter()
        budget = int(share * SPENT)
        section = planned(budget={"tokens": budget})
        seconds, chosen = time.perf_counter() - began, as_table(section)
        print(f"{share:.0%} = {budget:,} tokens: {len(chosen)} runs, planned in {seconds:.1f} s")
        print(f"  planner: {words(regrets(chosen))}")
        for grid in thinned_grids(whole, trunk_tokens, budget):
            shape = " x ".join(map(str, grid[grid["method"] == "sync"][TUNED].nunique()))
            print(f"  thinned to {shape}: {words(regrets(grid))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
