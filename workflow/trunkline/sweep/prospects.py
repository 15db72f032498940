"""What an undecided search may yet cost: at the very most, and as one should expect.

The bound holds whatever the losses turn out to be. When runs diverge, a race or the model goes back
to configurations that it had dropped, so either can reach its whole grid, and under `extend` every
value that a setting may take. That is far more than a search usually asks for. So the expected cost
comes from playing the search to its end, on losses that are made up where none is known.
"""

import functools
import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trunkline.plan.section import RunsToCome
from trunkline.sweep.lines import Candidate, Config, config_order
from trunkline.sweep.scales import is_number
from trunkline.sweep.search import PendingRuns, Search

# The made-up losses, in nats: their fall from one horizon to the next, their rise with the squared
# steps from the best value of the rate and of any other setting, and the sd of their noise.
FALL, RATE_CURVATURE, CURVATURE, NOISE = 0.1, 0.01, 0.003, 0.002
# A search is played so often, unless it has more candidates than this.
PLAYS, MANY_CANDIDATES = 4, 2000

Losses = Mapping[Candidate, float]


def _configs_beyond(search: Search) -> int:
    """Count the configurations that `extend` could still add to a search."""
    if not search.lattices:
        return 0
    extended = {search.axes.index(name): values for name, values in search.lattices.items()}
    families = {
        tuple(... if at in extended and is_number(v) else v for at, v in enumerate(config))
        for config in search.configs
    }
    sizes = ([len(extended[at]) for at, v in enumerate(each) if v is ...] for each in families)
    return max(0, sum(map(math.prod, sizes)) - len(search.configs))


def most_pending(search: Search, policy: str, winner_seeds: int = 0) -> list[PendingRuns]:
    """Bound all that a search can still ask for."""
    if search.decided:
        return search.pending
    reached = max((run.horizon for run in search.asked), default=0.0)
    # These finish a horizon before the next. The others can come back to a shorter one, whose fork
    # a trunk has then passed without saving it.
    is_in_order = policy in ("race", "lr_ceiling") or not (policy == "model" or search.lattices)
    horizons = [h for h in search.horizons if h >= reached or policy in ("none", "model")]
    configs = search.tried(reached) if policy == "lr_ceiling" and reached else search.configs
    chosen = set(search.chosen) if search.chosen is not None and policy == "none" else None
    counts = Counter[tuple[float, float | None]]()
    for config, seed in ((config, seed) for config in configs for seed in search.seeds):
        before = None
        for horizon in search.horizons:
            run = Candidate(config, seed, horizon)
            if run in search.asked:
                before = horizon if search.leaves_a_state(run) else before
            elif horizon in horizons and (chosen is None or run in chosen):
                counts[horizon, before if is_in_order else None] += 1
                before = horizon
    beyond = _configs_beyond(search) * len(search.seeds)
    for horizon, before in zip(horizons, [None, *horizons], strict=False):
        counts[horizon, before if is_in_order else None] += beyond
    for horizon in search.reported:
        counts[horizon, None] += winner_seeds
    return [
        PendingRuns(horizon, runs, before) for (horizon, before), runs in counts.items() if runs
    ]


def within(pending: Sequence[RunsToCome], tokens: float) -> list[RunsToCome]:
    """Cut these runs' tokens in proportion, so that they add up to no more than so many."""
    total, most = sum(run.tokens_to_train * times for run, times in pending), max(0, int(tokens))
    if total <= most:
        return list(pending)
    cut = [
        RunsToCome(replace(run, tokens_to_train=run.tokens_to_train * most // total), times)
        for run, times in pending
    ]
    (run, times), *others = cut
    rest = most - sum(run.tokens_to_train * times for run, times in cut)
    one = RunsToCome(replace(run, tokens_to_train=run.tokens_to_train + rest), 1)
    return [one, *([RunsToCome(run, times - 1)] if times > 1 else []), *others]


def known_losses(search: Search) -> Losses:
    found = {run: search.outcome(run) for run in search.asked}
    return {run: loss for run, loss in found.items() if loss is not None}


def plays(searches: Sequence[Search]) -> int:
    candidates = sum(len(s.configs) * len(s.seeds) * len(s.horizons) for s in searches)
    return 1 if candidates > MANY_CANDIDATES else PLAYS


def made_up(search: Search, known: Losses, play: int) -> Callable[[Candidate], float]:
    """Give any candidate a loss: the known one, or else one from a bowl with noise.

    A configuration keeps the gap to the best that it last had. The bowl lies around the best one
    so far, and before any is known, around a random place within the grid.
    """
    levels, level = {}, 3.0
    for horizon in search.horizons:
        finite = (v for run, v in known.items() if run.horizon == horizon and math.isfinite(v))
        levels[horizon] = level = min(finite, default=level - FALL)
    by_horizon = sorted(known, key=lambda run: run.horizon)
    gaps = {run.config: known[run] - levels[run.horizon] for run in by_horizon}
    steps = [
        search.lattices.get(name)
        or [v for (v,) in sorted({(c[at],) for c in search.configs}, key=config_order)]
        for at, name in enumerate(search.axes)
    ]

    def place(config: Config) -> list[int]:
        return [each.index(v) if v in each else 0 for each, v in zip(steps, config, strict=True)]

    sound = [config for config, gap in gaps.items() if math.isfinite(gap)]
    best = min(sound, key=gaps.__getitem__) if sound else None
    if best is None:
        best = random.Random(play).choice(list(search.configs))

    @functools.cache
    def outcome(run: Candidate) -> float:
        if run in known:
            return known[run]
        distances = zip(search.axes, place(run.config), place(best), strict=True)
        rises = (
            (RATE_CURVATURE if n == "lr" else CURVATURE) * (a - b) ** 2 for n, a, b in distances
        )
        gap = gaps[run.config] if run.config in gaps else sum(rises)
        return levels[run.horizon] + gap + random.Random(f"{play} {run}").gauss(0, NOISE)

    return outcome
