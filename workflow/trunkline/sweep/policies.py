"""The pruning policies but `model`, and `prune`, which runs any of them.

`none` asks for the whole grid at once. `lr_ceiling` drops the rates above each horizon's winner.
`race` is successive halving: one seed for every configuration, all seeds for the best two, and a
quarter of the field for the next horizon. It keeps the winner's neighbours on the side to which
a best value tends to drift. `docs/pruning.md` describes them for users.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from trunkline.sweep.lines import Candidate, Config, config_order
from trunkline.sweep.search import PendingRuns, Search, UndecidedError, extend, outward
from trunkline.sweep.verdicts import looks

FINALISTS = 2
# The share of the field that a horizon passes on, and the fewest places that it leaves.
SHARE, FEWEST = 1 / 4, 4
# How far behind the leader, in sd of a gap, a configuration may be: to go on, and to get all seeds.
TO_GO_ON, TO_CONTEND = 6.0, 1.0
# Which way a setting's best value tends to move as the horizon grows.
DRIFT = {"lr": -1, "beta2": +1}


def next_quota(places: int) -> int:
    """Count the places that the next horizon has, after one with this many."""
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
    """List the configurations one step along each axis's drift, with words for the step."""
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
    """Bound what the race can ask for after a horizon's first seed."""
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


def _recalled(search: Search, horizon: float, failed: set[Config], places: int) -> list[Config]:
    """Pick configurations to bring back when all others have failed: the last to drop out."""
    first_seed, tried = search.seeds[0], set(search.tried(horizon))
    standing = {}
    for run in search.asked:
        if run.seed == first_seed and run.config not in tried:
            loss = search.loss(run)
            rank = math.inf if math.isnan(loss) else loss
            standing[run.config] = (run.config in failed, -run.horizon, rank)
    return sorted(standing, key=standing.__getitem__)[:places]


def _gaps(search: Search, horizon: float, alive: list[Config]) -> dict[Config, float]:
    """Run the first seed, and give each finite loss's distance from the best, best first."""
    first = search.losses(alive, search.seeds[:1], horizon)
    lowest = min((loss for (loss,) in first.values()), default=0.0)
    return {config: loss - lowest for config, (loss,) in first.items()}


def _run_horizon(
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
            recalled = _recalled(search, horizon, failed, places)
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
        gaps, finals = _run_horizon(search, horizon, alive, noise, failed)
        if len(finals) > 1:
            noise.add(*list(finals.values())[:FINALISTS])
        winner = search.record_winner(finals, horizon)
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


def unpruned(search: Search, need_winners: bool) -> None:
    """Ask for the whole grid at once. Only the winners, and what lies beyond an edge, wait."""
    fields = {horizon: list(search.configs) for horizon in search.horizons}
    for horizon in search.horizons:
        search.ask(search.configs, search.seeds, horizon)
    if not (need_winners or search.lattices):
        return
    while True:
        ranked = {h: search.losses(field, search.seeds, h) for h, field in fields.items()}
        asked = len(search.asked)
        found: dict[float, list[Config]] = {horizon: [] for horizon in fields}
        for horizon, field in fields.items():
            additions = outward(search, next(iter(ranked[horizon]), None), field, whole_edge=True)
            extend(search, additions, horizon)
            # The losses along a setting can have two dips, so a longer horizon may not get there.
            for longer in (h for h in search.horizons if h >= horizon):
                search.ask(additions, search.seeds, longer)
                found[longer] += additions
        fields = {
            horizon: list(dict.fromkeys(fields[horizon] + found[horizon])) for horizon in fields
        }
        if len(search.asked) == asked:
            break
    for horizon, losses in ranked.items():
        search.record_winner(losses, horizon)


def tuning_seeds(candidates: Iterable[Candidate]) -> dict[float, list[int]]:
    """Find each horizon's seeds that all its configurations have. Only those pick a winner."""
    found: dict[float, dict[Config, set[int]]] = {}
    for config, seed, horizon in candidates:
        found.setdefault(horizon, {}).setdefault(config, set()).add(seed)
    return {
        horizon: sorted(set.intersection(*by_config.values()))
        for horizon, by_config in found.items()
    }


def as_chosen(chosen: Sequence[Candidate], search: Search, need_winners: bool) -> None:
    """Ask for exactly the runs that a budget has bought."""
    search.asked |= dict.fromkeys(chosen)
    if not need_winners:
        return
    for horizon, seeds in sorted(tuning_seeds(chosen).items()):
        configs = list(dict.fromkeys(run.config for run in chosen if run.horizon == horizon))
        search.record_winner(search.losses(configs, seeds, horizon), horizon)


def lr_ceiling(search: Search, need_winners: bool) -> None:
    """Pass every rate at or below a horizon's winner on to the next horizon."""
    alive, lr = list(search.configs), search.axes.index("lr")
    for horizon in search.horizons:
        runs = len(alive) * len(search.seeds)
        search.pending = [
            PendingRuns(longer, runs, before) for longer, before in search.after(horizon)
        ]
        winner = search.record_winner(search.losses(alive, search.seeds, horizon), horizon)
        if winner is None or not search.pending:
            continue
        for config in alive:
            above = config[lr] > winner[lr]
            reason = f"its lr is {'' if above else 'not '}above the winner's, {winner[lr]:g}"
            search.decide(horizon, config, "dropped" if above else "kept", reason)
        alive = [config for config in alive if config[lr] <= winner[lr]]


POLICIES: dict[str, Callable[[Search, bool], None]] = {
    "none": unpruned,
    "lr_ceiling": lr_ceiling,
    "race": race,
}


def _on_its_own(search: Search, policy: str, need_winners: bool) -> None:
    search.decided = True
    try:
        if search.chosen is not None and policy == "none":
            as_chosen(search.chosen, search, need_winners)
        else:
            POLICIES[policy](search, need_winners)
    except UndecidedError:
        search.decided = False


def _seed_the_winners(search: Search, winner_seeds: Sequence[int], at_once: int) -> None:
    """Ask for the winners' first fresh seeds, and leave the others pending."""
    later, horizons = len(winner_seeds), search.reported
    if search.decided:
        search.pending, later = [], later - at_once
        horizons = [horizon for horizon in search.winners if horizon not in search.stops]
        for horizon in horizons:
            search.ask([search.winners[horizon]], winner_seeds[:at_once], horizon)
    extra = [PendingRuns(horizon, later, None) for horizon in horizons]
    search.pending = [pending for pending in search.pending + extra if pending.runs]


def prune(
    searches: Sequence[Search],
    policy: str,
    winner_seeds: Sequence[int] = (),
    need_winners: bool = False,
    in_rounds: bool = False,
) -> None:
    """Take the searches of lines that are compared as far as the results allow.

    With `in_rounds`, the winners get only the seeds of a first look. `verdicts.py` adds the rest.
    """
    at_once = looks(len(winner_seeds))[0] if in_rounds else len(winner_seeds)
    if policy == "model":
        # Only this policy needs numpy, which would slow every start.
        from trunkline.sweep.model_search import search_with_model

        search_with_model(searches)
    else:
        for search in searches:
            _on_its_own(search, policy, need_winners or bool(winner_seeds))
    for search in searches:
        _seed_the_winners(search, winner_seeds, at_once)
