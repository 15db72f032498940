"""The log of a user's trainer. It is optional, so no fault in it is more than a warning."""

import json
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trunkline.base.errors import warn
from trunkline.base.tail import Tail

LONGEST_LINE = 2**24


class TrainerLog:
    def __init__(self, path: Path, steps: int, place: str) -> None:
        self.path, self._place = path, place
        self._tail = Tail(path, LONGEST_LINE)
        self.losses = np.full(steps, math.nan, np.float32)
        self._logged = np.zeros(steps, bool)
        self._start = 0
        self._warned: set[str] = set()
        self.started_over = False
        # The highest that this job has logged.
        self.last_step = 0

    def continue_from(self, earlier: NDArray[np.float32], step: int) -> None:
        self.losses[: len(earlier)] = earlier
        self._logged[: len(earlier)] = True
        self._start = step

    def _leave_out(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn(f"{self._place}: {cause}. Such lines are left out of the curves.")

    def _take(self, line: str) -> int:
        """Take in one line, and return its step, or 0 if it has no loss of this job's."""
        try:
            entry = json.loads(line)
            if "loss" not in entry:
                return 0
            step = int(entry["step"])
            loss = math.nan if entry["loss"] is None else float(entry["loss"])
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            self._leave_out('a line of its log is no JSON with a "step" and a "loss"')
            return 0
        if not self._start < step <= len(self.losses):
            self.started_over |= 0 < step < self._start
            self._leave_out(f"it logged a step outside {self._start + 1} to {len(self.losses)}")
            return 0
        with np.errstate(over="ignore"):
            self.losses[step - 1] = loss
        self._logged[step - 1] = True
        self.last_step = max(self.last_step, step)
        return step

    def read(self, last: bool = False) -> int:
        """Take in the new lines, and return the highest step among them, or 0."""
        try:
            return max(map(self._take, self._tail.lines(last)), default=0)
        except OSError as error:
            self._leave_out(f"its log cannot be read ({error.strerror})")
            return 0

    def history(self, steps: int) -> NDArray[np.float32]:
        """The losses up to a step. One that was not logged has that of the next that was."""
        logged = np.flatnonzero(self._logged[:steps])
        if not len(logged):
            return self.losses[:0]
        following = np.searchsorted(logged, np.arange(steps)).clip(max=len(logged) - 1)
        return self.losses[logged[following]]

    def diverged_at(self) -> int | None:
        """The first logged step from which no loss is finite. Mixed precision can recover."""
        logged = np.flatnonzero(self._logged)
        last_finite = logged[np.isfinite(self.losses[logged])].max(initial=-1)
        after = logged[logged > last_finite]
        return int(after[0]) + 1 if len(after) else None
