"""What the laws of a search for a mix say, as tables, and how well they predict."""

from collections.abc import Sequence

import pandas as pd

from trunkline.sweep.ladder import Array
from trunkline.sweep.mixing_law import MixingLaw, effects, held_out_losses

EFFECT_COLUMNS = ["evaluation", "corpus", "worth", "effect"]


def effects_table(
    laws: Sequence[MixingLaw], evaluations: Sequence[str], corpora: Sequence[str]
) -> pd.DataFrame:
    """Make a row for what each corpus does for each evaluation, which has one of `laws`."""
    rows = [
        (evaluation, *cells)
        for evaluation, law in zip(evaluations, laws, strict=True)
        for cells in zip(corpora, law.amounts / law.amounts.max(), effects(law), strict=True)
    ]
    return pd.DataFrame(rows, columns=EFFECT_COLUMNS)


def held_out_correlation(shares: Array, losses: Array) -> float:
    """Compute Spearman's correlation of the runs' mean losses with those of fits without them."""
    means = pd.DataFrame([held_out_losses(shares, losses), losses.mean(1)]).T
    return float(means.corr("spearman").to_numpy()[0, 1])
