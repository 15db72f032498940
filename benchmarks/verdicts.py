"""How often `winner_seeds: {margin, most}` errs, and how many seeds it takes, on real noise.

    python benchmarks/verdicts.py REPEATS.csv

The table has repeats of training runs: the columns `setup` and `loss`. Two lines draw their
losses from one set-up's repeats, and an effect is taken off those of the second.
"""

import argparse
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from trunkline.sweep.lines import Candidate, Line
from trunkline.sweep.policies import prune
from trunkline.sweep.search import Search
from trunkline.sweep.verdicts import (
    Rival,
    level_of_a_look,
    seed_until_decided,
    t_interval,
    verdict_of,
)

MARGIN, MOST = 0.002, 16


def _loss(losses: np.ndarray, run: Candidate) -> float:
    return float(losses[run.seed])


def decided(losses: np.ndarray) -> tuple[str, int]:
    """Give two lines seeds as a study would, and return the verdict and the seeds that each had."""
    rivals = []
    for name, own in zip("ab", losses, strict=True):
        line = Line(parts={}, names={"line": name}, grids=[], lattices={}, horizons=[], place="")
        search = Search(["lr"], [(1,)], [-1], [1], functools.partial(_loss, own))
        rivals.append(Rival(line, search, name == "a", None))
    prune([rival.search for rival in rivals], "none", range(MOST), in_rounds=True)
    seed_until_decided(rivals, range(MOST), MARGIN, shared_measure=False)
    seeds = len(rivals[1].search.asked) - 1
    _, low, high = t_interval((losses[1] - losses[0])[:seeds].tolist(), level_of_a_look(MOST))
    return verdict_of(low, high, margin=MARGIN), seeds


def simulate(recipes: Sequence[np.ndarray], effect: float, trials: int) -> dict[str, float]:
    generator, found = np.random.default_rng(0), []
    for trial in range(trials):
        losses = generator.choice(recipes[trial % len(recipes)], (2, MOST))
        found.append(decided(losses - np.array([[0], [effect]])))
    table = pd.DataFrame(found, columns=["verdict", "seeds"])
    shares = {name: (table["verdict"] == name).mean() for name in ("better", "worse", "equivalent")}
    return shares | {"seeds": table["seeds"].mean()}


def repeats(path: str) -> list[np.ndarray]:
    """Read each set-up's noise. It is widened so that draws from it have the repeats' own sd."""
    groups = (rows.to_numpy() for _, rows in pd.read_csv(path).groupby("setup")["loss"])
    return [(each - each.mean()) * np.sqrt(len(each) / (len(each) - 1)) for each in groups]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--trials", type=int, default=10_000)
    given = parser.parse_args()
    recipes = repeats(given.table)
    print(pd.DataFrame({e: simulate(recipes, e, given.trials) for e in (0, 0.002, 0.005)}).T)
