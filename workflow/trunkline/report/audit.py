"""The audit of several runs: each one's health, and what only shows when they are compared.

`health.py` checks each run alone. This file adds the checks across runs: equal losses under
different settings, a run that ends earlier than most, and a run that lacks the partner which the
others' names imply. Findings come sorted by severity.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from trunkline.importing.logs.runs import Floats, LoggedRun, Points
from trunkline.report.health import FEWEST_POINTS, Finding, run_findings, tail_mean

SEVERITIES = ("error", "warning", "note")
# What share of the runs must keep to a rule, for the others to stand out.
MOST = 2 / 3
LAST_ATTEMPTS, COMPARED_WITH = 20, 20
# Among a few thousand losses, none share this many digits by chance.
TELLING_DIGITS = 10


class LossCurve(NamedTuple):
    """The training losses of one attempt of a run, and its learning rates if it logged them."""

    run: LoggedRun
    losses: Points
    rates: Points | None


class Overview(TypedDict):
    """A run in a few figures."""

    run: str
    attempts: int
    last_step: int
    losses: int
    tail_loss: float | None
    val_loss: float | None


def _shared(a: Points, b: Points) -> tuple[Floats, Floats]:
    """Give the values of two curves at the steps that both have."""
    _, first, second = np.intersect1d(a.steps, b.steps, return_indices=True)
    return a.values[first], b.values[second]


def _curves(run: LoggedRun) -> Iterator[LossCurve]:
    if not run.loss_name or run.settings is not None:
        return
    losses, rates = run.metrics[run.loss_name], run.metrics.get("lr")
    for attempt in np.unique(losses.attempts)[-LAST_ATTEMPTS:]:
        attempt_rates = rates.where(rates.attempts == attempt) if rates else None
        yield LossCurve(run, losses.where(losses.attempts == attempt), attempt_rates)


def _equal_curves(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    """Find curves that equal another run's. Only those that open alike need to be compared."""
    by_opening: dict[bytes, list[LossCurve]] = defaultdict(list)
    for run in runs:
        for curve in _curves(run):
            opening = curve.losses.values[:FEWEST_POINTS]
            if len(opening) < FEWEST_POINTS or not np.ptp(opening) > 0:
                continue
            earlier = by_opening[opening.tobytes()]
            compared = (_compare(curve, other) for other in earlier[:COMPARED_WITH])
            findings = [finding for finding in compared if finding]
            if findings:
                yield min(findings, key=_gravity)
            earlier.append(curve)


def _compare(curve: LossCurve, other: LossCurve) -> Finding | None:
    """Make a finding if two curves are equal, unless their learning rates are equal too."""
    name = curve.run.name
    a, b = _shared(curve.losses, other.losses)
    if other.run is curve.run or len(a) < FEWEST_POINTS or not np.array_equal(a, b, equal_nan=True):
        return None
    words = f'{len(a):,} of {len(a):,} losses equal those of "{other.run.name}" at the same steps'
    x, y = _shared(curve.rates, other.rates) if curve.rates and other.rates else np.zeros((2, 0))
    if not len(x):
        return Finding(name, "equal_curves", "note", f"{words}. The logs show no settings")
    # The last rate has had no effect on a loss yet.
    differing = int((~np.isclose(x[:-1], y[:-1], rtol=0.01, atol=0)).sum())
    if not differing:
        return None
    at = int(np.nanargmax(np.nan_to_num(np.abs(x - y))))
    evidence = f"the lr differs at {differing:,} of them ({x[at]:.3g} against {y[at]:.3g} at one)"
    return Finding(name, "equal_curves", "error", f"{words}, although {evidence}")


def _equal_results(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    """Find rows in a list of runs whose settings differ, and whose losses do not."""
    seen: dict[float, LoggedRun] = {}
    for run in runs:
        name = next(iter(run.validation_names), run.loss_name)
        if run.settings is None or not name:
            continue
        loss = float(run.metrics[name].values[0])
        has_few_digits = float(f"{loss:.{TELLING_DIGITS - 1}g}") == loss
        if has_few_digits or np.isnan(loss):
            continue
        other = seen.setdefault(loss, run)
        theirs = other.settings or {}
        keys = [key for key, value in run.settings.items() if theirs.get(key, value) != value]
        if keys:
            words = f'its {name}, {loss!r}, equals that of "{other.name}", whose {keys[0]} differs'
            yield Finding(run.name, "equal_curves", "warning", words)


def _shorter_than_the_rest(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    """Find runs that end before the step at which most end, and do not say why."""
    runs = [r for r in runs if r.numbered and not (r.preview or r.planned_steps or r.ending)]
    if not runs:
        return
    usual, count = Counter(run.last_step for run in runs).most_common(1)[0]
    if count < max(3, MOST * len(runs)):
        return
    for run in runs:
        if run.last_step < usual:
            words = (
                f"it ends at step {run.last_step:,}, and {count} of {len(runs)} runs at "
                f"{usual:,}. The cause is unknown"
            )
            yield Finding(run.name, "cut_short", "warning", words)


def _name_frames(runs: Sequence[LoggedRun], separators: str) -> dict[tuple[str, str], set[str]]:
    """Map what stands before and after a word in a run's name to all the words found there."""
    frames: dict[tuple[str, str], set[str]] = defaultdict(set)
    for run in runs:
        parts = re.split(separators, run.name[:200])
        for at in range(0, len(parts), 2):
            frames["".join(parts[:at]), "".join(parts[at + 1 :])].add(parts[at])
    return frames


def _missing_partners(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    """Find lone runs, where most names come in twos that differ in one word, such as a loss."""
    for separators in (r"([-/ ,])", r"([-/ ,_.])"):
        frames = _name_frames(runs, separators)
        twos = Counter(frozenset(words) for words in frames.values() if len(words) == 2)
        if not twos:
            continue
        pair, count = twos.most_common(1)[0]
        if count < 2 or 2 * count < MOST * len(runs):
            continue
        for (before, after), words in frames.items():
            if len(words & pair) == 1:
                (present,) = words & pair
                (absent,) = pair - words
                message = (
                    f'there is no "{before}{absent}{after}", although {count} pairs of runs are '
                    f"named with {' and '.join(sorted(pair))}"
                )
                yield Finding(before + present + after, "missing_partner", "warning", message)
        return


def _gravity(finding: Finding) -> int:
    return SEVERITIES.index(finding.severity)


def audit(runs: Sequence[LoggedRun]) -> list[Finding]:
    """Collect all findings about these runs, the most serious first."""
    found = [finding for run in runs for finding in run_findings(run)]
    # A sweep's rows differ in length by design, and pruning leaves them without partners.
    peers = [run for run in runs if not run.settings]
    with np.errstate(all="ignore"):
        found += [*_equal_curves(runs), *_equal_results(runs)]
    found += [*_shorter_than_the_rest(peers), *_missing_partners(peers)]
    listed = [run for run in runs if run.settings is not None]
    unchecked = [run for run in listed if not (run.loss_name or run.validation_names)]
    if unchecked:
        is_passing = all(finding.severity == "note" for finding in found)
        words = (
            f"{len(unchecked):,} of {len(listed):,} listed runs have no loss to check, as this one"
        )
        found.append(
            Finding(unchecked[0].name, "no_loss", "warning" if is_passing else "note", words)
        )
    return sorted(found, key=_gravity)


def overview(run: LoggedRun) -> Overview:
    losses = run.metrics[run.loss_name] if run.loss_name else None
    held_out = run.metrics.get("val_loss")
    return Overview(
        run=run.name,
        attempts=max(int(points.attempts[-1]) for points in run.metrics.values()),
        last_step=run.last_step,
        losses=len(losses.values) if losses else 0,
        tail_loss=tail_mean(losses.surviving().values) if losses else None,
        val_loss=float(held_out.values[-1]) if held_out else None,
    )
