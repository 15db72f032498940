"""Telling which of a log's numbers is its step, where none has a name that we know.

A step is a whole number that rises from one point to the next. Many numbers do, such as tokens and
seconds. So a number is taken only if it stands out from the others: by a name such as "update", by
counting up to a total, or by rising in even, round gaps. Otherwise the log is refused. Printed logs
and tables share these rules.
"""

import re
from collections.abc import Collection, Mapping

import numpy as np

from trunkline.base.errors import InputError
from trunkline.importing.foreign import plain_name
from trunkline.importing.logs.runs import Floats, is_loss

# What `--step` takes to have the points counted.
COUNTED = "none"
STEP_WORDS = re.compile(
    r"((global|train(ing)?|opt(im(izer)?)?|total|num|n|cur(rent)?|val(id)?|eval)_)*"
    r"(steps?|stp|it|itr|iters?|iterations?|upd?|updates?|batch(es)?)(_(train|num|no|idx|count))?"
)
EPOCH = re.compile(r"(train_)?(epochs?|ep)(_train)?")
OTHER_UNITS = re.compile(
    r"epoch|token|sample|example|word|sent|byte|seen|consumed|time|elapsed|sec|min|hour|flop|mem"
    r"|size|len|skip|seed|rank|pid|unnamed|index|(^|_)(ep|tok|toks|s|ms|t|id|row|line)($|_)"
)
ROUND_GAP = re.compile(r"(1|2|25|5)0{0,3}")
# The steps of a curve may go back at so many of its points, as at a restart.
MOST_BACK = 0.25


def rises(steps: Floats) -> bool:
    """Say whether these could be the steps of a curve: whole numbers that nearly always rise."""
    if not (np.isfinite(steps) & (steps >= 0) & (steps == steps.round())).all():
        return False
    gaps = np.diff(steps)
    moves = np.count_nonzero(gaps)
    return bool(len(steps) < 3 or (moves and (gaps < 0).sum() <= max(1, MOST_BACK * moves)))


def _is_even(steps: Floats) -> bool:
    """Say whether steps rise by one round gap. The first and the last may be out of turn."""
    gaps = np.diff(steps)
    inner = gaps[1:-1] if len(gaps) > 3 else gaps
    is_round = ROUND_GAP.fullmatch(f"{inner[0]:.0f}")
    return bool(is_round and (gaps > 0).all() and (inner == inner[0]).all())


def step_among(numbers: Mapping[str, Floats], with_a_total: Collection[str], origin: str) -> str:
    """Name the step among the numbers that each point has, or give "" if none could be it."""
    rising = {
        name: values
        for name, values in numbers.items()
        if len(values) > 1 and values[0] != values[1:].max() and rises(values) and not is_loss(name)
    }
    named = [name for name in rising if STEP_WORDS.fullmatch(plain_name(name))]
    others = [name for name in rising if not OTHER_UNITS.search(plain_name(name))]
    # A count within the epoch goes back, and one of batches may be of micro-batches.
    steady = [name for name in named if (np.diff(rising[name]) >= 0).all()] or named
    found = (
        [name for name in steady if "batch" not in name.lower()]
        or steady
        or [name for name in others if name in with_a_total]
    )
    if not found and len(others) == 1 and len(rising[others[0]]) > 2:
        found = others * _is_even(rising[others[0]])
    if found and all(np.array_equal(rising[name], rising[found[0]]) for name in found):
        return found[0]
    if found or others:
        raise unknown_step(origin, "it is unclear which number is the step", found or others)
    return ""


def unknown_step(origin: str, cause: str, names: Collection[str] = ()) -> InputError:
    listed = " or ".join(f'"{name}"' for name in list(names)[:4])
    return InputError(
        f"{origin}: {cause}. Name the step with --step{f', such as {listed}' if names else ''}, "
        f"or have the points counted with --step {COUNTED}."
    )


def steps_per_epoch(steps: Floats, epochs: Floats, total: float, origin: str) -> float:
    """Find the length of an epoch if the steps start again with each, and otherwise give 0.

    `total` is what the steps are said to count up to, or NaN.
    """
    if not rises(epochs):
        return 0
    is_back, is_next = np.diff(steps) < 0, np.diff(epochs) > 0
    if not (is_next.any() and is_back[is_next].all()):
        return 0
    if total >= steps.max():
        return total
    if (np.diff(steps)[~is_back] <= 1).all() and len(set(steps[:-1][is_next])) == 1:
        return float(steps.max() - steps.min() + 1)
    raise unknown_step(origin, "its steps start again with each epoch, whose length it lacks")
