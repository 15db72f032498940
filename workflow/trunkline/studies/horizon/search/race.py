"""The race: one seed for every configuration, all seeds for the best, and a shrinking field."""

import math
import statistics
from collections.abc import Iterator, Sequence

from trunkline.studies.horizon.lines import Config, config_order
from trunkline.studies.horizon.search.extension import extend, outward
from trunkline.studies.horizon.search.state import PendingRuns, Search

FINALISTS = 2
# The share of the field that a horizon passes on, and the fewest places that it leaves.
SHARE, FEWEST = 1 / 4, 4
# How far behind the leader, in sd of a gap, a configuration may be: to go on, and to get all seeds.
TO_GO_ON, TO_CONTEND = 6.0, 1.0
# Which way a setting's best value tends to move as the horizon grows.
DRIFT = {"lr": -1, "beta2": +1}


def next_quota(places: int) -> int:
    """How many places the next horizon has, after one with this many."""
    return min(places, max(FEWEST, math.ceil(places * SHARE)))


class Noise:
    """The sd of the gap between two configurations on one seed, pooled over the finals so far."""

    def __init__(self) -> None:
        self.squares, self.degrees = 0.0, 0

    def add(self, a: Sequence[float], b: Sequence[float]) -> None:
        gaps = [x - y for x, y in zip(a, b, strict=True)]
        self.squares += statistics.pvariance(gaps) * len(gaps)
        self.degrees += len(gaps) - 1

    def margin(self, sds: float) -> float:
        return sds * math.sqrt(self.squares / self.degrees) if self.degrees else math.inf


def neighbours(search: Search, config: Config) -> Iterator[tuple[Config, str]]:
    """The configurations that are one step along an axis's drift, each with words for that step."""
    for name, direction in DRIFT.items():
        if name not in search.axes:
            continue
        axis = search.axes.index(name)
        beyond = [
            other
            for other in search.configs
            if (other[axis] - config[axis]) * direction > 0
            and other[:axis] + other[axis + 1 :] == config[:axis] + config[axis + 1 :]
        ]
        if beyond and direction > 0:
            yield min(beyond), f"next higher {name}"
        elif beyond:
            yield max(beyond), f"next lower {name}"


def _pending(search: Search, horizon: float, places: int) -> list[PendingRuns]:
    """A bound on what the race can ask for after a horizon's first seed."""
    seeds = FINALISTS * (len(search.seeds) - 1)
    found = [PendingRuns(horizon, seeds, None)]
    for longer, before in search.after(horizon):
        places = next_quota(places)
        # A neighbour may have dropped out earlier, and a finalist may be new to the other seeds.
        recalled = min(places - 1, len(DRIFT.keys() & set(search.axes)))
        found += [
            PendingRuns(longer, places - recalled, before),
            PendingRuns(longer, recalled + seeds, None),
        ]
    return found


def _final(
    search: Search, horizon: float, gaps: dict[Config, float], noise: Noise, failed: set[Config]
) -> dict[Config, list[float]]:
    """Run the best on every seed. Others step in only if all of those fail."""
    while gaps.keys() - failed:
        waiting = [config for config in gaps if config not in failed]
        near = gaps[waiting[0]] + noise.margin(TO_CONTEND)
        finalists = [config for config in waiting[:FINALISTS] if gaps[config] <= near]
        losses = search.losses(finalists, search.seeds, horizon)
        known = {
            made.config for made in search.decisions if made[::2] == (horizon, "gets all seeds")
        }
        for config in (config for config in finalists if config not in known):
            reason = f"{gaps[config]:.2g} {search.unit} behind the leader on seed {search.seeds[0]}"
            search.decide(horizon, config, "gets all seeds", reason)
        failed |= set(finalists) - set(losses)
        if losses:
            return losses
    return {}


def _stand_ins(search: Search, horizon: float, failed: set[Config], places: int) -> list[Config]:
    """Those that come back when a horizon's whole field has failed: the last to drop out."""
    first_seed, tried = search.seeds[0], set(search.tried(horizon))
    standing = {}
    for run in search.asked:
        if run.seed == first_seed and run.config not in tried:
            loss = search.loss(run)
            rank = math.inf if math.isnan(loss) else loss
            standing[run.config] = (run.config in failed, -run.horizon, rank)
    return sorted(standing, key=standing.__getitem__)[:places]


def _gaps(search: Search, horizon: float, alive: list[Config]) -> dict[Config, float]:
    """How far each configuration with a loss is behind the leader on the first seed, best first."""
    first = search.losses(alive, search.seeds[:1], horizon)
    lowest = min((loss for (loss,) in first.values()), default=0.0)
    return {config: loss - lowest for config, (loss,) in first.items()}


def _heat(
    search: Search, horizon: float, alive: list[Config], noise: Noise, failed: set[Config]
) -> tuple[dict[Config, float], dict[Config, list[float]]]:
    """Run one horizon, and return the gaps on the first seed and the finalists' losses.

    The field grows while its best lies at an edge that may be left, or while nothing can win.
    """
    places, finals = len(alive), dict[Config, list[float]]()
    while True:
        gaps = _gaps(search, horizon, alive)
        failed |= set(alive) - set(gaps)
        best = next((config for config in gaps if config not in failed), None)
        additions = outward(search, best, alive) if best else {}
        if not additions:
            finals |= _final(search, horizon, gaps, noise, failed)
            finals = search.losses(list(finals), search.seeds, horizon)
            best = next(iter(finals), None)
            additions = outward(search, best, alive) if best else {}
        if not best:
            recalled = _stand_ins(search, horizon, failed, places)
            additions = dict.fromkeys(recalled, "all that were left gave no loss")
            additions = additions or outward(search, None, alive)
        if not additions:
            return gaps, finals
        extend(search, additions, horizon)
        failed -= additions.keys()
        alive = [*alive, *additions]


def race(search: Search, need_winners: bool) -> None:
    """Race a line's configurations. Each horizon finds its winner, needed or not."""
    alive, places = list(search.configs), len(search.configs)
    noise, failed = Noise(), set[Config]()
    for horizon in search.horizons:
        search.pending = _pending(search, horizon, places)
        gaps, finals = _heat(search, horizon, alive, noise, failed)
        if len(finals) > 1:
            noise.add(*list(finals.values())[:FINALISTS])
        winner = search.crown(finals, horizon)
        for config in sorted(failed.intersection(search.tried(horizon)), key=config_order):
            search.decide(horizon, config, "dropped", "a run of it gave no loss")
        if winner is None or horizon == search.horizons[-1]:
            return
        places = next_quota(places)
        gaps = {config: gap for config, gap in gaps.items() if config not in failed}
        alive = _survivors(search, horizon, gaps, noise.margin(TO_GO_ON), places, failed)


def _survivors(
    search: Search,
    horizon: float,
    gaps: dict[Config, float],
    margin: float,
    places: int,
    failed: set[Config],
) -> list[Config]:
    """Decide which configurations go on to the next horizon, and return them."""
    winner = search.winners[horizon]
    kept = {winner: "it is the winner"}
    for config, side in neighbours(search, winner):
        # One place is always left to merit.
        if config not in failed and len(kept) < places - 1:
            kept[config] = f"it is the winner at the {side}"
    dropped = {}
    for config, gap in gaps.items():
        behind = f"{gap:.2g} {search.unit} behind the leader"
        if config in kept:
            continue
        if gap > margin:
            dropped[config] = f"{behind}, and seed noise allows {margin:.2g}"
        elif len(kept) == places:
            dropped[config] = f"{behind}, and all {places} places are taken"
        else:
            kept[config] = f"{behind}, within the {places} places"
    for decision, reasons in (("kept", kept), ("dropped", dropped)):
        for config, reason in reasons.items():
            search.decide(horizon, config, decision, reason)
    return list(kept)
