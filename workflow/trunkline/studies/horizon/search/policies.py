"""The pruning policies. `docs/pruning.md` describes them."""

import functools
from collections.abc import Callable, Iterable, Sequence

from trunkline.studies.horizon.search.race import race
from trunkline.studies.horizon.search.state import Ahead, Candidate, Config, Search, UndecidedError


def unpruned(search: Search, need_winners: bool) -> None:
    for horizon in search.horizons:
        search.ask(search.configs, search.seeds, horizon)
    for horizon in search.horizons if need_winners else ():
        search.crown(search.losses(search.configs, search.seeds, horizon), horizon)


def tuning_seeds(candidates: Iterable[Candidate]) -> dict[float, list[int]]:
    """At each horizon, the seeds that all its configurations have. Only those choose a winner."""
    found: dict[float, dict[Config, set[int]]] = {}
    for config, seed, horizon in candidates:
        found.setdefault(horizon, {}).setdefault(config, set()).add(seed)
    return {horizon: sorted(set.intersection(*own.values())) for horizon, own in found.items()}


def as_chosen(candidates: Sequence[Candidate], search: Search, need_winners: bool) -> None:
    """The runs that a budget has bought."""
    search.asked |= dict.fromkeys(candidates)
    for horizon, seeds in sorted(tuning_seeds(candidates).items()) if need_winners else ():
        configs = list(
            dict.fromkeys(
                candidate.config for candidate in candidates if candidate.horizon == horizon
            )
        )
        search.crown(search.losses(configs, seeds, horizon), horizon)


def lr_ceiling(search: Search, need_winners: bool) -> None:
    """Every rate at or below a horizon's winner goes on to the next."""
    alive, lr = list(search.configs), search.axes.index("lr")
    for horizon in search.horizons:
        runs = len(alive) * len(search.seeds)
        search.ahead = [Ahead(longer, runs, before) for longer, before in search.after(horizon)]
        winner = search.crown(search.losses(alive, search.seeds, horizon), horizon)
        if winner is None or not search.ahead:
            continue
        for config in alive:
            above = config[lr] > winner[lr]
            reason = f"its lr is {'' if above else 'not '}above the winner's, {winner[lr]:g}"
            search.decide(horizon, config, "dropped" if above else "kept", reason)
        alive = [config for config in alive if config[lr] <= winner[lr]]


POLICIES: dict[str, Callable[[Search, bool], None]] = {
    "none": unpruned,
    "lr_ceiling": lr_ceiling,
    "race": lambda search, _: race(search),
}


def prune(
    search: Search,
    policy: str,
    winner_seeds: Sequence[int] = (),
    need_winners: bool = False,
    chosen: Sequence[Candidate] | None = None,
) -> Search:
    """Take the search as far as the results allow."""
    try:
        bought = chosen is not None and policy == "none"
        follow = functools.partial(as_chosen, chosen or ()) if bought else POLICIES[policy]
        follow(search, need_winners or bool(winner_seeds))
        search.ahead = []
    except UndecidedError:
        search.ahead += [Ahead(horizon, len(winner_seeds), None) for horizon in search.horizons]
        search.ahead = [ahead for ahead in search.ahead if ahead.runs]
        search.decided = False
        return search
    for horizon, winner in search.winners.items():
        search.ask([winner], winner_seeds, horizon)
    return search
