"""The two searches of an OOM study: the least cap that an arm fits, and the settings that fit.

Each trial takes fresh processes, so both searches run as few as they can. `find_boundary` bisects
over caps, and then repeats the trials on both sides of its answer. `find_settings` goes through a
grid from the least memory up, and skips each case that an earlier failure rules out
(`spec/cases.py`). `last_true` also serves a variant's search for the longest rows that fit.
"""

import math
from collections.abc import Callable
from typing import Any, TypedDict

from trunkline.base.progress import say
from trunkline.spec.cases import arm_of, cases, must_fail, recipe_of
from trunkline.spec.recipes import Boundary, Settings
from trunkline.trial import headroom
from trunkline.trial.launcher import Launcher


def last_true(holds: Callable[[int], bool], most: Callable[[], int]) -> int:
    """Find the largest n up to `most()` for which `holds(n)` is true, or 0.

    `holds` must be true below any such n too. The search doubles and then bisects, so both sides of
    the answer have really been tried. `most` is a function, since a first trial can lower it.
    """
    good, bad = 0, None
    while good < most() and bad != good + 1:
        tried = min(max(1, 2 * good), most()) if bad is None else (good + bad) // 2
        if holds(tried):
            good = tried
        else:
            bad = tried
    return good


def first_true(holds: Callable[[int], bool], guess: int, most: int) -> int | None:
    """Find the least n from 1 to `most` for which `holds(n)` is true, or None.

    `holds` must be true above any such n too. The search strides away from a guess and then
    bisects, so it never tries far below the answer.
    """
    bad, good = 0, most + 1
    tried, stride = max(1, min(guess, most)), max(1, guess // 16)
    while good - bad > 1:
        if holds(tried):
            good = tried
        else:
            bad = tried
        if good > most:
            tried = min(tried + stride, most)
        elif not bad and tried > stride:
            tried -= stride
        else:
            tried = (bad + good) // 2
        stride *= 2
    return good if good <= most else None


class BoundaryFound(TypedDict):
    """An arm's least cap, whether the one below it failed too, and each trial's result."""

    fits_from_mib: int | None
    confirmed: bool
    trials: list[dict[str, Any]]
    device_name: str


def find_boundary(launcher: Launcher, search: Boundary, arm: str) -> BoundaryFound:
    """Find the least cap, as a multiple of `step_mib`, under which an arm fits every time."""
    recipe, step = getattr(search, arm), search.step_mib
    most = search.up_to_mib // step
    trials: list[dict[str, Any]] = []

    def attempt(multiple: int) -> bool:
        cap = multiple * step
        trials.append(launcher.run(arm, recipe.model_copy(update={"cap_mib": cap})))
        trials[-1]["cap_mib"] = cap
        say(f"arm {arm}: {cap:,} MiB: {trials[-1]['status']}")
        return headroom.fits(trials[-1])

    def fits(multiple: int) -> bool:
        """Say whether the first trial at this cap fitted, and run one if there is none."""
        for trial in trials:
            if trial["cap_mib"] == multiple * step:
                return headroom.fits(trial)
        return attempt(multiple)

    # The configuration's own cap comes first, and where that fits, its peak is the better guess.
    guess = max(1, min(most, (recipe.cap_mib or search.up_to_mib) // step))
    if attempt(guess):
        spare = headroom.figures(trials[0], None)["headroom_mib"]
        guess -= max(0, math.floor(spare / step))
    least = first_true(fits, guess, most)
    # Right at the boundary one cap can give both outcomes. The answer is one that never fails.
    while least and not all(attempt(least) for _ in range(search.repeats)):
        least = least + 1 if least < most else None
    below = least - 1 if least else most
    if below:
        for _ in range(search.repeats):
            attempt(below)
    failed = [trial["cap_mib"] // step for trial in trials if not headroom.fits(trial)]
    return {
        "fits_from_mib": least and least * step,
        "confirmed": max(failed, default=0) == below,
        "trials": trials,
        "device_name": trials[0]["device_name"],
    }


def find_settings(launcher: Launcher, search: Settings) -> dict[str, Any]:
    """Try each case of the grid, but for those that an earlier failure rules out."""
    found: list[dict[str, Any]] = []
    failures: list[dict[str, Any]] = []
    for case in cases(search):
        causes = (old for old in failures if must_fail(search, case, old["case"], old["status"]))
        cause = next(causes, None)
        if cause:
            found.append({"case": case, "status": cause["status"], "implied_by": cause["case"]})
            continue
        trial = launcher.run(arm_of(case), recipe_of(search, case)) | {"case": case}
        found.append(trial)
        say(f"{headroom.settings_words(case)}: {trial['status']}")
        if not headroom.fits(trial):
            failures.append(trial)
    return {"cases": found, "device_name": found[0]["device_name"]}
