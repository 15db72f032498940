"""The policies' saving and regret on simulated sweeps, with other noise, grids and drift.

Arguments name the kinds of sweep. Without any, all are simulated.
"""

import itertools
import math
import random
import statistics
import sys
from dataclasses import dataclass, replace

from trunkline.sweep.lines import Candidate, Config
from trunkline.sweep.policies import prune
from trunkline.sweep.search import Search, Span

SWEEPS = 300
# The tokens of a horizon of 1.
TOKENS = 1000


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
    seeds: int = 3
    # The share of a run that a longer one continues from.
    fork: float = 0.9
    # How many steps the best lr rises with each step of beta2.
    tilt: float = 0.0
    # How many times as steep the bowl is above the best lr.
    skew: float = 1.0
    # How many steps above the best lr runs diverge.
    cliff: float = math.inf
    # The share of configurations that give no loss at a horizon, wherever they lie.
    holes: float = 0.0
    # The values of beta1, and of the batch size if that is tuned.
    first_betas: int = 2
    batches: int = 0
    # How many times as steep the bowl is across its diagonals: where beta1 and beta2 are unlike,
    # and where the lr does not follow the batch size.
    walls: float = 0.0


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
    "one seed, no trunks": World(10, 8, (20, 50, 100, 400), drift=0.3, seeds=1, fork=0),
    "a skewed valley": World(10, 8, seeds=1, tilt=0.5, skew=3),
    "a cliff": World(rates=8, cliff=1),
    "a cliff at the best lr": World(rates=8, cliff=0.25),
    "holes": World(holes=0.15),
    "all ten times as large": World(depth=0.06, noise=0.03),
}
# With one seed, the best of a large grid is lucky by some sd, so these have a large model's noise.
VALLEY = World(betas=6, first_betas=6, noise=0.001, depth=0.003, seeds=1, tilt=0.5, walls=10)
VALLEYS = {
    "a narrow valley, three settings": replace(VALLEY, horizons=(20,)),
    "the same, three horizons": replace(VALLEY, horizons=(20, 40, 80)),
    "a narrow valley, four settings": replace(
        VALLEY, betas=5, first_betas=5, batches=4, horizons=(20,)
    ),
    "the same, three horizons and seeds": replace(
        VALLEY, betas=5, first_betas=5, batches=4, horizons=(20, 40, 80), seeds=3
    ),
}
# In a valley, `model` gets this share of the whole grid's tokens.
VALLEY_SHARE = 1 / 8


def settings(steps: Config) -> Config:
    """A point of the grid as an lr, two betas and any batch size. Each step is a doubling."""
    betas = 1 - 0.1 / 2 ** steps[1], 1 - 0.05 / 2 ** steps[2]
    return 0.001 * 2 ** steps[0], *betas, *(16 * 2**step for step in steps[3:])


def excess(world: World, steps: Config, best: Config) -> float:
    """The loss of a point over that of the best, or NaN if it diverges."""
    lr, beta1, beta2, *batch = (own - ideal for own, ideal in zip(steps, best, strict=True))
    lr -= world.tilt * beta2
    if steps[0] and lr > world.cliff:
        return math.nan
    bowl = lr**2 * (world.skew if lr > 0 else 1) + beta1**2 + beta2**2 + sum(b**2 for b in batch)
    across = (beta1 - beta2) ** 2 + sum((lr - b) ** 2 for b in batch)
    return world.depth * (bowl + world.walls * across)


def simulate(world: World, generator: random.Random) -> Search:
    sizes = (world.rates, world.first_betas, world.betas, *[world.batches] * bool(world.batches))
    grid, seeds = list(itertools.product(*map(range, sizes))), range(world.seeds)
    centre = [generator.uniform(0, size - 1) for size in sizes]
    middle = math.sqrt(world.horizons[0] * world.horizons[-1])
    losses = {}
    for steps, seed in itertools.product(grid, seeds):
        trunk = generator.gauss(0, world.noise / math.sqrt(2))
        for horizon in world.horizons:
            moved = world.drift * math.log2(horizon / middle)
            best = (centre[0] - moved, centre[1], centre[2] + moved, *centre[3:])
            bowl = excess(world, steps, best)
            of_run = generator.gauss(0, world.noise / math.sqrt(2))
            run = Candidate(settings(steps), seed, horizon)
            losses[run] = 3 + horizon**-0.4 + bowl + trunk + of_run
    configs = list(map(settings, grid))
    places = list(itertools.product(configs, world.horizons))
    for config, horizon in generator.sample(places, round(world.holes * len(places))):
        losses |= {Candidate(config, seed, horizon): math.nan for seed in seeds}

    def span(config: Config, horizon: float) -> Span:
        return Span(config, round(world.fork * horizon * TOKENS), round(horizon * TOKENS))

    axes = ("lr", "beta1", "beta2", "batch_size")[: len(sizes)]
    return Search(axes, configs, seeds, world.horizons, losses.get, span)


def tokens(search: Search) -> int:
    total, reached = 0, {}
    for config, seed, horizon in sorted(search.asked):
        _, fork, length = search.span(config, horizon)
        total += length - reached.get((config, seed), 0)
        reached[config, seed] = fork
    return total


def played(search: Search, policy: str, allowance: int | None = None) -> Search:
    fresh = replace(search, asked={}, winners={}, decisions=[], allowance=allowance)
    prune([fresh], policy, need_winners=True)
    return fresh


def score(search: Search, policy: str, share: float | None = None) -> tuple[float, float]:
    """How many times fewer tokens than the whole grid, and the worst horizon's regret.

    The model gets a `share` of the grid's tokens, or else those that the race takes on the same
    sweep. As "model alone" it has no budget.
    """
    whole, allowance = played(search, "none"), None
    if policy == "model":
        allowance = round(share * tokens(whole)) if share else tokens(played(search, "race"))
    pruned = played(search, policy.removesuffix(" alone"), allowance)

    def mean(winners: dict, horizon: float) -> float:
        if horizon not in winners:
            return math.inf
        trials = (Candidate(winners[horizon], seed, horizon) for seed in search.seeds)
        return statistics.fmean(map(search.outcome, trials))

    regrets = (mean(pruned.winners, h) - mean(whole.winners, h) for h in search.horizons)
    return tokens(whole) / tokens(pruned), max(regrets)


def measure(
    world: World, policy: str, sweeps: int = SWEEPS, seed: int = 0
) -> tuple[float, float, float]:
    """The median saving, and the median and 90th percentile of the regret."""
    generator = random.Random(seed)
    share = VALLEY_SHARE if world.walls else None
    scores = [score(simulate(world, generator), policy, share) for _ in range(sweeps)]
    savings, regrets = zip(*scores, strict=True)
    worst = statistics.quantiles(regrets, n=10)[-1]
    return statistics.median(savings), statistics.median(regrets), worst


if __name__ == "__main__":
    for name in sys.argv[1:] or WORLDS | VALLEYS:
        world, sweeps = (WORLDS[name], SWEEPS) if name in WORLDS else (VALLEYS[name], SWEEPS // 3)
        cells = (
            "{}: {:4.1f}x, regret {:.4f} ({:.4f})".format(policy, *measure(world, policy, sweeps))
            for policy in ("model", "race", "lr_ceiling" if name in WORLDS else "model alone")
        )
        print(f"{name:34}", *cells, sep="   ", flush=True)
