"""The race's saving and regret on simulated sweeps, with other noise, grids and drift."""

import itertools
import math
import random
import statistics
from dataclasses import dataclass, replace

from trunkline.studies.horizon.lines import Candidate
from trunkline.studies.horizon.search.policies import prune
from trunkline.studies.horizon.search.state import Search

SWEEPS = 300
FORK = 0.9


@dataclass(frozen=True)
class World:
    """Losses are a bowl around a best point, which moves with each doubling of the horizon."""

    rates: int = 6
    betas: int = 3
    horizons: tuple[float, ...] = (20, 40, 80, 120, 160)
    # Nats that a point loses one step of the grid from the best.
    depth: float = 0.006
    # The sd of a run's loss. Half of its variance stays with the trunk.
    noise: float = 0.003
    # Steps of the grid for each doubling: down in lr, and up in beta2.
    drift: float = 0.5


WORLDS = {
    "usual": World(),
    "a third of the noise": World(noise=0.001),
    "three times the noise": World(noise=0.009),
    "no drift": World(drift=0),
    "twice the drift": World(drift=1),
    "drift the other way": World(drift=-0.5),
    "flat bowl": World(depth=0.001),
    "small grid": World(rates=4, betas=1),
    "large grid": World(rates=10, betas=5),
    "eight horizons": World(horizons=(5, 10, 20, 40, 80, 160, 320, 640), drift=0.3),
}


def simulate(world: World, generator: random.Random) -> Search:
    sizes = (world.rates, 2, world.betas)
    configs, seeds = list(itertools.product(*map(range, sizes))), (0, 1, 2)
    centre = [generator.uniform(0, size - 1) for size in sizes]
    middle = math.sqrt(world.horizons[0] * world.horizons[-1])
    losses = {}
    for config, seed in itertools.product(configs, seeds):
        trunk = generator.gauss(0, world.noise / math.sqrt(2))
        for horizon in world.horizons:
            moved = world.drift * math.log2(horizon / middle)
            best = (centre[0] - moved, centre[1], centre[2] + moved)
            bowl = world.depth * math.dist(config, best) ** 2
            of_run = generator.gauss(0, world.noise / math.sqrt(2))
            losses[Candidate(config, seed, horizon)] = 3 + horizon**-0.4 + bowl + trunk + of_run
    return Search(("lr", "beta1", "beta2"), configs, seeds, world.horizons, losses.get)


def tokens(search: Search) -> float:
    total, reached = 0.0, {}
    for config, seed, horizon in sorted(search.asked):
        total += horizon - reached.get((config, seed), 0)
        reached[config, seed] = FORK * horizon
    return total


def score(search: Search, policy: str) -> tuple[float, float]:
    """How many times fewer tokens than the whole grid, and the worst horizon's regret."""
    whole, pruned = (
        prune(replace(search, asked={}, winners={}), name, need_winners=True)
        for name in ("none", policy)
    )

    def mean(winners: dict, horizon: float) -> float:
        trials = (Candidate(winners[horizon], seed, horizon) for seed in search.seeds)
        return statistics.fmean(map(search.outcome, trials))

    regrets = (mean(pruned.winners, h) - mean(whole.winners, h) for h in search.horizons)
    return tokens(whole) / tokens(pruned), max(regrets)


def measure(world: World, policy: str, sweeps: int = SWEEPS) -> tuple[float, float, float]:
    """The median saving, and the median and 90th percentile of the regret."""
    generator = random.Random(0)
    scores = [score(simulate(world, generator), policy) for _ in range(sweeps)]
    savings, regrets = zip(*scores, strict=True)
    worst = statistics.quantiles(regrets, n=10)[-1]
    return statistics.median(savings), statistics.median(regrets), worst


if __name__ == "__main__":
    for name, world in WORLDS.items():
        cells = (
            "{}: {:4.1f}x, regret {:.4f} ({:.4f})".format(policy, *measure(world, policy))
            for policy in ("race", "lr_ceiling")
        )
        print(f"{name:22}", *cells, sep="   ")
