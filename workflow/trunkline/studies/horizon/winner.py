"""The rule for a winner. The searches, the tables and `trunkline fit` all rank by it."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key")


def ranking(losses: Mapping[Key, Sequence[float]], seeds: int) -> dict[Key, float]:
    """The mean loss of each configuration that can win, with the winner first.

    A configuration can win only if it has a finite loss with each of the `seeds` seeds. A mean over
    the surviving seeds alone would favour a rate at which some seeds diverge. Of equal means, the
    one that is given first comes first.
    """
    means = {}
    for key, by_seed in losses.items():
        finite = [loss for loss in by_seed if math.isfinite(loss)]
        if len(finite) == seeds:
            means[key] = statistics.fmean(finite)
    return dict(sorted(means.items(), key=lambda item: item[1]))
