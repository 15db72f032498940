"""A run as a folder of TensorBoard's event files, one for each attempt."""

import time
from collections.abc import Sequence

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from trunkline.live.following import Followed
from trunkline.live.points import Point


class TensorBoardRun:
    def __init__(self, run: Followed) -> None:
        assert run.tensorboard
        folder = run.tensorboard / run.name
        loaders = (LegacyEventFileLoader(str(path)) for path in folder.glob("*tfevents*"))
        events = (event for loader in loaders for event in loader.Load())
        self.shown = max((event.step for event in events if event.HasField("summary")), default=-1)
        self._writer = EventFileWriter(str(folder))

    def add(self, new: Sequence[Point]) -> None:
        for step, values in new:
            scalars = [Summary.Value(tag=name, simple_value=v) for name, v in values.items()]
            event = Event(wall_time=time.time(), step=step, summary=Summary(value=scalars))
            self._writer.add_event(event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
