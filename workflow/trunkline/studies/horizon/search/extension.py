"""Leaving the grid: the configurations to add while a leader lies at the edge of those tried."""

from collections.abc import Iterator, Sequence

from trunkline.studies.horizon.lines import Config
from trunkline.studies.horizon.scales import is_number
from trunkline.studies.horizon.search.state import Search

# Each with the reason for adding it.
Additions = dict[Config, str]


def _moved(config: Config, axis: int, value: float) -> Config:
    return (*config[:axis], value, *config[axis + 1 :])


def _edges(
    search: Search, leader: Config, tried: Sequence[Config]
) -> Iterator[tuple[int, list[float], str]]:
    """For each edge that the leader lies at: its axis, the values beyond, and words for it."""
    for name, lattice in search.lattices.items():
        axis = search.axes.index(name)
        own = leader[axis]
        if not is_number(own):
            continue
        values = [config[axis] for config in tried if is_number(config[axis])]
        if own <= min(values):
            yield axis, [value for value in reversed(lattice) if value < own], f"the lowest {name}"
        if own >= max(values):
            yield axis, [value for value in lattice if value > own], f"the highest {name}"


def outward(
    search: Search, leader: Config | None, tried: Sequence[Config], whole_edge: bool = False
) -> Additions:
    """One step beyond each edge that the leader lies at: from the leader, or from the whole edge.

    Where nothing gave a loss there is no leader, and the step is to a lower rate.
    """
    if not search.lattices:
        return {}
    has_leader = leader is not None
    leader = leader or min(tried, key=lambda config: config[search.axes.index("lr")])
    additions = {}
    for axis, values, edge in _edges(search, leader, tried):
        if not has_leader and edge != "the lowest lr":
            continue
        reason = f"the leader has {edge} tried" if has_leader else f"even {edge} gave no loss"
        starts = [c for c in tried if c[axis] == leader[axis]] if whole_edge else [leader]
        for start in starts:
            beyond = (_moved(start, axis, value) for value in values)
            nearest = next(filter(search.is_valid, beyond), None)
            if nearest:
                additions[nearest] = reason
    return additions


def extend(search: Search, additions: Additions, horizon: float) -> None:
    """Record that these configurations are added at a horizon."""
    search.configs = list(dict.fromkeys([*search.configs, *additions]))
    for config, reason in additions.items():
        search.decide(horizon, config, "added", reason)
