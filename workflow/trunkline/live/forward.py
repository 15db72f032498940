"""The process that forwards one run's logged values to TensorBoard and Trackio.

The first line of its input says which run. It polls that run's file, and drops a dashboard that
fails. It ends when the job closes that input, or dies.
"""

import pkgutil
import select
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from trunkline.base.errors import first_line, warn
from trunkline.base.tail import Tail
from trunkline.live import points
from trunkline.live.following import Followed

POLL_SECONDS = 1.0
LONGEST_LINE = 2**20
# By their keys in a study.
DASHBOARDS = {
    "tensorboard": "trunkline.live.to_tensorboard:TensorBoardRun",
    "trackio": "trunkline.live.to_trackio:TrackioRun",
}


class Dashboard(Protocol):
    # The last step that earlier attempts at the run have shown, or -1.
    shown: int

    def add(self, new: Sequence[points.Point]) -> None: ...

    def close(self) -> None: ...


class Forwarder:
    def __init__(self, run: Followed) -> None:
        self.dashboards: dict[str, Dashboard] = {}
        for key, opener in DASHBOARDS.items():
            if getattr(run, key):
                with self._guarded(key):
                    self.dashboards[key] = pkgutil.resolve_name(opener)(run)

    @contextmanager
    def _guarded(self, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever one library raises, the other can go on.
            self.dashboards.pop(key, None)
            warn(f"{key} failed, and training goes on without it: {first_line(error)}")

    def add(self, new: Sequence[points.Point]) -> None:
        """Show these points, but for the steps that a resumed run has done again."""
        for key, dashboard in list(self.dashboards.items()):
            with self._guarded(key):
                dashboard.add([point for point in new if point.step > dashboard.shown])

    def close(self) -> None:
        for key, dashboard in list(self.dashboards.items()):
            with self._guarded(key):
                dashboard.close()


def main(run: Followed) -> None:
    # Ctrl-C is for the job, which then closes our input.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tail, forwarder = Tail(run.source, LONGEST_LINE), Forwarder(run)
    has_ended = False
    while not has_ended:
        has_ended = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
        forwarder.add(list(filter(None, map(points.parse, tail.lines()))))
    forwarder.close()


if __name__ == "__main__":
    main(Followed.model_validate_json(sys.stdin.buffer.readline()))
