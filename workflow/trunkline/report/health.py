"""The checks of one run. A finding gives its evidence, and no cause that the log lacks."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from trunkline.tables.logs.runs import Floats, LoggedRun, Points

Severity = Literal["error", "warning", "note"]
Found = Iterator[tuple[str, Severity, str]]
# A uniform guess among a million tokens costs 14 nats, and a badly scaled start a few times that.
ABSURD = 100.0
FEWEST_POINTS, TAIL_POINTS, BLOCK = 10, 10, 10
# A spike or a divergence is at least this many nats, this share of the loss, and this many sd.
RISE_NATS, RISE_SHARE, RISE_SDS = 0.5, 0.25, 6
OVERFIT_SHARE, TOTALS_SHARE = 0.05, 0.01


class Finding(NamedTuple):
    run: str
    check: str
    severity: Severity
    message: str


def tail_points(count: int) -> int:
    return min(max(TAIL_POINTS, count // 100), -(-count // 2))


def tail_mean(values: Floats) -> float:
    """One batch says little."""
    with np.errstate(all="ignore"):
        return float(values[-tail_points(len(values)) :].mean())


def _noise(values: Floats) -> float:
    """The sd of a point about the curve, from second differences, which a trend leaves alone."""
    return 1.4826 * float(np.median(np.abs(np.diff(values, 2)))) / math.sqrt(6)


def _at(points: Points, index: int) -> str:
    return f"{points.values[index]:.4f} at step {points.steps[index]:,}"


def _sane(points: Points) -> Points:
    kept = points.surviving()
    return kept.where(np.abs(kept.values) < 1e100)


def _impossible_values(run: LoggedRun, name: str, is_reward: bool) -> Found:
    points = run.metrics[name]
    values, total = points.values, f"of {len(points.values):,} points"
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        where = f", from step {points.steps[bad[0]]:,}" * (run.settings is None)
        final = not np.isfinite(points.surviving().values).all()
        severity: Severity = "error" if final else "warning"
        yield "non_finite", severity, f"{name} is not finite at {len(bad):,} {total}{where}"
    if is_reward or not len(sane := values[np.isfinite(values)]):
        return
    if np.median(sane) > ABSURD or sane[-1] > ABSURD:
        yield (
            "absurd_loss",
            "error",
            (
                f"{name} has the median {np.median(sane):.4g} and ends at {sane[-1]:.4g}, far "
                "above any language model's cross-entropy"
            ),
        )
    elif negative := int((sane < 0).sum()):
        yield "absurd_loss", "warning", f"{name} is below zero at {negative:,} {total}"
    elif len(sane) >= 3 and not sane[len(sane) // 2 :].any():
        yield "absurd_loss", "warning", f"{name} is exactly 0 at {(sane == 0).sum():,} {total}"


def _gradient(run: LoggedRun, is_reward: bool) -> Found:
    if (norms := run.metrics.get("grad_norm")) is None:
        return
    if bad := int((~np.isfinite(norms.values)).sum()):
        # A loss scaler skips a step now and then.
        severity: Severity = "warning" if bad > 0.02 * len(norms.values) else "note"
        yield (
            "non_finite",
            severity,
            f"grad_norm is not finite at {bad:,} of {len(norms.values):,} points",
        )
    words = "points"
    if rates := run.metrics.get("lr"):
        norms, words = (
            norms.where(np.isin(norms.steps, rates.steps[rates.values > 0])),
            "points with a positive lr",
        )
    zeros = int((norms.values == 0).sum())
    # Where all of a group's rewards are equal, a policy's gradient is rightly zero.
    if zeros >= max(3, len(norms.values) * (1 if is_reward else 0.5)):
        yield (
            "zero_gradient",
            "error",
            f"grad_norm is 0 at {zeros:,} of {len(norms.values):,} {words}",
        )


def _shape(name: str, points: Points) -> Found:
    values = points.values
    if len(values) < FEWEST_POINTS:
        return
    noise, size = _noise(values), max(3, min(BLOCK, len(values) // 10))
    blocks = np.median(values[: len(values) // size * size].reshape(-1, size), axis=1)

    def allowed(level: Floats) -> Floats:
        return np.maximum(RISE_SHARE * np.abs(level), max(RISE_NATS, RISE_SDS * noise))

    best, end = int(blocks.argmin()), float(np.median(values[-size:]))
    if end > blocks[best] + allowed(blocks[best]):
        step = points.steps[best * size + size // 2]
        yield (
            "divergence",
            "error",
            f"{name} was {blocks[best]:.4f} near step {step:,}, and ends at {end:.4f}",
        )
        return
    # Against the lowest of the few blocks before, so that a long spike is not its own baseline.
    padded = np.concatenate([blocks[:1], blocks[:1], blocks])
    before = np.repeat(np.minimum.reduce([padded[2:], padded[1:-1], padded[:-2]]), size)
    before = before[: len(values) - size]
    rises = values[size:] - before
    if len(high := np.flatnonzero(rises > allowed(before))):
        top = int(high[rises[high].argmax()])
        lasting = bool((np.diff(high) == 1).any())
        yield (
            "spike",
            "warning" if lasting else "note",
            (
                f"{name} jumps at {len(high):,} of {len(values):,} points, most of all from "
                f"{before[top]:.4f} to {_at(points, top + size)}"
            ),
        )
    count = max(3, len(values) // 5)
    first, last = float(values[:count].mean()), float(values[-count:].mean())
    margin = 2 * (spread := max(noise, float(values[-count:].std(ddof=1)))) * math.sqrt(2 / count)
    if first - last <= margin and values[0] - last <= 4 * spread:
        yield (
            "no_learning",
            "warning",
            (
                f"{name} averages {first:.4f} over its first {count:,} points and {last:.4f} "
                f"over its last {count:,}, and noise alone allows a fall of {margin:.2g}"
            ),
        )


def _overfitting(run: LoggedRun, name: str) -> Found:
    points = _sane(run.metrics[name])
    if len(values := points.values) < 3:
        return
    best, noise = int(values.argmin()), _noise(values) if len(values) >= 8 else 0.0
    if values[-1] - values[best] <= max(OVERFIT_SHARE * abs(values[best]), 4 * noise):
        return
    words = f"{name} rises from {_at(points, best)} to {_at(points, -1)}"
    curve = _sane(run.metrics[run.loss_name]) if run.loss_name else None
    if curve and len(since := curve.values[curve.steps >= points.steps[best]]) > 1:
        then, now = float(since[: max(1, len(since) // 50)].mean()), tail_mean(since)
        if now < then:
            falls = f"{run.loss_name} falls from {then:.4f} to {now:.4f}"
            yield "overfitting", "warning", f"it overfits: {words}, while {falls}"
            return
    yield "validation_rises", "warning", words


def _course(run: LoggedRun) -> Found:
    lead = (
        run.metrics[run.loss_name]
        if run.loss_name
        else max(run.metrics.values(), key=lambda p: len(p.steps))
    )
    if len(ends := np.flatnonzero(np.diff(lead.attempts))):
        jumps = "; ".join(f"from {lead.steps[at]:,} to {lead.steps[at + 1]:,}" for at in ends[:3])
        anew = (lead.steps[ends + 1] <= lead.steps[0]).any()
        more = f", and {len(ends) - 3:,} more times" * (len(ends) > 3)
        yield "restart", "warning" if anew else "note", f"its step goes back {jumps}{more}"
    planned, last = run.planned_steps, run.last_step
    # A trainer that counts from 0, or logs every few steps, need not log the last.
    gap = int(np.median(np.diff(lead.steps[-20:]))) if len(lead.steps) > 1 else 1
    short = bool(planned and last + max(1, gap - 1) < planned) and not run.preview
    where = f"it ends at step {last:,}" + (f" of {planned:,}" if planned else "")
    if run.ending and (short or not planned):
        stopped = "KeyboardInterrupt" in run.ending and not short
        limit = ", cut by the time limit" * ("TIME LIMIT" in run.ending)
        yield "cut_short", "note" if stopped else "warning", f'{where}{limit}: "{run.ending}"'
    elif short and run.checkpoint:
        yield "cut_short", "note", f"{where}, which may only mean that this is a checkpoint"
    elif short:
        yield "cut_short", "warning", f"{where}, and the file does not say why"


def _checks(run: LoggedRun) -> Found:
    # A policy's loss is no cross-entropy, and need not fall.
    is_reward, name = any("reward" in metric.lower() for metric in run.metrics), run.loss_name
    for loss in filter(None, [name, *run.validation_names]):
        yield from _impossible_values(run, loss, is_reward)
    for key, given, source, implied in run.totals:
        if abs(given - implied) > TOTALS_SHARE * max(abs(given), abs(implied)):
            yield "totals", "warning", f"{key} is {given:,.10g}, but {source} gives {implied:,.10g}"
    if run.settings is not None:
        return
    yield from _gradient(run, is_reward)
    if name and not is_reward:
        yield from _shape(name, _sane(run.metrics[name]))
    for held_out in run.validation_names:
        yield from _overfitting(run, held_out)
    yield from _course(run)
    if name and not run.numbered:
        values = run.metrics[name].values
        yield (
            "no_steps",
            "note",
            (
                f"its {len(values):,} losses have no step numbers, so steps here only count "
                f"them. The last {tail_points(len(values))} average {tail_mean(values):.4f}"
            ),
        )


def run_findings(run: LoggedRun) -> list[Finding]:
    with np.errstate(all="ignore"):
        return [Finding(run.name, *found) for found in _checks(run)] if run.metrics else []
