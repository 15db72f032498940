"""The checks of one run. A finding gives its evidence, and no cause that the log lacks.

They look for losses that are absurd or not finite, zero gradients, divergence, spikes, a lack of
learning, overfitting, restarts, an early end, and totals that do not add up. A rise has to stand
out from the curve's own noise. A run with a reward is spared the checks that take its loss for a
cross-entropy.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from trunkline.importing.logs.runs import Floats, LoggedRun, Points

Severity = Literal["error", "warning", "note"]
# What a check yields for each finding: its name, its severity and its message.
Found = Iterator[tuple[str, Severity, str]]
# A uniform guess among a million tokens costs 14 nats, and a badly scaled start a few times that.
ABSURD = 100.0
FEWEST_POINTS, TAIL_POINTS, BLOCK = 10, 10, 10
# A spike or a divergence is at least this many nats, this share of the loss, and this many sd.
RISE_NATS, RISE_SHARE, RISE_SDS = 0.5, 0.25, 6
OVERFIT_SHARE, TOTALS_SHARE, LEAST_FALL = 0.05, 0.01, 0.001


class Finding(NamedTuple):
    run: str
    check: str
    severity: Severity
    message: str


def tail_points(count: int) -> int:
    return min(max(TAIL_POINTS, count // 100), math.ceil(count / 2))


def tail_mean(values: Floats) -> float:
    """Average the last few values, since one batch says little."""
    with np.errstate(all="ignore"):
        return float(values[-tail_points(len(values)) :].mean())


def _noise(values: Floats) -> float:
    """Estimate a point's sd about the curve from second differences, which a trend leaves alone."""
    return 1.4826 * float(np.median(np.abs(np.diff(values, 2)))) / math.sqrt(6)


def _at(points: Points, index: int) -> str:
    return f"{points.values[index]:.4f} at step {points.steps[index]:,}"


def _sane(points: Points) -> Points:
    """Keep the surviving points whose values can be computed with."""
    kept = points.surviving()
    return kept.where(np.abs(kept.values) < 1e100)


def _non_finite(run: LoggedRun, name: str) -> Found:
    points = run.metrics[name]
    bad = np.flatnonzero(~np.isfinite(points.values))
    if not len(bad):
        return
    words = f"{name} is not finite at {len(bad):,} of {len(points.values):,} points"
    if run.settings is None:
        words += f", from step {points.steps[bad[0]]:,}"
    redone = np.isfinite(points.surviving().values).all()
    yield "non_finite", "warning" if redone else "error", words


def _absurd_loss(name: str, values: Floats, is_final: bool) -> Found:
    finite = values[np.isfinite(values)]
    if not len(finite):
        return
    total = f"of {len(values):,} points"
    median = np.median(finite)
    if median > ABSURD or finite[-1] > ABSURD:
        words = (
            f"{name} has the median {median:.4g} and ends at {finite[-1]:.4g}, far above any "
            "language model's cross-entropy"
        )
        yield "absurd_loss", "error", words
    elif (finite < 0).any():
        yield "absurd_loss", "warning", f"{name} is below zero at {(finite < 0).sum():,} {total}"
    elif is_final and not finite[-1]:
        yield "absurd_loss", "error", f"{name} is exactly 0, as is written for a run that crashed"
    elif len(finite) >= 3 and not finite[len(finite) // 2 :].any():
        yield "absurd_loss", "warning", f"{name} is exactly 0 at {(finite == 0).sum():,} {total}"


def _gradient(run: LoggedRun, is_reward: bool) -> Found:
    norms, rates = run.metrics.get("grad_norm"), run.metrics.get("lr")
    if norms is None:
        return
    bad = int((~np.isfinite(norms.values)).sum())
    if bad:
        # A loss scaler skips a step now and then.
        severity: Severity = "warning" if bad > 0.02 * len(norms.values) else "note"
        words = f"grad_norm is not finite at {bad:,} of {len(norms.values):,} points"
        yield "non_finite", severity, words
    counted = "points"
    if rates:
        norms = norms.where(np.isin(norms.steps, rates.steps[rates.values > 0]))
        counted = "points with a positive lr"
    zeros = int((norms.values == 0).sum())
    # Where all of a group's rewards are equal, a policy's gradient is rightly zero.
    if zeros >= max(3, len(norms.values) * (1 if is_reward else 0.5)):
        words = f"grad_norm is 0 at {zeros:,} of {len(norms.values):,} {counted}"
        yield "zero_gradient", "error", words


def _allowed_rise(level: Floats, noise: float) -> Floats:
    return np.maximum(RISE_SHARE * np.abs(level), max(RISE_NATS, RISE_SDS * noise))


def _shape(name: str, points: Points) -> Found:
    """Check a training curve for a divergence, or else for spikes and for a lack of learning."""
    values = points.values
    if len(values) < FEWEST_POINTS:
        return
    noise = _noise(values)
    size = max(3, min(BLOCK, len(values) // 10))
    blocks = np.median(values[: len(values) // size * size].reshape(-1, size), axis=1)
    best = int(blocks.argmin())
    end = float(np.median(values[-size:]))
    if end > blocks[best] + _allowed_rise(blocks[best], noise):
        step = points.steps[best * size + size // 2]
        words = f"{name} was {blocks[best]:.4f} near step {step:,}, and ends at {end:.4f}"
        yield "divergence", "error", words
        return
    yield from _spikes(name, points, blocks, size, noise)
    yield from _no_learning(name, values, noise)


def _spikes(name: str, points: Points, blocks: Floats, size: int, noise: float) -> Found:
    """Find points far above the curve before them. `blocks` are medians of `size` points each."""
    values = points.values
    # Against the lowest of the few blocks before, so that a long spike is not its own baseline.
    padded = np.concatenate([blocks[:1], blocks[:1], blocks])
    before = np.repeat(np.minimum.reduce([padded[2:], padded[1:-1], padded[:-2]]), size)
    before = before[: len(values) - size]
    rises = values[size:] - before
    high = np.flatnonzero(rises > _allowed_rise(before, noise))
    if not len(high):
        return
    top = int(high[rises[high].argmax()])
    lasting = bool((np.diff(high) == 1).any())
    words = (
        f"{name} jumps at {len(high):,} of {len(values):,} points, most of all from "
        f"{before[top]:.4f} to {_at(points, top + size)}"
    )
    yield "spike", "warning" if lasting else "note", words


def _no_learning(name: str, values: Floats, noise: float) -> Found:
    count = max(3, len(values) // 5)
    first, last = float(values[:count].mean()), float(values[-count:].mean())
    spread = max(noise, float(values[-count:].std(ddof=1)))
    margin = 2 * spread * math.sqrt(2 / count)
    if first - last <= margin and values[0] - last <= 4 * spread:
        words = (
            f"{name} averages {first:.4f} over its first {count:,} points and {last:.4f} "
            f"over its last {count:,}, and noise alone allows a fall of {margin:.2g}"
        )
        yield "no_learning", "warning", words


def _reward(run: LoggedRun) -> Found:
    """Check the course of a policy's reward, which should rise and has to differ within a group."""
    points, alike = run.metrics.get("reward"), run.metrics.get("frac_reward_zero_std")
    values = _sane(points).values if points else np.empty(0)
    if alike and len(alike.values) >= 3 and (alike.values == 1).all():
        words = (
            "all the answers to a prompt got the same reward at every step, so it learnt nothing"
        )
        yield "no_signal", "error", words
    elif alike and len(values) >= FEWEST_POINTS:
        count = max(3, len(values) // 4)
        first, last = values[:count], values[-count:]
        margin = 2 * math.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
        words = f"reward averages {first.mean():.4f} over its first {count:,} points"
        words += f" and {last.mean():.4f} over its last {count:,}"
        if last.mean() < first.mean() - margin:
            yield "reward_falls", "warning", words
        elif last.mean() <= first.mean() + margin:
            yield "no_learning", "note", f"{words}, and noise alone allows a rise of {margin:.2g}"


def _training_fall(run: LoggedRun, step: int) -> str | None:
    """Describe how the training loss fell after a step, or return None if it did not."""
    if not run.loss_name:
        return None
    curve = _sane(run.metrics[run.loss_name])
    since = curve.values[curve.steps >= step]
    if len(since) < 2:
        return None
    then = float(since[: max(1, len(since) // 50)].mean())
    now = tail_mean(since)
    return f"{run.loss_name} falls from {then:.4f} to {now:.4f}" if now < then else None


def _overfitting(run: LoggedRun, name: str) -> Found:
    points = _sane(run.metrics[name])
    values = points.values
    if len(values) < 3:
        return
    best = int(values.argmin())
    noise = _noise(values) if len(values) >= 8 else 0.0
    if values[-1] - values[best] <= max(OVERFIT_SHARE * abs(values[best]), 4 * noise):
        return
    rises = f"{name} rises from {_at(points, best)} to {_at(points, -1)}"
    falls = _training_fall(run, points.steps[best])
    if falls:
        yield "overfitting", "warning", f"it overfits: {rises}, while {falls}"
    else:
        yield "validation_rises", "warning", rises


def _validation_falls(run: LoggedRun) -> bool:
    for name in run.validation_names:
        values = _sane(run.metrics[name]).values
        noise = _noise(values) if len(values) >= 5 else 0.0
        if len(values) > 1 and values[0] - values[-1] > max(LEAST_FALL * abs(values[0]), 3 * noise):
            return True
    return False


def _lead(run: LoggedRun) -> Points:
    """Pick the metric that best shows a run's course: its training loss, or else the fullest."""
    if run.loss_name:
        return run.metrics[run.loss_name]
    return max(run.metrics.values(), key=lambda points: len(points.steps))


def _restarts(lead: Points) -> Found:
    ends = np.flatnonzero(np.diff(lead.attempts))
    if not len(ends):
        return
    jumps = "; ".join(f"from {lead.steps[at]:,} to {lead.steps[at + 1]:,}" for at in ends[:3])
    if len(ends) > 3:
        jumps += f", and {len(ends) - 3:,} more times"
    anew = (lead.steps[ends + 1] <= lead.steps[0]).any()
    yield "restart", "warning" if anew else "note", f"its step goes back {jumps}"


def _cut_short(run: LoggedRun, lead: Points) -> Found:
    planned, last = run.planned_steps, max(run.reached, run.last_step)
    # A trainer that counts from 0, or logs every few steps, need not log the last.
    gap = int(np.median(np.diff(lead.steps[-20:]))) if len(lead.steps) > 1 else 1
    slack = 0 if run.reached else max(1, gap - 1)
    short = bool(planned and last + slack < planned) and not run.preview
    where = f"it ends at step {last:,}"
    if planned:
        where += f" of {planned:,}"
    if run.ending and (short or not planned):
        stopped = "KeyboardInterrupt" in run.ending and not short
        if "TIME LIMIT" in run.ending:
            where += ", cut by the time limit"
        yield "cut_short", "note" if stopped else "warning", f'{where}: "{run.ending}"'
    elif short and run.checkpoint:
        yield "cut_short", "note", f"{where}, which may only mean that this is a checkpoint"
    elif short:
        yield "cut_short", "warning", f"{where}, and the file does not say why"


def _totals(run: LoggedRun) -> Found:
    for name, given, source, implied in run.totals:
        if abs(given - implied) > TOTALS_SHARE * max(abs(given), abs(implied)):
            words = f"{name} is {given:,.10g}, but {source} gives {implied:,.10g}"
            yield "totals", "warning", words


def _no_steps(losses: Floats) -> Found:
    words = (
        f"its {len(losses):,} losses have no step numbers, so steps here only count them. "
        f"The last {tail_points(len(losses))} average {tail_mean(losses):.4f}"
    )
    yield "no_steps", "note", words


def _shapes(run: LoggedRun, name: str) -> Found:
    """Check the course of a loss, on each mix of data by itself."""
    points, last = _sane(run.metrics[name]), run.mix_changes_after
    yield from _shape(name, points if last is None else points.where(points.steps <= last))
    if last is not None:
        # A decay may be too short to show any fall.
        in_decay = _shape(name, points.where(points.steps > last))
        yield from (each for each in in_decay if each[0] != "no_learning")


def _checks(run: LoggedRun) -> Found:
    # A policy's loss is no cross-entropy, and need not fall.
    is_reward, name = run.has_a_reward, run.loss_name
    for loss in filter(None, [name, *run.validation_names]):
        yield from _non_finite(run, loss)
        if not is_reward:
            yield from _absurd_loss(loss, run.metrics[loss].values, run.settings is not None)
    yield from _totals(run)
    if run.settings is not None:
        return
    yield from _gradient(run, is_reward)
    yield from _reward(run)
    if name and not is_reward:
        found = _shapes(run, name)
        # Late in a fine-tune, a batch's noise hides the little that is left to learn.
        yield from (
            each for each in found if each[0] != "no_learning" or not _validation_falls(run)
        )
    if not (name or run.validation_names or is_reward):
        known = ", ".join(list(run.metrics)[:8])
        yield (
            "no_loss",
            "warning",
            f"no loss was found, so its course is unchecked. It has: {known}",
        )
    for held_out in run.validation_names:
        yield from _overfitting(run, held_out)
    lead = _lead(run)
    yield from _restarts(lead)
    yield from _cut_short(run, lead)
    if name and not run.numbered:
        yield from _no_steps(run.metrics[name].values)


def run_findings(run: LoggedRun) -> list[Finding]:
    with np.errstate(all="ignore"):
        return [Finding(run.name, *found) for found in _checks(run)] if run.metrics else []
