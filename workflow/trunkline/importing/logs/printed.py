"""Turning a log that a trainer printed into runs.

`scan.py` gives the names and numbers of every line. This file picks the training curve, has each
entry given its step (`entry_steps.py`), drops what further ranks repeat, and splits the log where a
new stage starts. Lines that are no part of a curve (`one_shape.py`) get names of their own. Those
that look like losses and were not read are reported, and a log whose curve is in doubt is refused.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.importing.logs import counters, line_reader
from trunkline.importing.logs.damage import ending_after, without_interruptions
from trunkline.importing.logs.entry_steps import LARGEST_STEP, with_steps
from trunkline.importing.logs.line_reader import is_a_score, likely_name, usual_name
from trunkline.importing.logs.one_shape import FEWEST_POINTS, header, of_one_curve
from trunkline.importing.logs.runs import (
    Ints,
    Logged,
    LoggedRun,
    Reading,
    as_a_count,
    assemble,
    is_held_out,
    is_loss,
)
from trunkline.importing.logs.scan import PER_LINE, Scanned, scan

# Ranks that all print a step do so within this many lines of the curve.
ECHO_LINES = 64
PATTERN_HINT = "To read such lines, give --pattern a regular expression with named groups."
# A line that opens a list of validation losses, after that of the training losses.
HEADING = re.compile(r"(?i)\W*(val|valid|validation|eval|evaluation)([ _](loss\w*|set|curve))?\W*")


def _drop(found: Scanned, places: pd.Index) -> None:
    for name, (own, values) in list(found.metrics.items()) if len(places) else ():
        is_kept = ~np.isin(own, places)
        found.metrics[name] = own[is_kept], values[is_kept]
        if not is_kept.any():
            del found.metrics[name]


def _curve_names(found: Scanned) -> list[str]:
    """Choose the metrics of the training curve: its loss, or else the best stand-in."""
    own = [name for name in found.metrics if not is_held_out(name)]
    usual = [name for name in own if usual_name(name) == "train_loss"]
    likely = [name for name in own if name not in usual and likely_name(name) == "train_loss"]
    others = [name for name in own if name not in (*usual, *likely) and is_loss(name)]
    others += [name for name in own if "reward" in name.lower()]
    # Megatron prints no loss for a step whose gradient is NaN.
    norms = [name for name in own if usual_name(name) == "grad_norm"]
    held_out = [name for name in found.metrics if is_loss(name) and is_held_out(name)]
    choices = [names for names in (usual, likely, others, held_out, norms) if names]
    has_a_step = found.entries[["step", "iter"]].notna().any(axis=1)

    def with_a_step(names: list[str]) -> int:
        return max((int(has_a_step[found.metrics[name][0]].sum()) for name in names), default=0)

    sizes = [max(len(found.metrics[name][0]) for name in names) for names in choices]
    for names, points in zip(choices, sizes, strict=True):
        # A few lines are a summary where another has a curve, and so are those with no step.
        is_enough = with_a_step(names) >= min(FEWEST_POINTS, max(sizes))
        if is_enough or points >= max(FEWEST_POINTS, with_a_step(likely + others)):
            return names
    return next(iter(choices), [])


def _line(text: str, number: int) -> str:
    return text.split("\n", number + 1)[number].strip()


def _part_the_lists(text: str, found: Scanned, names: list[str]) -> None:
    """Rename the losses that follow a heading such as "Validation:", if their steps start again."""
    places = found.column(names).index
    entries = found.entries.loc[places]
    numbers = (entries[name] for name in ("step", "iter") if entries[name].notna().all())
    backs = np.flatnonzero(np.diff(next(numbers, pd.Series([]))) < 0)
    if len(backs) != 1:
        return
    last, start = (int(place) for place in places[backs[0] : backs[0] + 2])
    between = text.split("\n", start // PER_LINE)[last // PER_LINE + 1 : start // PER_LINE]
    if HEADING.fullmatch("\n".join(line for line in between if re.search(r"\w", line))[-80:]):
        for name in list(found.metrics):
            own, values = found.metrics[name]
            if is_a_score(name) and not is_held_out(name) and own[0] < start <= own[-1]:
                found.metrics[name] = own[own < start], values[own < start]
                found.metrics[f"val {name}"] = own[own >= start], values[own >= start]


def _of_one_rank(entries: pd.DataFrame, curve: "pd.Series[float]", origin: str) -> pd.DataFrame:
    """Drop the entries that further ranks print for the same steps."""
    points = entries[["step", "rank"]].join(curve.rename("loss"), how="inner")
    ranks = points["rank"].dropna().unique()
    if len(ranks) > 1 and points["step"].duplicated().mean() > 0.3:
        # A pipeline's earlier stages print a loss of -1 or 0.
        chosen = (points["loss"] > 0).groupby(points["rank"]).sum().idxmax()
        if points[points["loss"] > 0].groupby("step")["loss"].nunique().median() > 1:
            warn(f"{origin}: {len(ranks)} ranks print different losses. Rank {chosen:g} is read.")
        return entries[~entries["rank"].isin(set(ranks) - {chosen})]
    if not (np.diff(points["step"]) <= 0).any():
        return entries
    numbers = pd.Series(np.arange(len(points)), points.index)
    since = numbers.groupby([points["step"], points["loss"]], dropna=False).diff()
    is_echo = since <= (
        ECHO_LINES if (since <= ECHO_LINES).mean() > 0.4 and (since == 1).any() else 1
    )
    return entries.drop(points.index[is_echo])


def _stages(entries: pd.DataFrame, curve: pd.Index) -> list[pd.DataFrame]:
    """Split where the step starts again towards another total, as a later stage does."""
    points = entries.loc[curve.intersection(entries.index), ["step", "planned"]].fillna(0)
    steps, planned = points.to_numpy().T
    gap = np.append(np.diff(steps), 1)[1:]
    is_new = (np.diff(steps) < 0) & (np.diff(planned) != 0) & (steps[1:] <= np.maximum(gap, 1))
    starts = []
    for at in np.flatnonzero(is_new).tolist():
        between = entries.loc[points.index[at] : points.index[at + 1], "step"]
        starts.append((between < steps[at]).idxmax())
    numbers = np.searchsorted(starts, entries.index, side="right")
    return [stage for _, stage in entries.groupby(numbers)] if starts else [entries]


def _once(points: Logged) -> Logged:
    """Drop each point that only repeats the step and the value of the one before."""
    values = points.values
    is_same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    return points.where(np.append(True, (np.diff(points.steps) != 0) | ~is_same))


def _repeats_itself(held_out: Logged | None, training: Logged | None) -> bool:
    """Say whether the training lines repeat the latest validation loss, as NeMo's do."""
    if not (held_out and training and len(held_out.steps) > 2):
        return False
    is_beside = np.isin(held_out.places, training.places).all()
    return bool(is_beside and (np.diff(held_out.values) == 0).mean() > 0.5)


def _curve_and_others(
    found: Scanned, name: str, points: Logged, numbers: Ints, end: int
) -> Iterator[tuple[str, Logged, bool]]:
    """Yield a score's curve and its other points, each with a name and whether it is the curve.

    `numbers` has the wording of each point, and `end` is the place of the last training loss.
    """
    is_kept = of_one_curve(points, numbers, found.wordings, not is_held_out(name))
    curve, wording = points.where(is_kept), found.wordings[numbers[is_kept][0]]
    of_training = found.wordings[int(found.entries["wording"][end])]
    is_plain = set(wording.remarks.split()) <= set(of_training.remarks.split())
    is_a_list = curve.steps.min() < curve.steps.max()
    if curve.places[0] > end and not (is_a_list or (is_plain and is_held_out(name))):
        # All come after the training, so none is known to be of the model that it made.
        is_kept[:] = False
    else:
        yield name, _once(curve), True
    known = set(zip(*points.where(is_kept)[1:], strict=True)) if not is_kept.all() else set()
    for number in np.unique(numbers[~is_kept]):
        own = _once(points.where((numbers == number) & ~is_kept))
        if not known.issuperset(zip(*own[1:], strict=True)):
            wording = found.wordings[number]
            # The name of the line's first loss may have the remark in it.
            label = wording.remarks or re.sub(r"\S+$", "", wording.loss.rstrip(" :='"))
            yield name if label in name else f"{label.strip()} {name}", own, False


def _metrics(found: Scanned, stage: pd.DataFrame, end: int) -> tuple[dict[str, Logged], ...]:
    """Collect a stage's curves, and apart from them the scores that are part of none."""
    known, steps = stage.index.to_numpy(), stage["step"].to_numpy(np.int64)
    wordings = stage["wording"].to_numpy(np.int64)
    curves: dict[str, Logged] = {}
    others: dict[str, Logged] = {}
    for name, (places, values) in found.metrics.items():
        at = np.searchsorted(known, places).clip(max=len(known) - 1)
        kept = known[at] == places
        if name == found.counter or not kept.any():
            continue
        points = Logged(places[kept], steps[at[kept]], values[kept])
        is_the_mean = name == "train_loss" and "train_runtime" in found.metrics
        is_judged = is_a_score(name) or is_held_out(name)
        if name == line_reader.REPEATED or is_the_mean or not is_judged:
            curves[name] = _once(points)
            continue
        for label, own, is_curve in _curve_and_others(found, name, points, wordings[at[kept]], end):
            is_taken = label in {*curves, *others} or usual_name(label)
            if is_curve or not is_taken:
                (curves if is_curve else others)[label] = own
            else:
                others[f"{label} (apart {len(others) + 1})"] = own
    return curves, others


def _logged(found: Scanned, stage: pd.DataFrame, end: int) -> dict[str, Logged]:
    """Collect a stage's metrics, with the usual ones first and under their usual names."""
    logged, others = _metrics(found, stage, end)
    if {"train_runtime", "train_loss"} <= logged.keys():
        logged["run_mean"] = logged.pop("train_loss")
    repeated, usual = logged.pop(line_reader.REPEATED, None), {}

    def merit(name: str) -> tuple[bool, int, bool]:
        return bool(usual_name(name)), len(logged[name].steps), "loss" in name.lower()

    for name in sorted(logged, key=merit, reverse=True):
        key = likely_name(name)
        if key and key not in usual:
            usual[key] = logged.pop(name)
    if _repeats_itself(usual.get("val_loss"), usual.get("train_loss")):
        repeated = usual.pop("val_loss")
    if repeated and "val_loss" not in usual:
        usual["val_loss"] = repeated.where(np.append(True, np.diff(repeated.values) != 0))
    rest = {f"{name} (as logged)" if name in usual else name: own for name, own in logged.items()}
    return {key: usual[key] for key in line_reader.USUAL if key in usual} | others | rest


def _refuse_doubts(run: LoggedRun, origin: str) -> None:
    """Refuse a run with several validation losses at most steps, and one training loss."""

    def is_repeated(name: str | None) -> bool:
        gaps = np.diff(run.metrics[name].steps) if name in run.metrics and name else np.empty(0)
        return bool(len(gaps) and (gaps == 0).mean() > 0.3)

    if is_repeated("val_loss") and not is_repeated(run.loss_name):
        raise InputError(
            f"{origin}: lines of one form give several validation losses for a step. Tell them "
            "apart with --pattern, or leave them out with --ignore val_loss."
        )


def _run(found: Scanned, stage: pd.DataFrame, curve: pd.Index, name: str) -> LoggedRun:
    own = curve.intersection(stage.index)
    logged, planned = _logged(found, stage, int(own[-1])), stage["planned"].dropna()
    run = assemble(name, logged, numbered="is_counted" not in stage)
    # A Trainer that has closed its log was done, even if it stopped early.
    if len(planned) and 0 < planned.iloc[-1] < LARGEST_STEP and "run_mean" not in logged:
        run.planned_steps = int(planned.iloc[-1])
        entries = found.entries
        bars = entries[(entries["form"] == "bar") & (entries["planned"] == run.planned_steps)]
        run.reached = int(bars["step"].iloc[-1]) if len(bars) else 0
    return run


def _check_unread(
    text: str, found: Scanned, read: pd.Index, points: int, may_stand: bool, origin: str
) -> None:
    """Warn of lines that look like losses and are not among `read`, or refuse them.

    They are refused if they outnumber the curve's `points`, unless that curve `may_stand` alone.
    """
    unread = found.like_losses[~np.isin(found.like_losses.index, read // PER_LINE, kind="table")]
    if unread.empty:
        return
    commonest = unread[unread == unread.mode()[0]]
    words = (
        f"{origin}: {len(unread):,} line(s) that look like losses were not read, such as "
        f"{_line(text, commonest.index.min())[:120]!r}. {PATTERN_HINT}"
    )
    if not points or (len(commonest) > max(points, FEWEST_POINTS) and not may_stand):
        raise InputError(f"{words} If they have no step, give --step {counters.COUNTED}.")
    warn(words)


def _runs(text: str, found: Scanned, name: str, origin: str, how: Reading) -> Iterator[LoggedRun]:
    ignored = [key for key in found.metrics if how.ignores(key) or how.ignores(likely_name(key))]
    passed = found.column(ignored).index
    found.metrics = {key: own for key, own in found.metrics.items() if key not in ignored}
    above = header(found)
    _drop(found, above)
    _part_the_lists(text, found, _curve_names(found))
    names = _curve_names(found)
    points = found.column(names)
    entries, curve = found.entries[:0], points.index
    if names:
        entries, curve = with_steps(found, points, how.step, origin)
    with_loss = (key for key in found.metrics if is_a_score(key) or "loss" in key.lower())
    read = found.column(with_loss).index.intersection(entries.index if len(curve) else curve)
    is_training = any(is_loss(key) and not is_held_out(key) for key in names)
    may_stand = is_training and len(curve) >= FEWEST_POINTS
    counts = [key for key in found.metrics if len(curve) and key.endswith(as_a_count(""))]
    read = read.append([above, passed, found.column(counts).index])
    _check_unread(text, found, read, len(curve), may_stand, origin)
    if not len(curve):
        return
    stages = _stages(_of_one_rank(entries, points[curve], origin), curve)
    for number, stage in enumerate(stages, 1):
        run = _run(found, stage, curve, f"{name} (stage {number})" if len(stages) > 1 else name)
        if number == len(stages):
            run.ending = ending_after(text, int(entries.index[-1]) // PER_LINE)
        _refuse_doubts(run, origin)
        yield run


def printed_runs(text: str, name: str, origin: str, how: Reading) -> list[LoggedRun]:
    """Read the runs in a printed log, or none if the text is no such log."""
    text = without_interruptions(text, origin)
    found = scan(text)
    return list(_runs(text, found, name, origin, how)) if found else []
