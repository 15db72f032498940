"""The phases that an OOM trial goes through, such as `rollout`, with their peaks and times.

Each stay in a phase is a `Visit`. The result has the highest peak of each phase, and groups the
visits into training steps, so that memory which grows from step to step can be seen.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

FIRST, STEP_OPENER = "initializing", "rollout"


class Visit(NamedTuple):
    phase: str
    peak_mib: float
    seconds: float


class Phases:
    def __init__(self, take_peak: Callable[[], float]) -> None:
        self.take_peak, self.current = take_peak, FIRST
        self.visits: list[Visit] = []
        self._began = time.perf_counter()

    def close(self) -> None:
        peak, now = self.take_peak(), time.perf_counter()
        self.visits.append(Visit(self.current, peak, now - self._began))
        self._began = now

    def enter(self, name: str) -> None:
        if name != self.current:
            self.close()
            self.current = name

    def _steps(self) -> list[list[Visit]]:
        """Group the visits into steps. A rollout opens one, or else the first phase to recur."""
        names = [visit.phase for visit in self.visits[1:]]
        recurring = (name for name in dict.fromkeys(names) if names.count(name) > 1)
        opener = STEP_OPENER if STEP_OPENER in names else next(recurring, "".join(names[:1]))
        steps: list[list[Visit]] = []
        for visit in self.visits[1:]:
            if visit.phase == opener:
                steps.append([])
            if steps:
                steps[-1].append(visit)
        return steps

    def result(self, status: str) -> dict[str, Any]:
        """Summarize the trial's peaks and times, once the last visit is closed."""
        peaks: dict[str, float] = {}
        for phase, peak, _ in self.visits:
            peaks[phase] = max(peaks.get(phase, 0.0), peak)
        steps = self._steps()
        return {
            "status": status,
            **({} if status in ("completed", "diverged") else {"failed_step": len(steps)}),
            "peaks_mib": peaks,
            "seconds": sum(visit.seconds for visit in self.visits),
            "step_peaks_mib": [max(visit.peak_mib for visit in step) for step in steps],
            "step_seconds": [sum(visit.seconds for visit in step) for step in steps],
        }
