"""The searches and the tables choose the same winner."""

import math

import pandas as pd
import pytest

from trunkline.analysis.winners import winning_config
from trunkline.sweep.policies import prune
from trunkline.sweep.search import Search


@pytest.mark.parametrize(
    ("losses", "winner"),
    [
        ({0.1: [3.0, 3.0, 3.0], 0.2: [1.0, 1.0, math.nan]}, 0.1),
        # Summed in their order, these would differ in the last digit.
        ({0.2: [0.3, 0.2, 0.1], 0.1: [0.1, 0.2, 0.3]}, 0.1),
        ({0.1: [1.0, 5.0, 5.0], 0.2: [3.0, 3.0, 3.0]}, 0.2),
        ({0.1: [math.nan, 1.0, 1.0]}, None),
    ],
    ids=["a seed diverged", "a tie", "the mean counts", "nothing completed"],
)
def test_the_search_and_the_table_agree(losses, winner):
    configs = [(lr,) for lr in losses]
    search = Search(["lr"], configs, [0, 1, 2], [1], lambda run: losses[run.config[0]][run.seed])
    prune([search], "none", need_winners=True)
    assert search.winners == ({1: (winner,)} if winner else {})
    rows = [(lr, seed, loss) for lr in losses for seed, loss in enumerate(losses[lr])]
    stage = pd.DataFrame(rows, columns=["lr", "seed", "loss"])
    assert winning_config(stage, ["lr"]) == ({"lr": winner} if winner else None)
