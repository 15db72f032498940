"""Giving each entry of a printed log its step.

Most lines name theirs. A block's lines take that of its head, and the `Trainer`'s dicts that of its
progress bar (`trainer_steps.py`). Where the curve's lines name none, or one that does not rise,
`counters.py` looks among their other numbers. A score with no step gets that of a line beside it.
"""

import numpy as np
import pandas as pd

from trunkline.base.errors import InputError
from trunkline.importing.foreign import plain_name
from trunkline.importing.logs import counters
from trunkline.importing.logs.line_reader import is_a_score
from trunkline.importing.logs.one_shape import FEWEST_POINTS, of_one_curve
from trunkline.importing.logs.runs import Floats, Logged, is_held_out, is_loss
from trunkline.importing.logs.scan import Scanned
from trunkline.importing.logs.trainer_steps import trainer_steps
from trunkline.spec.base import unknown_key

LARGEST_STEP = 1e15


def _with_block_steps(entries: pd.DataFrame) -> pd.DataFrame:
    """Give each line of a block the step of the last line that headed one."""
    is_block = entries["form"] == "block"
    if not is_block.any():
        return entries
    heads = is_block.shift(-1, fill_value=False) & ~is_block & entries["step"].notna()
    if not heads.any():
        return entries
    columns = ["step", "planned"]
    last = entries[columns].where(heads).ffill().fillna({"step": 0})
    return entries.assign(**entries[columns].mask(is_block, last))


def _with_trainer_steps(found: Scanned, entries: pd.DataFrame) -> pd.DataFrame:
    losses = found.column(filter(is_loss, found.metrics)).index
    has_none = (entries["form"] == "dict") & entries["step"].isna()
    dicts = entries[has_none & entries.index.isin(losses)]
    if dicts.empty:
        return entries
    epochs, closing = (
        found.column([name] if name in found.metrics else []).reindex(dicts.index)
        for name in ("epoch", "train_runtime")
    )
    is_training = dicts.index.isin(found.metrics.get("loss", ([],))[0])
    facts = pd.DataFrame(
        {"epoch": epochs, "is_training": is_training, "is_closing": closing.notna()}
    )
    steps = trainer_steps(facts, entries)
    if steps["step"].isna().any():
        steps = steps.assign(step=facts["is_training"].cumsum(), is_counted=True)
    return steps.combine_first(entries)


def _as_named(found: Scanned, curve: pd.Index) -> pd.DataFrame:
    """Take the steps from what the lines call a step or an iteration."""
    entries = found.entries
    of_curve = entries.loc[curve]
    # LitGPT has both. Its lines with an `iter` alone belong to the step before them.
    if not (of_curve["step"].notna() & of_curve["iter"].notna()).any():
        entries = entries.assign(step=entries["step"].fillna(entries["iter"]))
    entries = _with_block_steps(entries)
    is_the_trainers = ((of_curve["form"] == "dict") & of_curve["step"].isna()).mean() > 0.5
    return _with_trainer_steps(found, entries) if is_the_trainers else entries


def _counted_by(found: Scanned, name: str) -> pd.DataFrame:
    """Take the steps from the number of this name, in the lines that have it."""
    entries = found.entries
    planned = found.column([f"{name}/"] if f"{name}/" in found.tallies else [])
    steps = found.column([name]).reindex(entries.index)
    return _with_block_steps(entries.assign(step=steps, planned=planned.reindex(entries.index)))


def _numbers_of(found: Scanned, lines: pd.Index) -> dict[str, Floats]:
    """Collect the numbers that all these entries have, or the heads of their blocks."""
    entries = found.entries
    if (entries.loc[lines, "form"] == "block").all():
        heads = entries.index[entries["form"] != "block"]
        lines = heads[np.unique(np.searchsorted(heads, lines).clip(1) - 1)] if len(heads) else lines
    named = {name: found.metrics.get(name) or found.tallies[name] for name in _names(found)}
    columns = (found.column([n]).rename(n) for n in named if len(named[n][0]) >= len(lines))
    numbers = {str(column.name): column.reindex(lines) for column in columns}
    return {
        name: np.asarray(values, float) for name, values in numbers.items() if not values.hasnans
    }


def _names(found: Scanned) -> list[str]:
    return [*found.metrics, *(name for name in found.tallies if not name.endswith("/"))]


def _as_told(found: Scanned, curve: pd.Index, told: str, origin: str) -> pd.DataFrame:
    if told == counters.COUNTED:
        steps = pd.Series(np.arange(1.0, len(curve) + 1), curve).reindex(found.entries.index)
        return found.entries.assign(step=steps, planned=np.nan, is_counted=True)
    names = {plain_name(name): name for name in _names(found)}
    if plain_name(told) in names:
        return _counted_by(found, names[plain_name(told)])
    counter = "iter" if told.lower().startswith("iter") else told.lower()
    if counter in ("step", "iter"):
        return _with_block_steps(found.entries.assign(step=found.entries[counter]))
    known = unknown_key(told, list(_numbers_of(found, curve))).replace("key", "number")
    raise InputError(f"{origin}: --step: {known}")


def _as_found(found: Scanned, curve: "pd.Series[float]", origin: str) -> pd.DataFrame:
    """Keep the named steps if they are those of a curve, and otherwise look for others."""
    entries = _as_named(found, curve.index)
    of_curve = entries.loc[curve.index]
    own = of_curve[of_curve["wording"] == np.bincount(of_curve["wording"].astype(int)).argmax()]
    # Ranks print the same step, each in its own time.
    own = own[own["rank"].isna() | (own["rank"] == own["rank"].iloc[0])]
    steps, is_counted = own["step"].to_numpy(), "is_counted" in entries
    if not is_counted and np.isfinite(steps).all() and counters.rises(steps):
        return entries
    numbers = _numbers_of(found, own.index[curve[own.index].diff() != 0])
    totals = [name for name in numbers if f"{name}/" in found.tallies]
    name = counters.step_among(numbers, totals, origin)
    if name:
        found.counter = name
        return _counted_by(found, name)
    if is_counted or np.isnan(steps).all():
        return entries
    rising = [name for name, values in numbers.items() if counters.rises(values)]
    raise counters.unknown_step(origin, "its steps do not rise, as those of one run do", rising)


def _through_epochs(
    found: Scanned, entries: pd.DataFrame, curve: pd.Index, origin: str
) -> pd.DataFrame:
    """Count the steps on from one epoch to the next, where they start again with each."""
    names = [name for name in _names(found) if counters.EPOCH.fullmatch(plain_name(name))]
    points = entries.loc[curve, ["step", "planned"]].assign(epoch=found.column(names))
    points = points.dropna(subset=["step", "epoch"])
    if len(points) < 2:
        return entries
    steps, planned, epochs = points.to_numpy().T
    total = planned[0] if (planned == planned[0]).all() else np.nan
    length = counters.steps_per_epoch(steps, epochs, total, origin)
    if not length:
        return entries
    # A log that begins in a later epoch is taken to count them from 1.
    done = points["epoch"].reindex(entries.index).ffill().fillna(0) - min(1, epochs.min())
    is_within = entries["step"] <= length
    return entries.assign(step=entries["step"] + is_within * length * done.clip(0), planned=np.nan)


def _evenness(steps: Floats) -> int:
    """Count the steps that are multiples of the most frequent gap between them."""
    gaps = pd.Series(np.diff(steps))
    return int((steps % gaps[gaps > 0].mode()[0] == 0).sum()) if (gaps > 0).any() else 0


def _steps_beside(places: pd.Index, known: "pd.Series[float]") -> Floats:
    """Find the steps of scores that name none: those of the points before or after them.

    Some tools score after a step, and others before it. The right reading has the rounder steps.
    """
    at, steps = np.searchsorted(known.index, places), known.to_numpy()
    before, after = steps[at - 1], np.append(steps, np.inf)[at]
    begins = (at == 0) | (after <= before)
    late = np.where(begins, after - 1, before).clip(0)
    early = np.where(np.isinf(after), before + 1, np.where(begins & (after == 1), 0, after))
    if _evenness(early) == _evenness(late):
        return early if at[0] == 0 and steps[0] == 0 and len(places) > 1 else late
    # The last may follow the last step, whichever way the others stand.
    return max(late, early, key=_evenness)


def _with_stepless_scores(found: Scanned, entries: pd.DataFrame, curve: pd.Index) -> pd.DataFrame:
    known = entries.loc[curve, "step"].dropna()
    scores = found.column(n for n in found.metrics if is_held_out(n) and is_a_score(n))
    own = entries.loc[scores.index]
    # A count up to another total is that of the evaluation's own batches.
    totals = entries.loc[curve, "planned"]
    is_foreign = own["planned"].notna() & ~own["planned"].isin(totals) & totals.notna().all()
    own = own[own["step"].isna() | (is_foreign & (own["form"] == "line"))]
    if known.empty or own.empty:
        return entries
    steps = entries["step"].copy()
    for number, lines in own.groupby("wording"):
        values = scores[lines.index]
        is_code = found.wordings[int(str(number))].is_indented and lines.index[0] > known.index[-1]
        is_a_score_line = len(lines) >= FEWEST_POINTS or not (is_code or (values % 1 == 0).all())
        steps[lines.index] = _steps_beside(lines.index, known) if is_a_score_line else np.nan
    return entries.assign(step=steps, planned=entries["planned"].drop(own.index))


def with_steps(
    found: Scanned, curve: "pd.Series[float]", told: str | None, origin: str
) -> tuple[pd.DataFrame, pd.Index]:
    """Give the entries that belong to a step, each with its `step`, and the curve's places.

    `curve` has all that may be points of the training curve, and `told` is the user's `--step`.
    """
    entries = (
        _as_told(found, curve.index, told, origin) if told else _as_found(found, curve, origin)
    )
    steps = entries["step"]
    entries = entries.assign(step=steps.where((steps % 1 == 0) & steps.between(0, LARGEST_STEP)))
    points = entries.loc[curve.index, ["step", "wording"]].dropna().astype(np.int64)
    places = points.index
    if len(points):
        logged = Logged(
            places.to_numpy(), points["step"].to_numpy(), np.asarray(curve[places], float)
        )
        places = places[of_one_curve(logged, points["wording"].to_numpy(), found.wordings, True)]
        entries = _with_stepless_scores(
            found, _through_epochs(found, entries, places, origin), places
        )
    return entries[entries["step"].notna() & ~entries["form"].isin(["bar", "wiped"])], places
