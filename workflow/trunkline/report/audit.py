"""The audit of several runs: each one's health, and what only shows when they are compared."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trunkline.report.health import FEWEST_POINTS, Finding, run_findings, tail_mean
from trunkline.tables.logs.runs import LoggedRun, Points

SEVERITIES = ("error", "warning", "note")
# What share of the runs must keep to a rule, for the others to stand out.
MOST = 2 / 3
LAST_ATTEMPTS, COMPARED_WITH = 20, 20
# Among a few thousand losses, none share this many digits by chance.
TELLING_DIGITS = 10


def _shared(a: Points, b: Points) -> tuple[Any, Any]:
    _, first, second = np.intersect1d(a.steps, b.steps, return_indices=True)
    return a.values[first], b.values[second]


def _equal_curves(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    """Curves can only be equal if they open alike, so no others are compared."""
    alike: dict[bytes, list[tuple[LoggedRun, Points, Points | None]]] = defaultdict(list)
    for run in (run for run in runs if run.loss_name and run.settings is None):
        losses, rates = run.metrics[run.loss_name or ""], run.metrics.get("lr")
        for attempt in np.unique(losses.attempts)[-LAST_ATTEMPTS:]:
            own = losses.where(losses.attempts == attempt)
            opening = own.values[:FEWEST_POINTS]
            if len(opening) < FEWEST_POINTS or not np.ptp(opening) > 0:
                continue
            rate = rates.where(rates.attempts == attempt) if rates else None
            earlier = alike[opening.tobytes()]
            found = (_compare(run, own, rate, *other) for other in earlier[:COMPARED_WITH])
            yield from sorted(filter(None, found), key=lambda f: f.severity)[:1]
            earlier.append((run, own, rate))


def _compare(
    run: LoggedRun,
    losses: Points,
    rates: Points | None,
    other: LoggedRun,
    theirs: Points,
    their_rates: Points | None,
) -> Finding | None:
    a, b = _shared(losses, theirs)
    if other is run or len(a) < FEWEST_POINTS or not np.array_equal(a, b, equal_nan=True):
        return None
    words = f'{len(a):,} of {len(a):,} losses equal those of "{other.name}" at the same steps'
    x, y = _shared(rates, their_rates) if rates and their_rates else np.zeros((2, 0))
    if not len(x):
        return Finding(run.name, "equal_curves", "note", f"{words}. The logs show no settings")
    # The last rate has had no effect on a loss yet.
    if not (differing := int((~np.isclose(x[:-1], y[:-1], rtol=0.01, atol=0)).sum())):
        return None
    at = int(np.nanargmax(np.nan_to_num(np.abs(x - y))))
    evidence = f"the lr differs at {differing:,} of them ({x[at]:.3g} against {y[at]:.3g} at one)"
    return Finding(run.name, "equal_curves", "error", f"{words}, although {evidence}")


def _equal_results(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    seen: dict[float, LoggedRun] = {}
    for run in runs:
        name = next(iter(run.validation_names), run.loss_name)
        if run.settings is None or not name:
            continue
        loss = float(run.metrics[name].values[0])
        if float(f"{loss:.{TELLING_DIGITS - 1}g}") != loss and not np.isnan(loss):
            theirs = (other := seen.setdefault(loss, run)).settings or {}
            if keys := [
                key for key, value in run.settings.items() if theirs.get(key, value) != value
            ]:
                words = (
                    f'its {name}, {loss!r}, equals that of "{other.name}", whose {keys[0]} differs'
                )
                yield Finding(run.name, "equal_curves", "warning", words)


def _shorter_than_the_rest(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    runs = [r for r in runs if r.numbered and not (r.preview or r.planned_steps or r.ending)]
    for usual, count in Counter(run.last_step for run in runs).most_common(1):
        for run in runs if count >= max(3, MOST * len(runs)) else ():
            if run.last_step < usual:
                words = (
                    f"it ends at step {run.last_step:,}, and {count} of {len(runs)} runs at "
                    f"{usual:,}. The cause is unknown"
                )
                yield Finding(run.name, "cut_short", "warning", words)


def _missing_partners(runs: Sequence[LoggedRun]) -> Iterator[Finding]:
    """Where most names come in twos that differ in one word, such as -nll and -chunked_nll."""
    for separators in (r"([-/ ,])", r"([-/ ,_.])"):
        frames: dict[tuple[str, str], set[str]] = defaultdict(set)
        for run in runs:
            parts = re.split(separators, run.name[:200])
            for at in range(0, len(parts), 2):
                frames["".join(parts[:at]), "".join(parts[at + 1 :])].add(parts[at])
        twos = Counter(frozenset(words) for words in frames.values() if len(words) == 2)
        for words, count in twos.most_common(1):
            if count < 2 or 2 * count < MOST * len(runs):
                continue
            for (before, after), own in frames.items():
                if len(present := own & words) == 1:
                    (have,), (lack,) = present, words - own
                    message = (
                        f'there is no "{before}{lack}{after}", although {count} pairs of runs are '
                        f"named with {' and '.join(sorted(words))}"
                    )
                    yield Finding(before + have + after, "missing_partner", "warning", message)
            return


def audit(runs: Sequence[LoggedRun]) -> list[Finding]:
    """The gravest first."""
    found = [finding for run in runs for finding in run_findings(run)]
    # A sweep's rows differ in length by design, and pruning leaves them without partners.
    peers = [run for run in runs if not run.settings]
    with np.errstate(all="ignore"):
        found += [*_equal_curves(runs), *_equal_results(runs)]
    found += [*_shorter_than_the_rest(peers), *_missing_partners(peers)]
    return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))


def overview(run: LoggedRun) -> dict[str, Any]:
    curve = run.metrics[run.loss_name].surviving() if run.loss_name else None
    held_out = run.metrics.get("val_loss")
    return {
        "run": run.name,
        "attempts": max(int(points.attempts[-1]) for points in run.metrics.values()),
        "last_step": run.last_step,
        "losses": len(run.metrics[run.loss_name].values) if run.loss_name else 0,
        "tail_loss": tail_mean(curve.values) if curve else None,
        "val_loss": float(held_out.values[-1]) if held_out else None,
    }
