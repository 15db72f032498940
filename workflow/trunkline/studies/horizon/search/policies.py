"""The pruning policies. `docs/pruning.md` describes them."""

from collections.abc import Callable, Iterable, Sequence

from trunkline.studies.horizon.lines import Candidate, Config
from trunkline.studies.horizon.search.extension import extend, outward
from trunkline.studies.horizon.search.race import race
from trunkline.studies.horizon.search.state import PendingRuns, Search, UndecidedError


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
        for horizon, field in fields.items():
            additions = outward(search, next(iter(ranked[horizon]), None), field, whole_edge=True)
            extend(search, additions, horizon)
            search.ask(additions, search.seeds, horizon)
            field.extend(additions)
        if len(search.asked) == asked:
            break
    for horizon, losses in ranked.items():
        search.crown(losses, horizon)


def tuning_seeds(candidates: Iterable[Candidate]) -> dict[float, list[int]]:
    """At each horizon, the seeds that all its configurations have. Only those choose a winner."""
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
        search.crown(search.losses(configs, seeds, horizon), horizon)


def lr_ceiling(search: Search, need_winners: bool) -> None:
    """Pass every rate at or below a horizon's winner on to the next horizon."""
    alive, lr = list(search.configs), search.axes.index("lr")
    for horizon in search.horizons:
        runs = len(alive) * len(search.seeds)
        search.pending = [
            PendingRuns(longer, runs, before) for longer, before in search.after(horizon)
        ]
        winner = search.crown(search.losses(alive, search.seeds, horizon), horizon)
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


def _seed_the_winners(search: Search, winner_seeds: Sequence[int]) -> None:
    if search.decided:
        search.pending = []
        for horizon, winner in search.winners.items():
            search.ask([winner], winner_seeds, horizon)
        return
    extra = [PendingRuns(horizon, len(winner_seeds), None) for horizon in search.horizons]
    search.pending = [pending for pending in search.pending + extra if pending.runs]


def prune(
    searches: Sequence[Search],
    policy: str,
    winner_seeds: Sequence[int] = (),
    need_winners: bool = False,
) -> None:
    """Take the searches of lines that are compared as far as the results allow."""
    if policy == "model":
        # Only this policy needs numpy, which would slow every start.
        from trunkline.studies.horizon.search.model import search_with_model

        search_with_model(searches)
    else:
        for search in searches:
            _on_its_own(search, policy, need_winners or bool(winner_seeds))
    for search in searches:
        _seed_the_winners(search, winner_seeds)
