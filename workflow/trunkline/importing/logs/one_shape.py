"""Telling which lines of a printed log are the points of one curve.

A log has more lines with "loss" and a number than its curve: source code and settings above it, and
scores of other models after it. The points of a curve are worded alike (`line_reader.Wording`). So
the most frequent wording is the curve's, and a line with another belongs to it only if it fills a
hole in the steps, or is part of another attempt.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trunkline.importing.logs.line_reader import Wording, is_a_score
from trunkline.importing.logs.runs import Ints, Logged
from trunkline.importing.logs.scan import PER_LINE, Scanned

# So many lines of one wording are a curve, and no accident.
FEWEST_POINTS = 3
# With more wordings than this, and none that most lines have, the remarks vary as a sample would.
MOST_WORDINGS = 8
# A first validation, which has no step, stands so many lines before the curve at most.
NEAR_LINES = 3


def _start(found: Scanned, scores: "pd.Series[float]") -> int:
    """Find the first line of any curve, whose many scores have one wording and open no line."""
    numbers = found.entries.loc[scores.index, "wording"]
    variety = scores.groupby(numbers).nunique(dropna=False)
    # A line with a step counts for more.
    weights = [1 + 2 * bool(found.wordings[at].counter) for at in variety.index]
    fullest = variety.index[int((variety * weights).argmax())]

    def is_a_curve(wording: Wording) -> bool:
        is_code = wording.is_indented and not found.wordings[fullest].is_indented
        return not is_code and (wording.loss.endswith("'") or not is_a_score(wording.opening))

    curves = [
        at for at in variety.index[variety >= FEWEST_POINTS] if is_a_curve(found.wordings[at])
    ]
    return int(numbers.isin([fullest, *curves]).idxmax())


def header(found: Scanned) -> pd.Index:
    """Find the places of what looks like scores above the curves, in source code or settings."""
    scores = found.column(filter(is_a_score, found.metrics))
    of_scores = found.entries.loc[scores.index]
    if of_scores["wording"].nunique() < 2:
        return scores.index[:0]
    start = _start(found, scores)
    first, above = found.wordings[of_scores["wording"][start]], of_scores.loc[: start - 1]
    above = above[~above["wording"].isin(of_scores.loc[start:, "wording"])]
    dropped = []
    for number, own in above.groupby("wording"):
        is_code = found.wordings[int(str(number))].is_indented and not first.is_indented
        is_near = (start - own.index[-1]) // PER_LINE <= NEAR_LINES
        is_a_first_score = is_near and (scores[own.index] % 1 > 0).all()
        if is_code or not (is_a_first_score or own["form"].iloc[0] == "block"):
            dropped += own.index.tolist()
    return pd.Index(dropped, dtype=int)


def _belongs(own: Logged, main: Logged, gap: int, is_alike: bool, is_training: bool) -> bool:
    """Say whether the points of another wording are part of the curve of `main`."""
    at = np.searchsorted(main.places, own.places)
    last = len(main.steps) - 1
    before = np.where(at > 0, main.steps[at - 1], -1)
    after = np.where(at <= last, main.steps[at.clip(max=last)], 2**62)
    if at[0] == at[-1] and len(np.unique(own.steps)) >= FEWEST_POINTS:
        # They stand together, as an attempt or a stage does.
        return bool(at[0] in (0, last + 1) or is_alike)
    if not (is_alike and ((before < own.steps) & (own.steps < after)).all()):
        return False
    fills_a_hole = (at > 0) & (at <= last) & (after - before > gap)
    goes_on = (own.steps == main.steps[0] - gap) | (own.steps == main.steps[-1] + gap)
    return bool(fills_a_hole.any() or (is_training and goes_on.any()))


def _groups(numbers: Ints) -> dict[int, Ints]:
    found = pd.Series(numbers).groupby(numbers).indices
    return {int(str(number)): np.asarray(rows) for number, rows in found.items()}


def of_one_curve(
    points: Logged, numbers: Ints, wordings: Sequence[Wording], is_training: bool
) -> NDArray[np.bool_]:
    """Mark the points of a metric that are its curve. `numbers` has the wording of each."""
    if (numbers == numbers[0]).all():
        return np.ones(len(numbers), bool)
    groups = _groups(numbers)
    if len(groups) > MOST_WORDINGS and 2 * max(map(len, groups.values())) < len(numbers):
        spelt = {wordings[at][:2]: at for at in groups}
        groups = _groups(np.array([spelt[wordings[at][:2]] for at in numbers]))

    def merit(at: int) -> tuple[int, bool, bool, int]:
        steps, wording = points.steps[groups[at]], wordings[at]
        return len(pd.unique(steps)), bool(wording.counter), not wording.remarks, -groups[at][0]

    chosen = max(groups, key=merit)
    main, is_kept = points.where(groups[chosen]), np.zeros(len(numbers), bool)
    gaps = np.diff(main.steps)
    gap = int(gaps[gaps > 0].min()) if (gaps > 0).any() else 0
    for at, rows in groups.items():
        is_alike = wordings[at].is_spelt_like(wordings[chosen])
        is_kept[rows] = at == chosen or _belongs(
            points.where(rows), main, gap, is_alike, is_training
        )
    return is_kept
