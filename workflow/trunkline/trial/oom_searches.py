"""The two searches of an oom study: the least cap that an arm fits, and the settings that fit."""

import math
from typing import Any, TypedDict

from trunkline.base.progress import say
from trunkline.spec.cases import arm_of, cases, must_fail, recipe_of
from trunkline.spec.recipes import Boundary, Settings
from trunkline.trial import headroom
from trunkline.trial.launcher import Launcher
from trunkline.trial.search import first_true


class BoundaryFound(TypedDict):
    """An arm's least cap, whether the one below it failed too, and each trial's result."""

    fits_from_mib: int | None
    confirmed: bool
    trials: list[dict[str, Any]]
    device_name: str


def find_boundary(launcher: Launcher, search: Boundary, arm: str) -> BoundaryFound:
    recipe, step = getattr(search, arm), search.step_mib
    most = search.up_to_mib // step
    trials: list[dict[str, Any]] = []

    def attempt(steps: int) -> bool:
        cap = steps * step
        trials.append(launcher.run(arm, recipe.model_copy(update={"cap_mib": cap})))
        trials[-1]["cap_mib"] = cap
        say(f"arm {arm}: {cap:,} MiB: {trials[-1]['status']}")
        return headroom.fits(trials[-1])

    def fits(steps: int) -> bool:
        """What the first trial at this cap gave, which is run if there has been none."""
        for trial in trials:
            if trial["cap_mib"] == steps * step:
                return headroom.fits(trial)
        return attempt(steps)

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
