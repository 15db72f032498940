"""Searches on made-up losses."""

import functools
import itertools
import math
import runpy

from tests.support.studies import ROOT
from trunkline.sweep.policies import prune
from trunkline.sweep.scales import lattice
from trunkline.sweep.search import Search, Span

RATES = [0.001 * 2**step for step in range(6)]


@functools.cache
def benchmark(name):
    return runpy.run_path(ROOT / f"benchmarks/{name}.py")


def bowl(best_lr):
    """A loss of the settings by name and the horizon, which is lowest at this lr."""
    return lambda at, horizon: 3 + horizon**-0.5 + 0.006 * math.log2(at["lr"] / best_lr) ** 2


def search_of(loss, grid, horizons=(10, 20, 40), seeds=(1, 2), extend=(), **fields):
    def outcome(run):
        return loss(dict(zip(grid, run.config, strict=True)), run.horizon) + 0.001 * run.seed

    def span(config, horizon):
        return Span(config, 900 * horizon, 1000 * horizon)

    configs = list(itertools.product(*grid.values()))
    lattices = {name: lattice(name, grid[name]) for name in extend}
    return Search(list(grid), configs, seeds, horizons, outcome, span, lattices=lattices, **fields)


def searched(policy, *arguments, **keywords):
    search = search_of(*arguments, **keywords)
    prune([search], policy, need_winners=True)
    assert search.decided
    return search


def tokens(search):
    return benchmark("race_regret")["tokens"](search)
