"""What an OOM trial's figures say: its room under the cap, its speed, and whether it is safe.

Settings are safe if their trial completed, left a given share of the cap free, and did not grow in
memory from step to step. These functions read stored results, and run nothing.
"""

import itertools
import statistics
from collections.abc import Iterable, Mapping
from typing import Any

TrialResult = Mapping[str, Any]
# A rise in each step of at least this share of the peak, and of a MiB, is more than noise.
GROWTH_SHARE, GROWTH_MIB = 0.002, 1.0


def peak_mib(trial: TrialResult) -> float:
    return float(max(trial["peaks_mib"].values()))


def fits(trial: TrialResult) -> bool:
    """Say whether a trial stayed under its cap. One that diverged went through every phase."""
    return trial["status"] in ("completed", "diverged")


def failed_phase(status: str) -> str:
    if status == "rollout_init_memory":
        return "initializing"
    return status.removesuffix("_oom") if status.endswith("_oom") else ""


def step_seconds(trial: TrialResult) -> float:
    """Take the median time of the steps after the first.

    A command that marks no steps counts as one step.
    """
    steps = trial.get("step_seconds") or [trial["seconds"]]
    return float(statistics.median(steps[1:] or steps))


def growth_mib(trial: TrialResult) -> float | None:
    """Compute the peak's mean rise in a step, less the first, which has no optimizer state."""
    peaks = trial.get("step_peaks_mib", [])[1:]
    return (peaks[-1] - peaks[0]) / (len(peaks) - 1) if len(peaks) > 1 else None


def is_growing(trial: TrialResult) -> bool | None:
    """Say whether the peak rises at every step by more than noise. None with too few steps."""
    growth = growth_mib(trial)
    if growth is None:
        return None
    steady = all(b > a for a, b in itertools.pairwise(trial["step_peaks_mib"][1:]))
    return steady and growth > max(GROWTH_MIB, GROWTH_SHARE * peak_mib(trial))


def figures(trial: TrialResult, cap_mib: float | None) -> dict[str, Any]:
    """Make a trial's cells in a table. A failed one has few, as its peak is a lower bound."""
    cap = trial.get("cap_mib", cap_mib)
    row = {"status": trial["status"], "failed_phase": failed_phase(trial["status"])}
    row |= {"failed_step": trial.get("failed_step"), "cap_mib": cap}
    if not fits(trial):
        return row
    return row | {
        "peak_mib": peak_mib(trial),
        "headroom_mib": cap - peak_mib(trial) - trial.get("untouched_mib", 0),
        "step_seconds": step_seconds(trial),
        "growth_mib": growth_mib(trial),
        "growing": is_growing(trial),
    }


def judged(
    recipe: Mapping[str, Any], result: Mapping[str, Any], percent: float
) -> list[dict[str, Any]]:
    """Tabulate the cases of a search over settings, and mark the safe ones and their fastest."""
    rows: list[dict[str, Any]] = []
    for trial in result["cases"]:
        row: dict[str, Any] = {
            "settings": settings_words(trial["case"]),
            "tried": "implied_by" not in trial,
        }
        if row["tried"]:
            row |= figures(trial, recipe["a" if trial["case"]["release"] else "b"]["cap_mib"])
        else:
            row |= {"status": "must_fail", "failed_phase": failed_phase(trial["status"])}
            row["implied_by"] = settings_words(trial["implied_by"])
        roomy = (
            row["status"] == "completed" and row["headroom_mib"] >= row["cap_mib"] * percent / 100
        )
        rows.append(row | {"safe": roomy and not row["growing"]})
    safe = (row for row in rows if row["safe"])
    fastest = min(safe, key=lambda row: row["step_seconds"], default=None)
    return [row | {"fastest_safe": row is fastest} for row in rows]


def settings_words(case: Mapping[str, Any]) -> str:
    texts = {k: str(v).lower() if isinstance(v, bool) else v for k, v in case.items()}
    return " ".join(f"{name}={text}" for name, text in texts.items())


def advice(rows: Iterable[Mapping[Any, Any]]) -> str:
    """Say in words which of the rows of `judged` has the fastest safe settings."""
    for row in rows:
        if row["fastest_safe"]:
            return (
                f"the fastest safe settings are {row['settings']}, with {row['step_seconds']:.3g} "
                f"s a step and {row['headroom_mib']:,.0f} MiB to spare"
            )
    return "none of the settings is safe"
