"""The two searches of an oom study: the least cap that an arm fits, and the settings that fit."""

import math
from typing import Any

from trunkline.base.progress import say
from trunkline.spec.cases import arm_of, cases, must_fail, recipe_of
from trunkline.spec.recipes import Boundary, Settings
from trunkline.trial import headroom
from trunkline.trial.launcher import Launcher
from trunkline.trial.search import first_true


def find_boundary(launcher: Launcher, search: Boundary, arm: str) -> dict[str, Any]:
    recipe, step = getattr(search, arm), search.step_mib
    most = search.up_to_mib // step
    trials: list[dict[str, Any]] = []

    def attempt(steps: int) -> bool:
        cap = steps * step
        trials.append(launcher.run(arm, recipe.model_copy(update={"cap_mib": cap})))
        trials[-1]["cap_mib"] = cap
        say(f"arm {arm}: {cap:,} MiB: {trials[-1]['status']}")
        return headroom.fits(trials[-1])

    def outcomes(steps: int) -> list[bool]:
        return [headroom.fits(trial) for trial in trials if trial["cap_mib"] == steps * step]

    # The configuration's own cap comes first, and where that fits, its peak is the better guess.
    guess = max(1, min(most, (recipe.cap_mib or search.up_to_mib) // step))
    if attempt(guess):
        spare = headroom.figures(trials[0], None)["headroom_mib"]
        guess -= max(0, math.floor(spare / step))
    least = first_true(lambda n: (outcomes(n) or [attempt(n)])[0], guess, most)
    # Right at the boundary one cap can give both outcomes. The answer is one that never fails.
    while least and not all(attempt(least) for _ in range(search.repeats)):
        least = least + 1 if least < most else None
    below = least - 1 if least else most
    for _ in range(search.repeats * bool(below)):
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
        if cause := next(causes, None):
            found.append({"case": case, "status": cause["status"], "implied_by": cause["case"]})
            continue
        found.append(trial := launcher.run(arm_of(case), recipe_of(search, case)) | {"case": case})
        say(f"{headroom.settings_words(case)}: {trial['status']}")
        failures += [] if headroom.fits(trial) else [trial]
    return {"cases": found, "device_name": found[0]["device_name"]}
