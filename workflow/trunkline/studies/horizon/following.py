"""`start_from`: how a larger model's search begins from what a smaller one's has found."""

import math
from collections.abc import Sequence

from trunkline.studies.horizon.lines import Config, Line
from trunkline.studies.horizon.recipes import check_line
from trunkline.studies.horizon.search.state import Observation, PendingRuns, Search
from trunkline.studies.horizon.sweep import Sweep

Searched = tuple[Line, Search]


def _around(sweep: Sweep, line: Line, smaller: Line, winner: Config) -> Searched:
    model = (sweep.study.models or {})[line.names["model"]]
    narrowed = line.around(smaller, winner, model.setting_names)
    check_line(sweep.code, narrowed)
    return narrowed, sweep.opening(narrowed)


def _as_config_of(line: Line, smaller: Line, config: Config) -> Config:
    settings = smaller.settings(config)
    return tuple(settings.get(name) for name in line.axes)


def _inform(line: Line, search: Search, smaller: Line, found: Search, winner: Config) -> None:
    """Give a search the smaller model's runs, and its winner if that has left the grid."""
    # Where only the smaller model tunes a setting, its winner's value stands for this model's.
    dropped = [axis for axis, name in enumerate(smaller.axes) if name not in line.axes]
    search.earlier = [
        Observation(
            _as_config_of(line, smaller, run.config),
            run.seed,
            found.span(found.configs[0], run.horizon).tokens,
            found.loss(run),
        )
        for run in list(found.asked)[: found.awaited]
        if all(run.config[axis] == winner[axis] for axis in dropped)
    ]
    start = _as_config_of(line, smaller, winner)
    allowed = (line.lattices.get(name, values) for name, values in line.axes.items())
    is_allowed = all(value in values for value, values in zip(start, allowed, strict=True))
    if line.lattices and is_allowed and start not in search.configs and search.is_valid(start):
        search.configs = [*search.configs, start]


def following(
    sweep: Sweep, line: Line, search: Search, done: Sequence[Searched]
) -> Searched | None:
    """A line and its search, as they begin from the smaller model's. None if that has no winner.

    While the smaller one is undecided, so is this search, and it sees no result.
    """
    names = line.names | {"model": line.start_from}
    smaller, found = next((pair for pair in done if pair[0].names == names), (line, None))
    if not found or (found.decided and not found.winners):
        return None
    has_a_model = sweep.study.prune == "model"
    if not found.decided:
        if not has_a_model:
            # Until the winner is known, any configuration stands in for it, to count the cost.
            line, search = _around(sweep, line, smaller, smaller.configs[0])
        search.outcome, search.decided = lambda _: None, False
        return line, search
    nearest = min(found.winners, key=lambda horizon: abs(math.log(horizon / line.horizons[-1])))
    winner = found.winners[nearest]
    if has_a_model:
        _inform(line, search, smaller, found, winner)
        return line, search
    line, search = _around(sweep, line, smaller, winner)
    centre = next(config for config in line.configs if config[0] == winner[0])
    reason = f"it won horizon {nearest:g} of {line.start_from}"
    search.decide(line.horizons[0], centre, "starts", reason)
    return line, search


def only_bound(search: Search) -> None:
    """Turn what the search of a waiting line has asked for into a bound on what it will."""
    search.pending += [PendingRuns(run.horizon, 1, None) for run in search.asked]
    search.asked, search.decisions, search.decided = {}, [], False
