"""The verdict on a difference, and the rounds of fresh seeds that run until there is one.

`verdict_of` is the one rule by which anything is called better, worse or equivalent. The planner
uses it to know when to stop, and the tables use it to say what was found, so the two agree.

Under `winner_seeds: {margin, most}`, the winners of two compared lines get three fresh seeds, and
more for as long as their gap is undecided. Each look at a gap is another chance to be fooled by
luck. So there are few looks, and the interval is widened for their number, as in Pocock's group
sequential test. It then holds the truth at all looks together 95% of the time.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from trunkline.sweep.lines import Candidate, Line
from trunkline.sweep.measure import DATA_PARTS
from trunkline.sweep.search import PendingRuns, Search

# The last two are for a quantity of which we do not know whether more or less is better.
Verdict = Literal["better", "worse", "equivalent", "undecided", "higher", "lower"]
LEVEL = 0.95
# With two seeds, a t interval is over three times as wide as with three.
ENOUGH_SEEDS = 3
# Each look has this many times the seeds of the one before.
GROWTH = 1.27
# With k looks, each may err with a chance of 0.05 / k^SPENDING. Simulation bears that out.
SPENDING = 0.76
TOKEN_TOLERANCE = 0.05
Names = Mapping[str, str]


def verdict_of(low: float, high: float, better: int = -1, margin: float | None = None) -> Verdict:
    """Judge a difference by its interval, whose ends are NaN if it has none.

    `better` is the sign of a change for the better, or 0 if that is not known. A difference that
    is shown to lie within the margin is too small to matter, even if it is shown not to be zero.
    """
    if margin and -margin < low and high < margin:
        return "equivalent"
    if not (low > 0 or high < 0):
        return "undecided"
    if not better:
        return "higher" if low > 0 else "lower"
    return "better" if low * better > 0 else "worse"


def t_quantile(degrees: float, level: float = LEVEL) -> float:
    # Most plans take no interval, and must not wait for scipy.
    from scipy import special

    return float(special.stdtrit(degrees, (1 + level) / 2))


def t_interval(values: Sequence[float], level: float = LEVEL) -> tuple[float, float, float]:
    """Compute a mean and the ends of its t interval, which are NaN for a single value."""
    count = len(values)
    mean = math.fsum(values) / count if count else math.nan
    if count < 2:
        return mean, math.nan, math.nan
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    half = t_quantile(count - 1, level) * math.sqrt(variance / count)
    return mean, mean - half, mean + half


def looks(most: int) -> list[int]:
    """List the numbers of seeds after which a gap is judged, as 3, 4, 5, 6, 8, 10, 13 and 16."""
    counts = [min(ENOUGH_SEEDS, most)]
    while counts[-1] < most:
        counts.append(min(most, round(counts[-1] * GROWTH)))
    return counts


def level_of_a_look(most: int | None) -> float:
    """Find the level for each look's interval, so that all of them together have `LEVEL`."""
    return 1 - (1 - LEVEL) / len(looks(most)) ** SPENDING if most else LEVEL


# Which lines are compared, and at which horizons. The tables go by the same rules.


def differing(a: Names, b: Names) -> list[str]:
    """List the parts of their names, such as the optimizer, in which two lines differ."""
    return [part for part in {**a, **b} if a.get(part) != b.get(part)]


def are_compared(a: Names, b: Names, same_text: bool, shared_measure: bool) -> bool:
    """Say whether two lines differ in one thing, and have losses that mean the same."""
    apart = differing(a, b)
    return len(apart) == 1 and (shared_measure or (same_text and apart[0] not in DATA_PARTS))


def are_equal_budgets(a: float, b: float) -> bool:
    """Say whether two counts of tokens are one budget, rounded to batches of different sizes."""
    return math.isclose(a, b, rel_tol=TOKEN_TOLERANCE)


def partners(ours: Mapping[float, float], theirs: Mapping[float, float]) -> dict[float, float]:
    """Match two lines' horizons: the same, or else of equal tokens. Both map horizons to tokens."""
    found = {}
    for horizon, tokens in ours.items():
        equal = [other for other, count in theirs.items() if are_equal_budgets(tokens, count)]
        if horizon in theirs or equal:
            found[horizon] = horizon if horizon in theirs else equal[0]
    return found


def are_contests(gaps: Sequence[tuple[str, float, float]]) -> list[bool]:
    """Say which gaps a study with no baseline asks about, given each one's part and two budgets.

    The models of a ladder are sizes to try something at. They are rivals only if nothing else is
    compared, and they train on equal tokens.
    """
    only_models = all(part == "model" for part, *_ in gaps)
    return [part != "model" or (only_models and are_equal_budgets(a, b)) for part, a, b in gaps]


class Rival(NamedTuple):
    """A line with its search."""

    line: Line
    search: Search
    is_baseline: bool
    # This is equal for lines that validate on the same tokens.
    validated_on: object

    @property
    def tokens(self) -> dict[float, float]:
        search = self.search
        configs = {h: search.winners.get(h, search.configs[0]) for h in search.reported}
        return {horizon: search.span(config, horizon).tokens for horizon, config in configs.items()}


# A winner: the number of its line, and its horizon.
Winner = tuple[int, float]


def contests(rivals: Sequence[Rival], shared_measure: bool) -> list[tuple[Winner, Winner]]:
    """List the pairs of winners whose gaps answer the study's question."""
    has_baseline = any(rival.is_baseline for rival in rivals)
    pairs, kinds = [], []
    for (i, a), (j, b) in itertools.combinations(enumerate(rivals), 2):
        if b.is_baseline:
            (i, a), (j, b) = (j, b), (i, a)
        if has_baseline and a.is_baseline == b.is_baseline:
            continue
        names = a.line.names, b.line.names
        if are_compared(*names, a.validated_on == b.validated_on, shared_measure):
            for ours, theirs in partners(a.tokens, b.tokens).items():
                pairs.append(((i, ours), (j, theirs)))
                kinds.append((differing(*names)[0], a.tokens[ours], b.tokens[theirs]))
    return pairs if has_baseline else list(itertools.compress(pairs, are_contests(kinds)))


def seed_until_decided(
    rivals: Sequence[Rival], seeds: Sequence[int], margin: float, shared_measure: bool
) -> None:
    """Ask for more of `seeds`, round by round, for the winners whose gap is undecided.

    Each winner has had the seeds of the first look. Like a pruning policy, this is replayed from
    its start at every plan, and stops where a run is not in yet.
    """
    counts, possible = looks(len(seeds)), contests(rivals, shared_measure)
    pairs = [pair for pair in possible if all(h in rivals[n].search.winners for n, h in pair)]
    level, had = level_of_a_look(len(seeds)), dict.fromkeys(itertools.chain(*pairs), counts[0])

    def losses(winner: Winner) -> list[float | None]:
        search, horizon = rivals[winner[0]].search, winner[1]
        config = search.winners[horizon]
        return [search.outcome(Candidate(config, seed, horizon)) for seed in seeds[: had[winner]]]

    for rival in rivals:
        rival.search.pending = []
    while True:
        found = {winner: losses(winner) for winner in had}
        known = {winner: [v for v in values if v is not None] for winner, values in found.items()}
        if any(None in values for values in found.values()):
            break
        wanted: dict[Winner, str] = {}
        for a, b in pairs:
            shared = min(had[a], had[b])
            both = zip(known[a], known[b], strict=False)
            gaps = list(filter(math.isfinite, (theirs - ours for ours, theirs in both)))
            _, low, high = t_interval(gaps, level)
            # More seeds cannot help a winner that has diverged with all that it had.
            if gaps and shared < len(seeds) and verdict_of(low, high, margin=margin) == "undecided":
                for own, other in ((a, b), (b, a)):
                    if had[own] == shared:
                        wanted.setdefault(own, rivals[other[0]].line.name)
        if not wanted:
            return
        for (number, horizon), name in wanted.items():
            search, before = rivals[number].search, had[number, horizon]
            had[number, horizon] = count = counts[counts.index(before) + 1]
            search.ask([search.winners[horizon]], seeds[:count], horizon)
            reason = f"its gap to {name} is undecided after {before}, so it gets {count} in all"
            search.decide(horizon, search.winners[horizon], "gets more fresh seeds", reason)
    for (number, horizon), count in had.items():
        if count < len(seeds):
            rivals[number].search.pending.append(PendingRuns(horizon, len(seeds) - count, None))
