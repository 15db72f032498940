"""The steps of the dicts that the Transformers Trainer prints. Only its progress bar has them.

Where the output is buffered, a dict stands far from the bar of its step. But the bar is wiped and
drawn again for each dict, in their order. Several ways of matching dicts to bars are tried, and the
first whose steps fit the dicts' epochs is taken.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from trunkline.importing.logs.runs import Floats
from trunkline.importing.logs.scan import PER_LINE

MOST_BARS = 3


def _rounding(epochs: Floats) -> float:
    """Bound an epoch's rounding. Older versions print two decimals, and newer four digits."""
    return 0.005 if np.allclose(epochs, epochs.round(2), rtol=0) else 0.0005 * epochs[-1]


def _fits(steps: Floats, epochs: Floats, is_training: Floats) -> bool:
    """Say whether steps rise evenly, and in proportion to their rounded epochs."""
    if len(steps) != len(epochs) or np.isnan(steps).any() or (np.diff(steps) < 0).any():
        return False
    gaps = np.diff(steps[is_training > 0])
    # The first and the last step may be logged out of turn.
    if (gaps <= 0).any() or len(set(gaps[1:-1])) > 1:
        return False
    known = np.isfinite(epochs)
    if not (known.any() and epochs[known][-1] > 0):
        return True
    steps, epochs = steps[known], epochs[known]
    rounding = _rounding(epochs)
    per_epoch = steps[-1] / epochs[-1]
    # An epoch's last step may be short, which moves the others by up to one.
    return bool((np.abs(steps - per_epoch * epochs) <= 2 * per_epoch * rounding + 1).all())


def _evenly(dicts: pd.DataFrame, total: float) -> Floats:
    """Infer the steps of a finished run that logged at even gaps, from its epochs alone."""
    epochs, training = dicts["epoch"].to_numpy(), dicts["is_training"].to_numpy()
    rough = epochs / epochs[-1] * total
    own = rough[training]
    gap = max(1, round((own[-1] - own[0]) / (len(own) - 1))) if len(own) > 1 else 1
    logged = gap * (np.round(own[:1] / gap) + np.arange(len(own)))
    between = np.interp(rough, [0, *own, total], [0, *logged, total])
    # An evaluation is at a step that was logged, unless its epoch rules that out.
    nearest = np.minimum(gap * np.round(between / gap), total)
    doubt = 2 * _rounding(epochs) * total / epochs[-1]
    steps = np.where(np.abs(nearest - between) <= doubt, nearest, np.round(between))
    steps[training] = logged
    steps[-1] = total
    return steps


def _readings(
    dicts: pd.DataFrame, bars: "pd.Series[float]", wipes: pd.Index, total: float
) -> Iterator[Floats]:
    """Yield candidates for the dicts' steps, in the order in which to try them."""
    places, shown = bars.index.to_numpy(), np.append(bars.to_numpy(), np.nan)
    # The wipe before a message ends with a return of its own. That of a closing bar does not.
    wipes = wipes[~np.isin(wipes // PER_LINE + 1, places // PER_LINE)]
    redrawn = shown[np.unique(np.searchsorted(places, wipes))]
    # The first may still be that of the last dict of an attempt before this one.
    yield redrawn[: len(dicts)]
    yield redrawn[1 : len(dicts) + 1]
    following = np.searchsorted(places, dicts.index)
    yield shown[following - 1]
    yield shown[following]
    if dicts["is_closing"].iloc[-1] and dicts["epoch"].gt(0).iloc[-1]:
        yield _evenly(dicts, total)


def _totals(bars: pd.DataFrame) -> list[float]:
    """List the progress bars' lengths, with the likeliest for training first.

    That is the bar that restarts least often, since an evaluation's starts again each time.
    """
    ranked = sorted(
        (int((own["step"].diff() < 0).sum()), -len(own), own["planned"].iloc[0])
        for _, own in bars.groupby("planned")
    )
    return [total for _, _, total in ranked[:MOST_BARS]]


def _of_an_attempt(dicts: pd.DataFrame, near: pd.DataFrame) -> pd.DataFrame:
    bars, wipes = near[near["form"] == "bar"], near.index[near["form"] == "wiped"]
    totals = _totals(bars)
    epochs, training = dicts["epoch"].to_numpy(), dicts["is_training"].to_numpy()
    for total in totals:
        own = bars.loc[bars["planned"] == total, "step"]
        for steps in _readings(dicts, own, wipes, total):
            if _fits(steps, epochs, training):
                return pd.DataFrame({"step": steps, "planned": total}, dicts.index)
    return pd.DataFrame({"step": np.nan, "planned": next(iter(totals), np.nan)}, dicts.index)


def trainer_steps(dicts: pd.DataFrame, entries: pd.DataFrame) -> pd.DataFrame:
    """Find the `step` and the `planned` steps of each dict. An unknown step is NaN.

    `dicts` has the `epoch` of each, and whether it `is_training` or `is_closing`.
    """
    is_new = (dicts["epoch"].diff() < 0) | dicts["is_closing"].shift(fill_value=False)
    attempts = [attempt for _, attempt in dicts.groupby(is_new.cumsum())]
    parts: list[pd.DataFrame] = []
    for at, attempt in enumerate(attempts):
        if parts and not attempt["is_training"].any():
            # An evaluation after the run's end.
            parts.append(pd.DataFrame(dict(parts[-1].iloc[-1]), attempt.index))
            continue
        start = attempts[at - 1].index[-1] if at else 0
        end = attempts[at + 1].index[0] if at + 1 < len(attempts) else entries.index[-1]
        parts.append(_of_an_attempt(attempt, entries.loc[start:end]))
    return pd.concat(parts)
