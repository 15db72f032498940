"""Logs that a trainer printed. `line_reader` finds their names and numbers, and this their runs."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from trunkline.base.errors import InputError, warn
from trunkline.tables.foreign import plain_name
from trunkline.tables.logs import idioms
from trunkline.tables.logs.damage import ending_after, without_interruptions
from trunkline.tables.logs.runs import (
    HELD_OUT,
    Floats,
    Ints,
    Logged,
    LoggedRun,
    assemble,
    is_loss,
)
from trunkline.tables.logs.scan import PER_LINE, Scanned, scan
from trunkline.tables.logs.trainer_steps import trainer_steps

# Ranks that all print a step do so within this many lines of the curve.
ECHO_LINES = 64
LARGEST_STEP = 1e15
PATTERN_HINT = "To read such lines, give --pattern a regular expression with named groups."


def _usual(name: str) -> str | None:
    fitting = (
        key for key, pattern in idioms.USUAL.items() if re.fullmatch(pattern, plain_name(name))
    )
    return next(fitting, None)


def _column(found: Scanned, names: list[str]) -> "pd.Series[float]":
    """The values of the first of these metrics that each entry has, by place."""
    parts = [pd.Series(found.metrics[name][1], found.metrics[name][0]) for name in names]
    values: pd.Series[float] = pd.concat(parts or [pd.Series(np.empty(0), np.empty(0, int))])
    return values if len(parts) < 2 else values[~values.index.duplicated()].sort_index()


def _curve_names(found: Scanned) -> list[str]:
    """The names of the training loss, or else of whatever shows best how training goes."""
    own = [name for name in found.metrics if not HELD_OUT.search(plain_name(name))]
    rewards = [name for name in own if "reward" in name.lower()]
    usual = [name for name in own if _usual(name) == "train_loss"]
    # Megatron prints no loss for a step whose gradient is NaN.
    norms = [name for name in own if _usual(name) == "grad_norm"]
    held_out = list(filter(is_loss, found.metrics))
    return usual or [*filter(is_loss, own), *rewards] or held_out or norms


def _with_block_steps(entries: pd.DataFrame) -> pd.DataFrame:
    """Give each line of a block the step of the last line that headed one."""
    is_block = entries["form"] == "block"
    if not is_block.any():
        return entries
    heads = is_block.shift(-1, fill_value=False) & ~is_block & entries["step"].notna()
    columns = ["step", "planned"]
    last = entries[columns].where(heads).ffill().fillna({"step": 0})
    return entries.assign(**entries[columns].mask(is_block, last))


def _with_trainer_steps(found: Scanned, entries: pd.DataFrame) -> pd.DataFrame:
    losses = _column(found, list(filter(is_loss, found.metrics))).index
    has_none = (entries["form"] == "dict") & entries["step"].isna()
    dicts = entries[has_none & entries.index.isin(losses)]
    if dicts.empty:
        return entries
    epochs, closing = (
        _column(found, [name] if name in found.metrics else []).reindex(dicts.index)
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


def _with_steps(found: Scanned, curve: pd.Index) -> pd.DataFrame:
    """The entries that belong to a step, each with its `step`."""
    entries = _with_trainer_steps(found, _with_block_steps(found.entries))
    of_curve = entries.loc[curve]
    # LitGPT has both. Its lines with an `iter` alone belong to the step before them.
    has_both = (of_curve["step"].notna() & of_curve["iter"].notna()).any()
    steps = entries["step"] if has_both else entries["step"].fillna(entries["iter"])
    steps = steps.where((steps % 1 == 0) & steps.between(0, LARGEST_STEP))
    known = steps[curve].dropna()
    scores = [name for name in found.metrics if _usual(name) in ("val_loss", "val_bpb")]
    scores += [name for name in found.metrics if name.startswith("test ") and is_loss(name)]
    stepless = _column(found, scores).index.intersection(steps.index[steps.isna()])
    if len(known) and len(stepless):
        after = np.searchsorted(known.index, stepless)
        before, following = known.to_numpy()[after - 1], np.append(known, np.inf)[after]
        steps[stepless] = np.where(
            (after == 0) | (following <= before), following - 1, before
        ).clip(0)
    is_logged = steps.notna() & ~entries["form"].isin(["bar", "wiped"])
    return entries.assign(step=steps)[is_logged]


def _of_one_rank(entries: pd.DataFrame, curve: "pd.Series[float]", origin: str) -> pd.DataFrame:
    """The entries without those that further ranks print of the same steps."""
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


def _once(places: Ints, steps: Ints, values: Floats) -> Logged:
    """Points without those that only repeat the one before."""
    is_same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    is_new = np.append(True, (np.diff(steps) != 0) | ~is_same)
    return Logged(places[is_new], steps[is_new], values[is_new])


def _repeats_itself(held_out: Logged | None, training: Logged | None) -> bool:
    """Whether the lines of the training loss show the latest validation loss, as NeMo's do."""
    if not (held_out and training and len(held_out.steps) > 2):
        return False
    is_beside = np.isin(held_out.places, training.places).all()
    return bool(is_beside and (np.diff(held_out.values) == 0).mean() > 0.5)


def _logged(found: Scanned, stage: pd.DataFrame) -> dict[str, Logged]:
    """A stage's metrics, with the usual ones first and under their usual names."""
    known, steps = stage.index.to_numpy(), stage["step"].to_numpy(np.int64)
    logged = {}
    for name, (places, values) in found.metrics.items():
        at = np.searchsorted(known, places).clip(max=len(known) - 1)
        kept = known[at] == places
        if kept.any():
            logged[name] = _once(places[kept], steps[at[kept]], values[kept])
    if {"train_runtime", "train_loss"} <= logged.keys():
        logged["run_mean"] = logged.pop("train_loss")
    repeated, usual = logged.pop(idioms.REPEATED, None), {}
    for name in sorted(logged, key=lambda name: -len(logged[name].steps)):
        key = _usual(name)
        if key and key not in usual:
            usual[key] = logged.pop(name)
    if _repeats_itself(usual.get("val_loss"), usual.get("train_loss")):
        repeated = usual.pop("val_loss")
    if repeated and "val_loss" not in usual:
        is_new = np.append(True, np.diff(repeated.values) != 0)
        usual["val_loss"] = Logged(*(column[is_new] for column in repeated))
    return {key: usual[key] for key in idioms.USUAL if key in usual} | logged


def _run(found: Scanned, stage: pd.DataFrame, name: str, ending: str) -> LoggedRun:
    logged, planned = _logged(found, stage), stage["planned"].dropna()
    run = assemble(name, logged, ending=ending, numbered="is_counted" not in stage)
    # A Trainer that has closed its log was done, even if it stopped early.
    if len(planned) and 0 < planned.iloc[-1] < LARGEST_STEP and "run_mean" not in logged:
        run.planned_steps = int(planned.iloc[-1])
        entries = found.entries
        bars = entries[(entries["form"] == "bar") & (entries["planned"] == run.planned_steps)]
        run.reached = int(bars["step"].iloc[-1]) if len(bars) else 0
    return run


def _unread_words(text: str, lines: Ints) -> str:
    first = text.split("\n", lines[0] + 1)[lines[0]].strip()[:120]
    return f"{len(lines):,} line(s) that look like losses were not read. The first is {first!r}."


def _runs(text: str, found: Scanned, name: str, origin: str) -> Iterator[LoggedRun]:
    curve = _column(found, _curve_names(found))
    entries = _with_steps(found, curve.index)
    read = _column(found, [*filter(is_loss, found.metrics)]).index.intersection(entries.index)
    unread = found.like_losses[~np.isin(found.like_losses, read // PER_LINE, kind="table")]
    if curve.index.intersection(entries.index).empty:
        if len(unread):
            raise InputError(f"{origin}: {_unread_words(text, unread)} {PATTERN_HINT}")
        return
    if len(unread):
        warn(f"{origin}: {_unread_words(text, unread)} {PATTERN_HINT}")
    ending = ending_after(text, int(entries.index[-1]) // PER_LINE)
    stages = _stages(_of_one_rank(entries, curve, origin), curve.index)
    for number, stage in enumerate(stages, 1):
        label = f"{name} (stage {number})" if len(stages) > 1 else name
        yield _run(found, stage, label, ending if number == len(stages) else "")


def printed_runs(text: str, name: str, origin: str) -> list[LoggedRun]:
    """The runs in a printed log, or none if the text is no such log."""
    text = without_interruptions(text, origin)
    found = scan(text)
    return list(_runs(text, found, name, origin)) if found else []
